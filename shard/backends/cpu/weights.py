"""Which models the batched decoder matches, and their weights in the form that it computes with."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shard.backends.cpu import rope
from shard.backends.cpu.checkpoint import TensorReader
from shard.backends.cpu.linear import Linear, WideningLinear, fastest_linear
from shard.backends.cpu.memory import return_freed_memory
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig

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

    qkv: Linear  # queries and keys come out paired up for RoPE
    output: Linear
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    row_dtype: torch.dtype  # what the products take and give
    embedding: Tensor
    layers: list[Layer]
    final_scale: Tensor  # float32; not folded, since the head may be the embedding
    head: Linear


class _Part(NamedTuple):
    """One of the checkpoint's projections, as a share of a fused one."""

    name: str
    rows: int
    rotary: bool = False


class WeightReader:
    def __init__(self, config: ShardConfig, spec: ModelSpec) -> None:
        self._checkpoint = TensorReader(Path(config.model_dir))
        self._spec = spec
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._kind, self._row_dtype = fastest_linear(config.dtype, self._checkpoint.in_16_bits)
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
        return Weights(self._row_dtype, embedding, layers, self._norm_scale("norm"), head)

    def _embedding_and_head(self) -> tuple[Tensor, Linear]:
        def table(name: str) -> Tensor:
            return self._checkpoint.view(name, self._spec.vocab_size, self._spec.hidden_size)

        tied = self._spec.tied_embeddings
        stored = [name for name in (_EMBEDDING, _HEAD) if name in self._checkpoint]
        embedding_name = stored[0] if tied and stored else _EMBEDDING
        # A head that was trained apart counts even if the config still says that it is tied.
        shared = tied and (len(stored) < 2 or torch.equal(table(_HEAD), table(_EMBEDDING)))
        head_weight = table(embedding_name if shared else _HEAD).to(self._row_dtype, copy=True)
        # Rows cannot be looked up in a packed weight, and only widening gains enough to hold it twice.
        if shared and self._kind is not WideningLinear:
            return head_weight, Linear(self._row_dtype, head_weight)
        head = self._kind(self._row_dtype, head_weight)
        del head_weight
        embedding = table(embedding_name)
        return embedding.to(
            min(embedding.dtype, self._dtype, key=lambda dtype: dtype.itemsize), copy=True
        ), head

    def _layer(self, name: str) -> Layer:
        spec = self._spec
        hidden, inner, attended = spec.hidden_size, spec.intermediate_size, spec.num_heads * spec.head_dim
        keyed = spec.num_kv_heads * spec.head_dim
        query = _Part(f"{name}.self_attn.q_proj", attended, rotary=True)
        key = _Part(f"{name}.self_attn.k_proj", keyed, rotary=True)
        value = _Part(f"{name}.self_attn.v_proj", keyed)
        gate, up = _Part(f"{name}.mlp.gate_proj", inner), _Part(f"{name}.mlp.up_proj", inner)
        return Layer(
            qkv=self._fuse([query, key, value], hidden, self._qkv_bias, f"{name}.input_layernorm"),
            output=self._fuse([_Part(f"{name}.self_attn.o_proj", hidden)], attended, self._output_bias),
            gate_up=self._fuse([gate, up], hidden, self._mlp_bias, f"{name}.post_attention_layernorm"),
            down=self._fuse([_Part(f"{name}.mlp.down_proj", hidden)], inner, self._mlp_bias),
        )

    def _fuse(self, parts: list[_Part], inputs: int, biased: bool, norm: str | None = None) -> Linear:
        bias = self._stack(parts, "bias") if biased else None
        scale = self._norm_scale(norm) if norm else None
        return self._kind(self._row_dtype, self._stack(parts, "weight", inputs), bias, scale)

    def _stack(self, parts: list[_Part], kind: str, *columns: int) -> Tensor:
        views = [self._checkpoint.view(f"{part.name}.{kind}", part.rows, *columns) for part in parts]
        return torch.cat(
            [
                rope.pair_up(view, self._spec.head_dim) if part.rotary else view
                for part, view in zip(parts, views, strict=True)
            ]
        )

    def _norm_scale(self, name: str) -> Tensor:
        """What turns a row of unit length into this RMS norm's output."""
        hidden = self._spec.hidden_size
        return self._checkpoint.view(f"{name}.weight", hidden).float() * hidden**0.5
