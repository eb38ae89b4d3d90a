"""Which models the batched decoder matches, and their weights in the form that it computes with."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shard.backends.cpu import rope
from shard.backends.cpu.checkpoint import Checkpoint
from shard.backends.cpu.linear import Linear, fastest_linear
from shard.backends.cpu.memory import return_freed_memory
from shard.config import ShardConfig
from shard.models.spec import ModelSpec

FAMILIES = ("llama", "mistral", "qwen2")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def unsupported_feature(spec: ModelSpec, config: ShardConfig) -> str | None:
    """What would keep the batched decoder from matching transformers on this model, if anything."""
    raw = spec.raw
    if spec.model_type not in FAMILIES:
        return f"the {spec.model_type} family"
    sizes = _SIZES if spec.model_type == "llama" else (*_SIZES, "num_key_value_heads")
    if unstated := [name for name in sizes if name not in raw]:
        return f"a default for {unstated[0]}"
    if config.trust_remote_code and "AutoModelForCausalLM" in raw.get("auto_map", {}):
        return "the model's own code"
    if raw.get("quantization_config"):
        return "quantised weights"
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"the {raw['hidden_act']} activation"
    if not raw.get("is_causal", True):
        return "bidirectional attention"
    if not rope.is_supported(spec, config.max_total_tokens):
        return "this kind of RoPE"
    if window(spec, config) and (spec.model_type != "mistral" or raw.get("layer_types")):
        return "sliding windows chosen by layer"
    return None


def window(spec: ModelSpec, config: ShardConfig) -> int | None:
    """The sliding window, if a slot is long enough to feel it."""
    size = spec.sliding_window
    return size if size and size < config.max_total_tokens else None


@dataclass(frozen=True, slots=True)
class Layer:
    """`qkv` and `gate_up` take rows of unit length: the rest of each RMS norm is folded into them."""

    qkv: Linear  # queries come out scaled; queries and keys, paired up for RoPE
    output: Linear
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    final_scale: Tensor  # float32; not folded, since the head may be the embedding
    head: Linear


class _Part(NamedTuple):
    """One of the checkpoint's projections, as a share of a fused one."""

    name: str
    rows: int
    rotary: bool = False
    factor: float = 1.0


class WeightReader:
    def __init__(self, config: ShardConfig, spec: ModelSpec) -> None:
        self._checkpoint = Checkpoint(Path(config.model_dir))
        self._spec = spec
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._linear = fastest_linear(self._dtype)
        llama = spec.model_type == "llama"
        self._output_bias = llama and bool(spec.raw.get("attention_bias"))
        self._qkv_bias = self._output_bias or spec.model_type == "qwen2"
        self._mlp_bias = llama and bool(spec.raw.get("mlp_bias"))

    def read(self) -> Weights:
        # The largest tensors go first, while there is room for their temporary copies.
        embedding, head = self._embedding_and_head()
        layers = []
        for index in range(self._spec.num_layers):
            layers.append(self._layer(f"layers.{index}"))
            return_freed_memory()
        return Weights(embedding, layers, self._norm_scale("norm"), head)

    def _embedding_and_head(self) -> tuple[Tensor, Linear]:
        def table(name: str) -> Tensor:
            view = self._checkpoint.view(name, self._spec.vocab_size, self._spec.hidden_size)
            return view.to(self._dtype, copy=True)

        tied = self._spec.tied_embeddings
        stored = [name for name in (_EMBEDDING, _HEAD) if name in self._checkpoint]
        embedding = table(stored[0] if tied and stored else _EMBEDDING)
        head = embedding if tied and len(stored) == 1 else table(_HEAD)
        # A head that was trained apart counts even if the config still says that it is tied.
        if tied and (head is embedding or torch.equal(head, embedding)):
            return embedding, Linear(embedding)  # rows cannot be looked up in a packed weight
        return embedding, self._linear(head)

    def _layer(self, name: str) -> Layer:
        spec = self._spec
        hidden, inner, attended = spec.hidden_size, spec.intermediate_size, spec.num_heads * spec.head_dim
        keyed = spec.num_kv_heads * spec.head_dim
        query = _Part(f"{name}.self_attn.q_proj", attended, rotary=True, factor=spec.head_dim**-0.5)
        key = _Part(f"{name}.self_attn.k_proj", keyed, rotary=True)
        value = _Part(f"{name}.self_attn.v_proj", keyed)
        gate, up = _Part(f"{name}.mlp.gate_proj", inner), _Part(f"{name}.mlp.up_proj", inner)
        attention_scale = self._norm_scale(f"{name}.input_layernorm")
        mlp_scale = self._norm_scale(f"{name}.post_attention_layernorm")
        return Layer(
            qkv=self._fuse([query, key, value], attention_scale, self._qkv_bias),
            output=self._fuse(
                [_Part(f"{name}.self_attn.o_proj", hidden)], torch.ones(attended), self._output_bias
            ),
            gate_up=self._fuse([gate, up], mlp_scale, self._mlp_bias),
            down=self._fuse([_Part(f"{name}.mlp.down_proj", hidden)], torch.ones(inner), self._mlp_bias),
        )

    def _fuse(self, parts: list[_Part], input_scale: Tensor, biased: bool) -> Linear:
        weight = self._stack(parts, "weight", input_scale)
        return self._linear(weight, self._stack(parts, "bias", torch.ones(())) if biased else None)

    def _stack(self, parts: list[_Part], kind: str, scale: Tensor) -> Tensor:
        """Scaled in float32, a few rows at a time, and rounded once."""
        sizes = [part.rows for part in parts]
        stacked = torch.empty(sum(sizes), *scale.shape, dtype=self._dtype)
        for part, place in zip(parts, stacked.split(sizes), strict=True):
            stored = self._checkpoint.view(f"{part.name}.{kind}", part.rows, *scale.shape)
            if part.rotary:
                stored = rope.pair_up(stored, self._spec.head_dim)
            for source, target in zip(stored.split(256), place.split(256), strict=True):
                target.copy_(source.float() * (scale * part.factor))
        return stacked

    def _norm_scale(self, name: str) -> Tensor:
        """What turns a row of unit length into this RMS norm's output."""
        hidden = self._spec.hidden_size
        return self._checkpoint.view(f"{name}.weight", hidden).float() * hidden**0.5
