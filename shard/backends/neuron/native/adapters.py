"""LoRA adapters as weights. Each has a band of the rank in two matrices that all of them share.

Graphs compute every band for every token, and keep the band of the token's own adapter. So they depend on
how many adapters there is room for, and of what rank, and not on the adapters themselves.
"""

from collections.abc import Iterator, Sequence

import torch

from shard.backends.neuron.native.layout import SUMMED, Layout
from shard.backends.neuron.native.placement import placement
from shard.backends.neuron.native.weights import TORCH_TYPES, Shards, place
from shard.files import some
from shard.lora import LoraAdapter, open_adapters
from shard.lora.factors import Factors, read_factors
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
        for role in layout.adapted:
            whole, split = _matrices(layout, role, [layers[index] for layers in factors])
            first, second = (split, whole) if role in SUMMED else (whole, split)
            yield f"{index}.{role}_lora_a", first
            yield f"{index}.{role}_lora_b", second


def _matrices(layout: Layout, role: str, layers: list[dict[str, Factors]]) -> tuple[Shards, Shards]:
    """[hidden size, ranks], which every core holds whole, and [ranks, the core's features]."""
    dtype, room = TORCH_TYPES[layout.dtype], layout.config
    ranks = layout.ranks(role)
    whole = torch.zeros(layout.model.hidden_size, ranks, dtype=dtype)
    split = [
        torch.zeros(ranks, layout.layer_weights[role].sizes[1], dtype=dtype) for _ in range(layout.cores)
    ]
    for part, (source, runs) in enumerate(placement(layout, role).items()):
        for number, layer in enumerate(layers):
            if source in layer:
                a, b = layer[source]
                start = (part * room.max_loras + number) * room.max_lora_rank
                band = slice(start, start + len(a))
                whole[:, band] = b if role in SUMMED else a.T
                place(a if role in SUMMED else b.T, [shard[band] for shard in split], runs)
    return [whole] * layout.cores, split
