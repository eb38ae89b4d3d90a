"""LoRA adapters as weights. Each has a band of the rank in two matrices that all of them share.

Graphs compute every band for every token, and keep the band of the token's own adapter. So they depend on
how many adapters there is room for, and of what rank, and not on the adapters themselves.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from shard.backends.base import Writes
from shard.backends.neuron.native.layout import Joined, Layout
from shard.backends.neuron.native.residents import Residents
from shard.backends.neuron.native.weights import TORCH_TYPES, Shards, place
from shard.lora.adapter import LoraAdapter, open_adapters, open_for_room, refusal
from shard.lora.factors import Factors, factors_of, read_factors
from shard.system.files import some
from shard.types import SetupError


def fitting_adapters(layout: Layout) -> tuple[LoraAdapter, ...]:
    """The config's adapters. Those that the graphs have no room for are refused."""
    config = layout.config
    adapters = open_adapters(config.lora_adapters, layout.model)
    if extra := [repr(adapter.name) for adapter in adapters[config.max_loras :]]:
        raise SetupError(
            f"The graphs have room for {config.max_loras} adapter(s), which leaves none for {some(extra)}",
            f"serve fewer adapters, or compile the model with --max-loras {len(adapters)}.",
        )
    largest = max(adapters, key=lambda adapter: adapter.rank, default=None)
    if largest and largest.rank > config.max_lora_rank:
        raise SetupError(
            f"The adapter {largest.name!r} has rank {largest.rank}, and the graphs have room for rank "
            f"{config.max_lora_rank}",
            f"compile the model with --max-lora-rank {largest.rank}.",
        )
    return adapters


def adapter_weights(layout: Layout, adapters: Sequence[LoraAdapter]) -> Iterator[tuple[str, Shards]]:
    """Bands, and parts of bands, that no adapter fills are zeros."""
    dtype, cores, factors = TORCH_TYPES[layout.dtype], layout.cores, list(map(read_factors, adapters))
    for adapter, layers in zip(adapters, factors, strict=True):
        try:
            _check_range(layout, layers)
        except SetupError as error:
            raise refusal(adapter.name, adapter.weights.parent, error) from error
    for index in range(layout.model.num_layers):
        for joined in filter(layout.ranks, layout.matrices(index)):
            ranks = layout.ranks(joined)
            whole = torch.zeros(joined.projection.hidden_size, ranks, dtype=dtype)
            split = [torch.zeros(ranks, joined.features(cores), dtype=dtype) for _ in range(cores)]
            for number, layers in enumerate(factors):
                _fill_band(layout, joined, number, layers[index], [whole], split)
            yield from zip(_names(index, joined), ([whole] * cores, split), strict=True)


class Bands:
    """Rewrites one adapter's bands. The others' are read back from the cores, so the host keeps no copy."""

    def __init__(self, layout: Layout, residents: Residents) -> None:
        self._layout, self._residents = layout, residents

    def read_adapter(self, place: int, folder: str) -> Writes:
        layout = self._layout
        layers = factors_of(open_for_room(folder, layout.model, layout.config.max_lora_rank))
        _check_range(layout, layers)
        return [partial(self._write, place - 1, index, factors) for index, factors in enumerate(layers)]

    def _write(self, number: int, index: int, factors: dict[str, Factors]) -> None:
        layout, editing = self._layout, self._residents.editing
        for joined in filter(layout.ranks, layout.matrices(index)):
            of_whole, of_split = _names(index, joined)
            with editing(of_whole) as whole, editing(of_split) as split:
                _fill_band(layout, joined, number, factors, whole, split)


def _names(index: int, joined: Joined) -> tuple[str, str]:
    """Of [hidden size, ranks], which every core holds whole, and of [ranks, the core's features]."""
    a, b = (f"{index}.{joined.name}_lora_{factor}" for factor in "ab")
    return (b, a) if joined.projection.is_output else (a, b)


def _fill_band(
    layout: Layout, joined: Joined, number: int, factors: dict[str, Factors], whole: Shards, split: Shards
) -> None:
    """Nothing stays of an adapter that had it before."""
    room, is_output = layout.config, joined.projection.is_output
    for part, (role, runs) in enumerate(joined.placement(layout.cores).items()):
        start = (part * room.max_loras + number) * room.max_lora_rank
        for matrix in (*(each.T for each in whole), *split):
            matrix[start : start + room.max_lora_rank] = 0
        if role in factors:
            a, b = factors[role]
            band = slice(start, start + len(a))
            for each in whole:
                each[:, band] = b if is_output else a.T
            place(a if is_output else b.T, [shard[band] for shard in split], runs)


def _check_range(layout: Layout, layers: list[dict[str, Factors]]) -> None:
    """Other tokens multiply a band by 0, so an infinity in it would give every request NaN."""
    largest = torch.finfo(TORCH_TYPES[layout.dtype]).max
    if not all(each.abs().max() <= largest for layer in layers for pair in layer.values() for each in pair):
        raise SetupError(
            f"With its scale, it has a weight that {layout.config.dtype} cannot hold",
            "check its lora_alpha, or serve the model in a wider --dtype.",
        )
