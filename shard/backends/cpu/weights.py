"""A model's weights in the form that the CPU computes with."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shard.backends.cpu.experts import ExpertProducts
from shard.backends.cpu.linear import Linear, PanelLinear, WideningLinear, fastest_linear
from shard.checkpoint.reader import Weights
from shard.config import ShardConfig
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention
from shard.model.blocks.base import Block
from shard.model.weights import Norm, Projection, Vector
from shard.system.memory import return_freed_memory

_TABLE_ROWS = 8192


class RmsNorm(NamedTuple):
    least_length: Tensor  # stands for its epsilon
    scale: Tensor | None  # turns a row of unit length into its output; None where the next products do that


@dataclass(frozen=True, slots=True)
class Part:
    """The weights of a layer, or of what lies outside the layers."""

    products: dict[str, Linear] = field(default_factory=dict)  # by projection, each with all its matrices
    rms_norms: dict[str, RmsNorm] = field(default_factory=dict)  # by role, in float32
    layer_norms: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # a weight and a bias
    vectors: dict[str, Tensor] = field(default_factory=dict)  # by role, in float32
    experts: dict[str, ExpertProducts] = field(default_factory=dict)  # by projection
    folded: set[str] = field(default_factory=set)  # the products that have a norm's scale in them


class Loader:
    def __init__(self, config: ShardConfig, model: Architecture) -> None:
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.model, self.stored = model, Weights(config.model_dir, model, self.dtype)
        # `row_dtype` is what the products take and give.
        self.kind, self.row_dtype = fastest_linear(config.dtype, self.stored.in_16_bits, not model.is_encoder)
        self.has_panels = issubclass(self.kind, PanelLinear)

    def layers(self) -> list[Part]:
        parts = []
        for index, layer in enumerate(self.model.layers):
            parts.append(part := Part())
            for block in layer.blocks:
                for weight in block.weights():
                    if isinstance(weight, Norm):
                        self.add_norm(part, index, weight, block)
                    elif isinstance(weight, Vector):
                        part.vectors[weight.role] = self.stored.vector(index, weight)
                    elif weight.stacks:
                        each = (
                            self._product(index, block, weight, None, f".{n}") for n in range(weight.experts)
                        )
                        part.experts[weight.name] = ExpertProducts(list(each))
                    else:
                        scale = self.folded_scale(index, block, weight)
                        part.products[weight.name] = self._product(index, block, weight, scale)
                        part.folded.update([] if scale is None else [weight.name])
            return_freed_memory()  # a third of the layer's size
        return parts

    def embedding_and_head(self) -> tuple[Tensor | PanelLinear, Linear]:
        """Of a decoder."""

        def read(role: str) -> Tensor:
            return self.stored.read(None, role)

        shared = self.stored.stores_one_table or (
            self.model.tied_embeddings and torch.equal(read("head"), read("embedding"))
        )
        if issubclass(self.kind, PanelLinear):
            panels = self.kind(self.row_dtype, self.narrowed(read("head")))
            return panels if shared else self.table("embedding"), panels
        head_weight = read("head").to(self.row_dtype, copy=True)
        # Rows cannot be looked up in a packed weight, and only widening gains enough to hold it twice.
        if shared and self.kind is not WideningLinear:
            return head_weight, Linear(self.row_dtype, head_weight)
        head = self.kind(self.row_dtype, head_weight)
        del head_weight
        return self.table("embedding"), head

    def table(self, role: str) -> Tensor:
        """A copy, made a few rows at a time, so that the file's pages do not pile up beside it."""
        first, (rows, width) = self.narrowed(self.stored.read(None, role, slice(1))), self.stored.shape(role)
        table = first.new_empty(rows, width)
        for start in range(0, rows, _TABLE_ROWS):
            table[start : start + _TABLE_ROWS] = self.stored.read(
                None, role, slice(start, start + _TABLE_ROWS)
            )
        return table

    def add_norm(
        self, part: Part, layer: int | None, norm: Norm, block: Block | None = None, times: float = 1
    ) -> None:
        if norm.is_centred:
            bias = self.stored.read(layer, f"{norm.role}_bias").to(self.row_dtype, copy=True)
            part.layer_norms[norm.role] = self.stored.gain(layer, norm).to(self.row_dtype), bias
            return
        scale = None
        if not (block and block.FOLDS_NORM and norm is block.norm):
            scale = (
                arranged(block, norm.role, self._scale(layer, norm) * times).view(-1, norm.size).squeeze(0)
            )
        part.rms_norms[norm.role] = RmsNorm(torch.tensor(norm.epsilon * norm.size).sqrt(), scale)

    def folded_scale(self, layer: int, block: Block, projection: Projection) -> Tensor | None:
        """The part of the norm before a block that its first products take over."""
        if projection.is_output or not block.FOLDS_NORM or block.norm is None or block.norm.is_centred:
            return None
        return self._scale(layer, block.norm)

    def narrowed(self, weight: Tensor) -> Tensor:
        """In the served dtype, if that is smaller than the stored one."""
        return weight.to(min(weight.dtype, self.dtype, key=lambda dtype: dtype.itemsize))

    def _product(
        self, layer: int, block: Block, projection: Projection, scale: Tensor | None, expert: str = ""
    ) -> Linear:
        def stack(suffix: str) -> Tensor:
            roles = (matrix.role + suffix for matrix in projection.matrices)
            return torch.cat(
                [arranged(block, role, self.stored.read(layer, role + expert)) for role in roles]
            )

        bias = stack("_bias") if projection.is_biased else None
        if projection.is_router:
            return Linear(torch.float32, stack(""), bias)
        is_narrowed = self.has_panels and not self.model.is_encoder
        weight = self.narrowed(stack("")) if is_narrowed else stack("")
        return self.kind(self.row_dtype, weight, bias, scale)

    def _scale(self, layer: int | None, norm: Norm) -> Tensor:
        return self.stored.gain(layer, norm) * norm.size**0.5


def arranged(block: Block | None, role: str, outputs: Tensor) -> Tensor:
    """A role's outputs in the order that the CPU computes them, where RoPE is one complex multiplication.

    So dimensions that turn together are neighbours. Queries and keys are reordered alike, which keeps their
    dot products.
    """
    if not (isinstance(block, Attention) and block.rotary_dim and role in block.turned):
        return outputs
    turning, size = block.rotary_dim, block.turned[role]
    order = torch.cat([torch.arange(turning).view(2, -1).T.flatten(), torch.arange(turning, size)])
    return outputs.unflatten(0, (-1, size)).index_select(1, order).flatten(0, 1)
