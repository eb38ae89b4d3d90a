"""LoRA adapters in the form that the batched decoder computes with.

A batch's rows are sorted by adapter, so each adapter works on one run of them and costs the others nothing.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shard.backends.cpu.linear import Linear, PanelLinear
from shard.backends.cpu.weights import Loader, arranged
from shard.lora.factors import Factors
from shard.model.blocks.base import Block
from shard.model.weights import Projection


class Run(NamedTuple):
    adapter: int  # as in ForwardSpan, and never 0
    rows: slice


@dataclass(frozen=True)
class LowRank:
    """What an adapter adds to one of a layer's fused projections, summed in float32."""

    rank: int  # of all its roles together
    down: Linear  # their A, stacked
    ups: list[tuple[slice, slice, Linear]]  # for each role: its part of the rank, its outputs, and its B

    def add(self, x: Tensor, y: Tensor) -> None:
        narrow = self.down.apply(x.float())
        for band, columns, up in self.ups:
            up.add_to(narrow[:, band], y[:, columns])


AdapterWeights = list[dict[str, LowRank]]  # for each layer, by projection


def runs_of(adapters: Iterable[int]) -> list[Run]:
    """From the adapter of each row."""
    runs, end = [], 0
    for adapter, rows in itertools.groupby(adapters):
        runs.append(Run(adapter, slice(end, end := end + len(list(rows)))))
    return [run for run in runs if run.adapter]


class AdapterForm:
    """What adapters must have in common with the base. It keeps none of the model's files, which may go."""

    def __init__(self, base: Loader) -> None:
        self._kind, self._has_panels, self._dtype = base.kind, base.has_panels, base.dtype
        self._layers = [
            [
                (block, projection, base.folded_scale(index, block, projection))
                for block in layer.blocks
                for projection in block.projections()
                if projection.is_adaptable
            ]
            for index, layer in enumerate(base.model.layers)
        ]

    def of(self, layers: list[dict[str, Factors]]) -> AdapterWeights:
        self._end_mapping()
        weights = [
            {
                projection.name: self._low_rank(block, projection, scale, factors)
                for block, projection, scale in projections
                if any(matrix.role in factors for matrix in projection.matrices)
            }
            for projections, factors in zip(self._layers, layers, strict=True)
        ]
        self._end_mapping()
        return weights

    def _end_mapping(self) -> None:
        """An adapter that is unloaded would keep its memory for as long as a neighbour in the arena stays."""
        if self._has_panels:
            from shard.backends.cpu.kernels.product import arena  # only now, since this loads LLVM

            arena.end_mapping()

    def _low_rank(
        self, block: Block, projection: Projection, scale: Tensor | None, factors: dict[str, Factors]
    ) -> LowRank:
        stacked: list[Tensor] = []
        ups = []
        rank = end = 0
        for matrix in projection.matrices:
            columns = slice(end, end := end + projection.outputs(matrix))
            if (role := matrix.role) in factors:
                a, b = factors[role]
                if not stacked or a is not stacked[-1]:  # roles that are stored fused share theirs
                    stacked.append(a)
                    rank += len(a)
                ups.append((slice(rank - len(a), rank), columns, arranged(block, role, b)))
        down = self._linear(self._kind, torch.cat(stacked), scale)  # first in memory, since it is read first
        return LowRank(
            rank, down, [(band, columns, self._linear(PanelLinear, b)) for band, columns, b in ups]
        )

    def _linear(self, kind: type[Linear], weight: Tensor, input_scale: Tensor | None = None) -> Linear:
        """`kind` counts only beside panels, where A must take the rows that the base takes."""
        if not self._has_panels:
            return Linear(torch.float32, weight, None, input_scale)
        # A small batch takes as long as reading its weights does. In float32, they shrink only without loss.
        half = weight.bfloat16()
        compact = half if torch.equal(half.float(), weight) else weight.to(self._dtype)
        return kind(torch.float32, compact, None, input_scale)
