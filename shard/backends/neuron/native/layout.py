"""How a model is split over the cores: the name, type and sizes of every tensor that one core holds.

Each core takes a share of the attention heads, of the MLP's width and of the vocabulary. Where a count does
not divide, the last shares are filled with zeros. Every matrix is [hidden size, the core's features].
"""

import math
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import NamedTuple

from shard.backends.logits import BLOCK
from shard.config import GRAPH_SETTINGS, ShardConfig
from shard.families import Architecture

# Raise it whenever an earlier release would give the graphs the wrong weights or inputs.
REVISION = 1
# Raise this too if the host can no longer feed earlier graphs. Their artifacts are then compiled anew.
OLDEST_LOADED = 1

HLO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_BYTES = {"f32": 4, "bf16": 2, "f16": 2, "s32": 4, "s8": 1}

FIRST_TOKEN = "first_token"  # the weight that tells a core where its share of the vocabulary starts

MATRICES = ("qkv", "o", "gate", "up", "down")
# Matrices whose features are their inputs, so that the cores' products are summed.
SUMMED = ("o", "down")

# What the graphs hold as sizes or constants. The rest of an Architecture only changes what the host feeds.
_IN_GRAPHS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_heads", "num_kv_heads", "head_dim"),
    *("num_layers", "rotary_dim", "query_scale", "norm_epsilon", "activation", "qkv_bias", "output_bias"),
    *("mlp_bias", "qk_norms", "sandwich_norms", "residual_scale", "logit_scale", "score_cap", "logit_cap"),
    *("experts", "experts_per_token"),
)

Setting = bool | int | float | str | list[int | None] | None


class TensorSpec(NamedTuple):
    dtype: str  # XLA's name for it
    sizes: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return _BYTES[self.dtype] * math.prod(self.sizes)


@dataclass(frozen=True)
class Layout:
    model: Architecture
    config: ShardConfig

    @property
    def cores(self) -> int:
        return self.config.num_cores

    @property
    def slots(self) -> int:
        return self.config.max_batch_size

    @property
    def slot_length(self) -> int:
        return self.config.max_total_tokens

    @property
    def dtype(self) -> str:
        return HLO_TYPES[self.config.dtype]

    @property
    def kv_heads(self) -> int:
        """On each core. It is the least that can hold them all, so the cache is as small as it can be."""
        return self._share(self.model.num_kv_heads)

    @property
    def kv_copies(self) -> int:
        """Where cores outnumber KV heads, several cores hold each and divide its query heads."""
        return self.kv_heads * self.cores // self.model.num_kv_heads

    @property
    def group(self) -> int:
        """The query heads that one copy of a KV head serves."""
        return math.ceil(self.model.num_heads // self.model.num_kv_heads / self.kv_copies)

    @property
    def query_heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def inner(self) -> int:
        """Each core's share of the width of an MLP, or of every expert."""
        return self._share(self.model.intermediate_size)

    @property
    def vocab(self) -> int:
        """Whole blocks, so that each core can sum its own."""
        return BLOCK * math.ceil(self._share(self.model.vocab_size) / BLOCK)

    @property
    def table(self) -> TensorSpec:
        """Of the shortlist head's penalties, with a spare row and some spare columns."""
        return TensorSpec("f32", (self.slots + 1, self.vocab + 8))

    def _share(self, count: int) -> int:
        return math.ceil(count / self.cores)

    def cache(self, extent: int) -> TensorSpec:
        """The first `extent` positions of one layer's keys or values."""
        return TensorSpec(self.dtype, (extent, self.slots, self.kv_heads, self.model.head_dim))

    @property
    def cache_names(self) -> list[str]:
        return [f"{layer}.{part}" for layer in range(self.model.num_layers) for part in ("keys", "values")]

    @cached_property
    def layer_weights(self) -> dict[str, TensorSpec]:
        """By role. A matrix may come with "<role>_scale", for int8, "<role>_bias", and adapters."""
        model, hidden = self.model, self.model.hidden_size
        norms = dict.fromkeys(["attention_norm", "mlp_norm"], hidden)
        if model.sandwich_norms:
            norms |= dict.fromkeys(["attention_post_norm", "mlp_post_norm"], hidden)
        if model.qk_norms:
            norms |= dict.fromkeys(["q_norm", "k_norm"], model.head_dim)
        weights = {role: TensorSpec("f32", (size,)) for role, size in norms.items()}
        if model.experts:
            weights["router"] = TensorSpec(self.dtype, (hidden, model.experts))
        matrices = {
            "qkv": ((self.query_heads + 2 * self.kv_heads) * model.head_dim, model.qkv_bias),
            "o": (self.query_heads * model.head_dim, model.output_bias),
            **dict.fromkeys(["gate", "up", "down"], (self.inner * (model.experts or 1), model.mlp_bias)),
        }
        for role, (features, has_bias) in matrices.items():
            outputs = hidden if role in SUMMED else features
            weights[role] = TensorSpec("s8" if self.config.quantize else self.dtype, (hidden, features))
            if self.config.quantize:
                weights[f"{role}_scale"] = TensorSpec("f32", (outputs,))
            if has_bias:
                weights[f"{role}_bias"] = TensorSpec(self.dtype, (outputs,))
            if role in self.adapted:
                whole, split = (hidden, self.ranks(role)), (self.ranks(role), features)
                weights[f"{role}_lora_a"] = TensorSpec(self.dtype, split if role in SUMMED else whole)
                weights[f"{role}_lora_b"] = TensorSpec(self.dtype, whole if role in SUMMED else split)
        return weights

    @property
    def adapted(self) -> tuple[str, ...]:
        """The matrices that adapters can change. Experts are not among them."""
        if not (self.config.max_loras and self.config.max_lora_rank):
            return ()
        return ("qkv", "o") if self.model.experts else MATRICES

    def ranks(self, role: str) -> int:
        """Of all adapters together. Queries, keys and values each have their own, in that order."""
        return (3 if role == "qkv" else 1) * self.config.max_loras * self.config.max_lora_rank

    @property
    def head_weights(self) -> dict[str, TensorSpec]:
        hidden = self.model.hidden_size
        return {
            "final_norm": TensorSpec("f32", (hidden,)),
            "head": TensorSpec(self.dtype, (hidden, self.vocab)),
        }

    @property
    def weights(self) -> dict[str, TensorSpec]:
        """All of them, by the names that graphs know them by."""
        layers = range(self.model.num_layers)
        named = {f"{layer}.{role}": spec for layer in layers for role, spec in self.layer_weights.items()}
        return named | self.head_weights | {FIRST_TOKEN: TensorSpec("s32", (1,))}

    @property
    def settings(self) -> dict[str, Setting]:
        """Everything that compiled graphs are bound to, by its flag or its name in the model."""
        config, model = self.config, self.model
        return {
            "--num-cores": config.num_cores,
            "--max-batch-size": config.max_batch_size,
            "--max-total-tokens": config.max_total_tokens,
            "--dtype": config.dtype,
            "--quantize": config.quantize,
            "--max-loras": config.max_loras,
            "--max-lora-rank": config.max_lora_rank,
            **{name: getattr(model, name) for name in _IN_GRAPHS},
            "sliding_windows": [layer.window for layer in model.layers],
            "rope_tables": len(model.ropes),
            "rope_of_layers": [layer.rope for layer in model.layers],
        }

    @property
    def implied_settings(self) -> dict[str, Setting]:
        """What a record means by lacking an entry of `settings`: the value from before the entry existed.

        That is the default of its flag or its field. Any other new entry must have its value added here.
        """
        flags = {f"--{name.replace('_', '-')}": setting.default for name, setting in GRAPH_SETTINGS.items()}
        return flags | {each.name: each.default for each in fields(self.model) if each.default is not MISSING}
