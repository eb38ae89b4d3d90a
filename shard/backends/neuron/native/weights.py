"""Reads a checkpoint one matrix at a time, and splits each among the cores."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from shard.backends.neuron.native.layout import FIRST_TOKEN, Joined, Layout
from shard.checkpoint.reader import Weights
from shard.model.splits import Run

TORCH_TYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "s32": torch.int32,
    "s8": torch.int8,
}

Shards = list[Tensor]  # one for each core

_TABLE_BLOCKS = 64  # the embedding and the head are read in this many parts, so neither is held twice
_INT8_MAX = 127


class Splitter:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._model = layout, layout.model
        self._dtype = TORCH_TYPES[layout.dtype]
        self._stored = Weights(layout.config.model_dir, layout.model)

    def for_cores(self) -> Iterator[tuple[str, Shards]]:
        """Each of the base model's weights. Drop one before taking the next, and the host holds little."""
        layout, cores = self._layout, self._layout.cores
        if final := self._model.head.norm:
            yield final.role, [self._stored.gain(None, final)] * cores
        yield "head", self._head()
        yield FIRST_TOKEN, list((torch.arange(cores, dtype=torch.int32) * layout.vocab).split(1))
        for layer in range(self._model.num_layers):
            for norm in layout.norms(layer):
                yield f"{layer}.{norm.role}", [self._stored.gain(layer, norm)] * cores
            for joined in layout.matrices(layer):
                yield from self._matrix(layer, joined)
                if joined.projection.is_biased:
                    yield f"{layer}.{joined.name}_bias", self._bias(layer, joined)

    def embedding(self) -> Tensor:
        """[vocabulary, hidden size], scaled. It stays on the host."""
        model = self._model
        table = torch.empty(model.vocab_size, model.hidden_size, dtype=self._dtype)
        for _, start, _, count in _in_blocks([Run(0, 0, 0, model.vocab_size)], model.vocab_size):
            table[start : start + count] = self._stored.read(None, "embedding", slice(start, start + count))
        return without_infinities(table.mul_(model.embedding.scale))

    def _head(self) -> Shards:
        layout = self._layout
        shards = self._zeros("head", self._dtype)
        for run in _in_blocks(layout.vocabulary.runs(layout.cores), self._model.vocab_size):
            rows = self._stored.read(None, "head", slice(run.source, run.source + run.length))
            place(rows.T, shards, [run._replace(source=0)])
        return shards

    def _matrix(self, layer: int, joined: Joined) -> Iterator[tuple[str, Shards]]:
        name, is_output = f"{layer}.{joined.name}", joined.projection.is_output
        is_quantised = self._layout.weights[name].dtype == "s8"
        shards = self._zeros(name, torch.float32 if is_quantised else self._dtype)
        for role, runs in joined.placement(self._layout.cores).items():
            stored = self._stored.read(layer, role)
            place(stored if is_output else stored.T, shards, runs)
        if is_quantised:
            yield f"{name}_scale", _quantize(shards, inputs_axis=int(is_output))
        yield name, shards

    def _bias(self, layer: int, joined: Joined) -> Shards:
        if joined.projection.is_output:  # it is added once the cores' products are summed
            return [self._stored.read(layer, f"{joined.name}_bias").to(self._dtype)] * self._layout.cores
        shards = self._zeros(f"{layer}.{joined.name}_bias", self._dtype)
        for role, runs in joined.placement(self._layout.cores).items():
            place(self._stored.read(layer, f"{role}_bias"), shards, runs)
        return shards

    def _zeros(self, name: str, dtype: torch.dtype) -> Shards:
        return [torch.zeros(self._layout.weights[name].sizes, dtype=dtype) for _ in range(self._layout.cores)]


def without_infinities(embeddings: Tensor) -> Tensor:
    """In place. As a NaN, one is sure to show in what a graph returns."""
    return embeddings.nan_to_num_(torch.nan, torch.nan, torch.nan)


def place(stored: Tensor, shards: Shards, runs: Iterable[Run]) -> None:
    """Features lie along the last axis of both."""
    for core, source, target, count in runs:
        shards[core][..., target : target + count] = stored[..., source : source + count]


def _in_blocks(runs: Iterable[Run], total: int) -> Iterator[Run]:
    block = -(-total // _TABLE_BLOCKS)
    for core, source, target, count in runs:
        for at in range(0, count, block):
            yield Run(core, source + at, target + at, min(block, count - at))


def _quantize(shards: Shards, inputs_axis: int) -> Shards:
    """Replace each shard by its int8 form, and return its scales: one for each output."""
    scales = []
    for core, shard in enumerate(shards):
        peak = torch.maximum(shard.amax(inputs_axis), -shard.amin(inputs_axis))
        scales.append(torch.where(peak > 0, peak / _INT8_MAX, 1.0))  # padding is all zeros
        shards[core] = shard.div_(scales[-1].unsqueeze(inputs_axis)).round_().to(torch.int8)
    return scales
