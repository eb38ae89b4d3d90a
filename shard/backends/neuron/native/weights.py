"""Reads a checkpoint one matrix at a time, and splits each among the cores."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from shard.backends.neuron.native.layout import FIRST_TOKEN, INT8_MAX, Joined, Layout
from shard.checkpoint.reader import Weights
from shard.model.splits import Run, Split, Whole
from shard.model.weights import Norm

TORCH_TYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "s32": torch.int32,
    "s8": torch.int8,
}

Shards = list[Tensor]  # one for each core

_TABLE_BLOCKS = 64  # the embedding and the head are read in this many parts, so neither is held twice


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
        for norm in layout.norms(None):
            yield norm.role, [self._stored.gain(None, norm)] * cores
        for layer in range(self._model.num_layers):
            for norm in layout.norms(layer):
                yield from self._norm(layer, norm)
            for vector in layout.vectors(layer):
                yield f"{layer}.{vector.role}", self._shares(self._stored.vector(layer, vector), vector.split)
            for joined in layout.matrices(layer):
                yield from self._matrix(layer, joined)
                if joined.projection.is_biased:
                    yield f"{layer}.{joined.name}_bias", self._bias(layer, joined)

    def tables(self) -> dict[str, Tensor]:
        """The embeddings, scaled, by the input of a trunk that takes their rows. They stay on the host."""
        embedding = self._model.embedding
        tables = {"embeddings": self._table("embedding", embedding.scale)}
        if embedding.by_layer:
            tables["layer_embeddings"] = self._table("layer_embedding", embedding.by_layer.width**0.5)
        return tables

    def _table(self, role: str, scale: float) -> Tensor:
        rows = self._model.vocab_size
        table = torch.empty(rows, self._stored.shape(role)[1], dtype=self._dtype)
        for _, start, _, count in _in_blocks([Run(0, 0, 0, rows)], rows):
            table[start : start + count] = self._stored.read(None, role, slice(start, start + count))
        return without_infinities(table.mul_(scale))

    def _norm(self, layer: int, norm: Norm) -> Iterator[tuple[str, Shards]]:
        name, gain = f"{layer}.{norm.role}", self._stored.gain(layer, norm)
        yield name, self._shares(gain, norm.split) if norm.split else [gain] * self._layout.cores
        if norm.split:
            members = torch.eye(norm.features // norm.size).repeat_interleave(norm.size, 1)
            yield f"{name}_groups", [each.T.contiguous() for each in self._shares(members, norm.split)]

    def _shares(self, whole: Tensor, split: Split) -> Shards:
        cores = self._layout.cores
        shards = [whole.new_zeros(*whole.shape[:-1], split.share(cores)) for _ in range(cores)]
        place(whole, shards, split.runs(cores))
        return shards

    def _head(self) -> Shards:
        layout = self._layout
        shards = self._zeros("head", self._dtype)
        for run in _in_blocks(layout.vocabulary.runs(layout.cores), self._model.vocab_size):
            rows = self._stored.read(None, "head", slice(run.source, run.source + run.length))
            place(rows.T, shards, [run._replace(source=0)])
        return shards

    def _matrix(self, layer: int, joined: Joined) -> Iterator[tuple[str, Shards]]:
        name, is_output, experts = (
            f"{layer}.{joined.name}",
            joined.projection.is_output,
            joined.projection.experts,
        )
        is_quantised = self._layout.weights[name].dtype == "s8"
        shards = self._zeros(name, torch.float32 if is_quantised else self._dtype)
        for role, runs, own in self._placed(joined, shards):
            stored = self._stored.read(layer, role)
            place(stored if is_output else stored.T, [each.T for each in own] if experts else own, runs)
        if is_quantised:
            yield f"{name}_scale", _quantize(shards, 2 if experts else int(is_output))
        yield name, shards

    def _bias(self, layer: int, joined: Joined) -> Shards:
        """One that is added before the cores' products are summed is only on the first."""
        shards, projection = self._zeros(f"{layer}.{joined.name}_bias", self._dtype), joined.projection
        for role, runs, own in self._placed(joined, shards, "_bias"):
            if projection.is_output:
                runs = list(Whole(projection.hidden_size).runs(len(own)))
            place(self._stored.read(layer, role), own, runs[:1] if projection.is_partial else runs)
        return shards

    def _placed(
        self, joined: Joined, shards: Shards, suffix: str = ""
    ) -> Iterator[tuple[str, list[Run], Shards]]:
        """Each role in the checkpoint, where its features go, and in which part of the shards."""
        for role, runs in joined.placement(self._layout.cores).items():
            if not joined.projection.experts:
                yield role + suffix, runs, shards
            for expert in range(joined.projection.experts):
                yield f"{role}{suffix}.{expert}", runs, [shard[expert] for shard in shards]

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


def _quantize(shards: Shards, axis: int) -> Shards:
    """Replace each shard by its int8 form, and return its scales: one for each line along that axis."""
    scales = []
    for core, shard in enumerate(shards):
        peak = torch.maximum(shard.amax(axis), -shard.amin(axis))
        scales.append(torch.where(peak > 0, peak / INT8_MAX, 1.0))  # padding is all zeros
        shards[core] = shard.div_(scales[-1].unsqueeze(axis)).round_().to(torch.int8)
    return scales
