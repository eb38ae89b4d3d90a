"""LoRA adapters as weights. Each has a band of the rank in two matrices that all of them share.

Graphs compute every band for every token, and keep the band of the token's own adapter. So they depend on
how many adapters there is room for, and of what rank, and not on the adapters themselves.
"""

from collections.abc import Iterator, Sequence

import torch

from shard.backends.neuron.native.layout import Joined, Layout
from shard.backends.neuron.native.weights import TORCH_TYPES, Shards, place
from shard.lora.adapter import LoraAdapter, open_adapters
from shard.lora.factors import Factors, read_factors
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
    factors = [read_factors(adapter) for adapter in adapters]
    for index in range(layout.model.num_layers):
        for joined in filter(layout.ranks, layout.matrices(index)):
            whole, split = _matrices(layout, joined, [layers[index] for layers in factors])
            first, second = (split, whole) if joined.projection.is_output else (whole, split)
            yield f"{index}.{joined.name}_lora_a", first
            yield f"{index}.{joined.name}_lora_b", second


def _matrices(layout: Layout, joined: Joined, layers: list[dict[str, Factors]]) -> tuple[Shards, Shards]:
    """[hidden size, ranks], which every core holds whole, and [ranks, the core's features]."""
    dtype, room, is_output = TORCH_TYPES[layout.dtype], layout.config, joined.projection.is_output
    ranks, cores = layout.ranks(joined), layout.cores
    whole = torch.zeros(joined.projection.hidden_size, ranks, dtype=dtype)
    split = [torch.zeros(ranks, joined.features(cores), dtype=dtype) for _ in range(cores)]
    for part, (role, runs) in enumerate(joined.placement(cores).items()):
        for number, layer in enumerate(layers):
            if role in layer:
                a, b = layer[role]
                start = (part * room.max_loras + number) * room.max_lora_rank
                band = slice(start, start + len(a))
                whole[:, band] = b if is_output else a.T
                place(a if is_output else b.T, [shard[band] for shard in split], runs)
    return [whole] * cores, split
