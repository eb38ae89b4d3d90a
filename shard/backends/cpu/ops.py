"""The operations of the forward pass in torch, but for attention. A value is [rows, features]."""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.cpu.adapters import AdapterWeights, Run
from shard.backends.cpu.attention import cast, soft_cap
from shard.backends.cpu.weights import Part
from shard.model.architecture import Head
from shard.model.blocks.experts import Experts
from shard.model.ops import Activation, Ops
from shard.model.weights import Norm, Projection, Vector

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "softmax": functools.partial(torch.softmax, dim=1),
}


class _UnitRows:
    """Rows of unit length, from a norm whose scale lies in the next products. They have no other use."""

    __slots__ = ("rows",)

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows


class _Product(NamedTuple):
    """A block's output that has yet to be computed, so that one call can add it to the stream too."""

    compute: Callable[..., Tensor]  # takes what to add, if anything

    def __add__(self, other: Any) -> Any:
        return self.compute() + _computed(other)

    def __mul__(self, other: Any) -> Any:
        return self.compute() * _computed(other)

    def __truediv__(self, other: Any) -> Any:
        return self.compute() / _computed(other)


class TorchOps:
    """For one pass. `runs` are the stretches of its rows that have an adapter."""

    def __init__(
        self,
        layers: Sequence[Part],
        ends: Part,
        row_dtype: torch.dtype,
        adapters: Sequence[AdapterWeights] = (),
        runs: Sequence[Run] = (),
    ) -> None:
        self._layers, self._ends, self._row_dtype = layers, ends, row_dtype
        self._adapters, self._runs = adapters, runs
        self._index, self._part = -1, ends
        self._rows_by_expert = np.zeros(0, np.intp)

    def enter(self, layer: int | None) -> None:
        self._index, self._part = (-1, self._ends) if layer is None else (layer, self._layers[layer])

    def norm(self, x: Any, norm: Norm) -> Any:
        x = _computed(x)
        if norm.is_centred:
            return functional.layer_norm(x, (norm.size,), *self._part.layer_norms[norm.role], norm.epsilon)
        least_length, scale = self._part.rms_norms[norm.role]
        exact = cast(x, torch.float32)
        if x.shape[1] != norm.size:
            exact = exact.unflatten(1, (-1, norm.size))
        unit = exact / torch.linalg.vector_norm(exact, dim=-1, keepdim=True).hypot_(least_length)
        return _UnitRows(cast(unit, x.dtype)) if scale is None else unit.mul_(scale).flatten(1)

    def project(self, x: Any, projection: Projection) -> Sequence[Any]:
        if projection.is_output and projection.is_partial:
            return (self._multiply(projection, x),)
        if projection.is_output:
            return (_Product(functools.partial(self._multiply, projection, x)),)
        widths = [matrix.split.features for matrix in projection.matrices]
        return self._multiply(projection, x).split_with_sizes(widths, 1)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](x)

    def add(self, stream: Tensor, output: Any, scale: float) -> Tensor:
        if isinstance(output, _Product) and scale == 1:
            return output.compute(cast(stream, self._row_dtype))
        return stream.add_(_computed(output), alpha=scale)

    def sum_over_cores(self, x: Tensor) -> Tensor:
        return x

    def widen(self, x: Tensor) -> Tensor:
        return cast(x, torch.float32)

    def plus(self, x: Tensor, vector: Vector) -> Tensor:
        return x + self._part.vectors[vector.role]

    def times(self, x: Tensor, vector: Vector) -> Tensor:
        factors = self._part.vectors[vector.role]
        return cast((x.unflatten(1, (len(factors), -1)) * factors[:, None]).flatten(1), x.dtype)

    def clamp(self, x: Tensor, least: float | None, most: float | None) -> Tensor:
        return x if least is None and most is None else x.clamp(least, most)

    def repeat(self, x: Tensor, like: Tensor, size: int = 1) -> Tensor:
        return x.unflatten(1, (-1, 1, size)).expand(-1, -1, like.shape[1] // x.shape[1], -1).flatten(1)

    def resize(self, x: Tensor, size: int, new_size: int, offset: int = 0) -> Tensor:
        if size == new_size:
            return x
        return functional.pad(x.unflatten(1, (-1, size)), (offset, new_size - size - offset)).flatten(1)

    def total(self, x: Tensor, size: int) -> Tensor:
        return self.repeat(x.unflatten(1, (-1, size)).sum(2), x)

    def top(self, x: Tensor, count: int, size: int) -> Tensor:
        groups = x.unflatten(1, (-1, size))
        return torch.zeros_like(groups).scatter_(2, groups.topk(count, sorted=False).indices, 1.0).flatten(1)

    def experts(self, x: Tensor, shares: Tensor, block: Experts) -> Tensor:
        """A token's experts are summed in an order that does not depend on the other tokens."""
        chosen = shares.abs().topk(block.router.experts_per_token).indices
        weights, order = shares.gather(1, chosen), chosen.flatten().argsort()
        self._rows_by_expert = np.bincount(chosen.numpy().ravel(), minlength=shares.shape[1])
        rows = x[order // chosen.shape[1]]
        if block.scales_input:
            rows = rows * weights.view(-1, 1)[order]
        outputs = block.expert.apply(typing.cast(Ops[Tensor], self), rows)[order.argsort()].unflatten(
            0, chosen.shape
        )
        return (outputs if block.scales_input else outputs * weights[..., None]).sum(1)

    def scores(self, x: Tensor, head: Head) -> Tensor:
        """Its scale lies in its norm."""
        product = self._ends.products["head"]
        return product.apply(cast(x, self._row_dtype if head.norm else torch.float32)).float()

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return soft_cap(x, cap)

    def _multiply(self, projection: Projection, x: Any, plus: Tensor | None = None) -> Tensor:
        if isinstance(x, _UnitRows) != (projection.name in self._part.folded):
            raise ValueError(
                f"a block's input goes to all its projections but the output, unlike {projection.name}'s"
            )
        dtype = torch.float32 if projection.is_router else self._row_dtype
        rows = cast(x.rows if isinstance(x, _UnitRows) else x, dtype)
        if projection.stacks:
            return self._part.experts[projection.name].apply(rows, self._rows_by_expert)
        product = self._part.products[projection.name]
        y = product.apply(rows) if plus is None else product.plus(rows, plus)
        for adapter, some in self._runs:
            if update := self._adapters[adapter - 1][self._index].get(projection.name):
                update.add(rows[some], y[some])
        return y


def _computed(x: Any) -> Any:
    return x.compute() if isinstance(x, _Product) else x
