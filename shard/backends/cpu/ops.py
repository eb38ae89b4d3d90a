"""The operations of the forward pass in torch, but for attention. A value is [rows, features]."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.cpu.adapters import AdapterWeights, Run
from shard.backends.cpu.attention import cast, soft_cap
from shard.backends.cpu.weights import Part
from shard.model.architecture import Head
from shard.model.blocks.experts import Experts
from shard.model.ops import Activation
from shard.model.weights import Norm, Projection

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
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
        if projection.is_output:
            return (_Product(functools.partial(self._multiply, projection, x)),)
        widths = [matrix.split.features for matrix in projection.matrices]
        return self._multiply(projection, x).split_with_sizes(widths, 1)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def add(self, stream: Tensor, output: Any, scale: float) -> Tensor:
        if isinstance(output, _Product) and scale == 1:
            return output.compute(stream)
        return stream.add_(_computed(output), alpha=scale)

    def experts(self, x: Any, block: Experts) -> Any:
        raise ValueError("on the CPU, a model with experts runs through transformers")

    def scores(self, x: Tensor, head: Head) -> Tensor:
        """Its scale lies in its norm."""
        product = self._ends.products["head"]
        return product.apply(cast(x, self._row_dtype if head.norm else torch.float32)).float()

    soft_cap = staticmethod(soft_cap)

    def _multiply(self, projection: Projection, x: Any, plus: Tensor | None = None) -> Tensor:
        if isinstance(x, _UnitRows) != (projection.name in self._part.folded):
            raise ValueError(
                f"a block's input goes to all its projections but the output, unlike {projection.name}'s"
            )
        rows = cast(x.rows if isinstance(x, _UnitRows) else x, self._row_dtype)
        product = self._part.products[projection.name]
        y = product.apply(rows) if plus is None else product.plus(rows, plus)
        for adapter, some in self._runs:
            if update := self._adapters[adapter - 1][self._index].get(projection.name):
                update.add(rows[some], y[some])
        return y


def _computed(x: Any) -> Any:
    return x.compute() if isinstance(x, _Product) else x
