"""A model's weights in the form that the batched decoder computes with."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shard.backends.cpu import rope
from shard.backends.cpu.checkpoint import TensorReader
from shard.backends.cpu.linear import Linear, PanelLinear, WideningLinear, fastest_linear
from shard.backends.cpu.memory import return_freed_memory
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.families import Piece, TensorMap

# A Layer's products: the roles whose outputs each one joins, and the norm before it.
PROJECTIONS = {
    "qkv": (("q", "k", "v"), "attention_norm"),
    "output": (("o",), None),
    "gate_up": (("gate", "up"), "mlp_norm"),
    "down": (("down",), None),
}


def window(spec: ModelSpec, config: ShardConfig) -> int | None:
    """The window of the layers that have one, if a slot is long enough to feel it."""
    size = spec.sliding_window
    return size if size and size < config.max_total_tokens else None


@dataclass(frozen=True, slots=True)
class Layer:
    """`qkv` and `gate_up` take rows of unit length: the rest of each RMS norm is folded into them.

    The other norms stay apart, each as the float32 scale that turns a row of unit length into its output.
    """

    qkv: Linear  # queries and keys come out paired up for RoPE
    output: Linear
    gate_up: Linear
    down: Linear
    head_norms: Tensor | None = None  # [query heads + kv heads, head_dim]
    output_norm: Tensor | None = None
    down_norm: Tensor | None = None


@dataclass(frozen=True)
class Weights:
    row_dtype: torch.dtype  # what the products take and give
    embedding: Tensor | PanelLinear
    layers: list[Layer]
    final_scale: Tensor  # float32; not folded, since the head may be the embedding
    head: Linear


class WeightReader:
    def __init__(self, config: ShardConfig, spec: ModelSpec) -> None:
        self._checkpoint = TensorReader(Path(config.model_dir))
        self._model = rope.architecture_of(spec)
        self.tensors = TensorMap(self._model, self._checkpoint.stored_names)
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self.kind, self._row_dtype = fastest_linear(config.dtype, self._checkpoint.in_16_bits)

    def read(self) -> Weights:
        # The largest tensors go first, while there is room for their temporary copies.
        embedding, head = self._embedding_and_head()
        layers = []
        for index in range(self._model.num_layers):
            layers.append(self._layer(self.tensors.layer(index)))
            return_freed_memory()
        final_scale = self.norm_scale(self.tensors.final_norm) * self._model.logit_scale
        return Weights(self._row_dtype, embedding, layers, final_scale, head)

    def _embedding_and_head(self) -> tuple[Tensor | PanelLinear, Linear]:
        read, tensors = self._checkpoint.piece, self.tensors
        shared = tensors.head == tensors.embedding or (
            self._model.tied_embeddings and torch.equal(read(tensors.head), read(tensors.embedding))
        )
        if self.kind is PanelLinear:
            panels = PanelLinear(self._row_dtype, self.narrowed(read(tensors.head)))
            return panels if shared else self.narrowed(read(tensors.embedding)).clone(), panels
        head_weight = read(tensors.head).to(self._row_dtype, copy=True)
        # Rows cannot be looked up in a packed weight, and only widening gains enough to hold it twice.
        if shared and self.kind is not WideningLinear:
            return head_weight, Linear(self._row_dtype, head_weight)
        head = self.kind(self._row_dtype, head_weight)
        del head_weight
        return self.narrowed(read(tensors.embedding)).clone(), head

    def narrowed(self, weight: Tensor) -> Tensor:
        """In the served dtype, if that is smaller than the stored one."""
        return weight.to(min(weight.dtype, self._dtype, key=lambda dtype: dtype.itemsize))

    def _layer(self, pieces: dict[str, Piece]) -> Layer:
        model = self._model
        head_norms = output_norm = down_norm = None
        if model.qk_norms:
            query, key = (self._paired(self.norm_scale(pieces[role])) for role in ("q_norm", "k_norm"))
            head_norms = torch.stack([query] * model.num_heads + [key] * model.num_kv_heads)
        if model.sandwich_norms:
            output_norm = self.norm_scale(pieces["attention_post_norm"])
            down_norm = self.norm_scale(pieces["mlp_post_norm"])
        return Layer(
            qkv=self._fuse(pieces, "qkv"),
            output=self._fuse(pieces, "output"),
            gate_up=self._fuse(pieces, "gate_up"),
            down=self._fuse(pieces, "down"),
            head_norms=head_norms,
            output_norm=output_norm,
            down_norm=down_norm,
        )

    def _fuse(self, pieces: dict[str, Piece], name: str) -> Linear:
        roles, norm = PROJECTIONS[name]

        def stack(suffix: str) -> Tensor:
            return torch.cat([self.arranged(r, self._checkpoint.piece(pieces[r + suffix])) for r in roles])

        bias = stack("_bias") if f"{roles[0]}_bias" in pieces else None
        weight = self.narrowed(stack("")) if self.kind is PanelLinear else stack("")
        return self.kind(self._row_dtype, weight, bias, self.norm_scale(pieces[norm]) if norm else None)

    def arranged(self, role: str, outputs: Tensor) -> Tensor:
        """A role's outputs in the order that the decoder computes them."""
        return self._paired(outputs) if role in ("q", "k") else outputs

    def _paired(self, rows: Tensor) -> Tensor:
        return rope.pair_up(rows, self._model.head_dim, self._model.rotary_dim)

    def norm_scale(self, piece: Piece) -> Tensor:
        """What turns a row of unit length into this RMS norm's output."""
        weight = self._checkpoint.piece(piece).float() + self._model.norm_offset
        return weight * len(weight) ** 0.5
