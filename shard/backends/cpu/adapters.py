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
from shard.backends.cpu.weights import PROJECTIONS, WeightReader
from shard.families import Piece
from shard.lora import LoraAdapter
from shard.lora.factors import Factors, read_factors


class Run(NamedTuple):
    adapter: int  # as in ForwardSpan, and never 0
    rows: slice


@dataclass(frozen=True)
class LowRank:
    """What an adapter adds to one of a layer's fused projections, computed in float32."""

    rank: int  # of all its roles together
    down: Linear  # their A, stacked
    ups: list[tuple[slice, slice, Linear]]  # for each role: its part of the rank, its outputs, and its B

    def add(self, x: Tensor, y: Tensor) -> None:
        narrow = self.down.apply(x.float())
        for band, columns, up in self.ups:
            up.add_to(narrow[:, band], y[:, columns])


AdapterWeights = list[dict[str, LowRank]]  # for each layer, by the names of PROJECTIONS


def runs_of(adapters: Iterable[int]) -> list[Run]:
    """From the adapter of each row."""
    runs, end = [], 0
    for adapter, rows in itertools.groupby(adapters):
        runs.append(Run(adapter, slice(end, end := end + len(list(rows)))))
    return [run for run in runs if run.adapter]


def read_adapter(adapter: LoraAdapter, base: WeightReader) -> AdapterWeights:
    layers = []
    for index, factors in enumerate(read_factors(adapter)):
        pieces = base.tensors.layer(index)
        changed = (name for name, (roles, _) in PROJECTIONS.items() if factors.keys() & roles)
        layers.append({name: _low_rank(name, factors, pieces, base) for name in changed})
    return layers


def _low_rank(
    name: str, factors: dict[str, Factors], pieces: dict[str, Piece], base: WeightReader
) -> LowRank:
    roles, norm = PROJECTIONS[name]
    stacked: list[Tensor] = []
    ups = []
    rank = end = 0
    for role in roles:
        columns = slice(end, end := end + pieces[role].shape[0])
        if role in factors:
            a, b = factors[role]
            if not stacked or a is not stacked[-1]:  # roles that are stored fused share theirs
                stacked.append(a)
                rank += len(a)
            ups.append((slice(rank - len(a), rank), columns, base.arranged(role, b)))
    scale = base.norm_scale(pieces[norm]) if norm else None
    down = _linear(torch.cat(stacked), base, scale)  # first in memory, since it is read first
    return LowRank(rank, down, [(band, columns, _linear(b, base)) for band, columns, b in ups])


def _linear(weight: Tensor, base: WeightReader, input_scale: Tensor | None = None) -> Linear:
    if base.kind is not PanelLinear:
        return Linear(torch.float32, weight, None, input_scale)
    # A small batch takes as long as reading its weights does. In float32, they shrink only without loss.
    half = weight.bfloat16()
    compact = half if torch.equal(half.float(), weight) else base.narrowed(weight)
    return PanelLinear(torch.float32, compact, None, input_scale)
