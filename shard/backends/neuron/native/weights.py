"""Reads a checkpoint one matrix at a time, and splits each among the cores."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from shard.backends.cpu.checkpoint import TensorReader
from shard.backends.neuron.native.layout import FIRST_TOKEN, MATRICES, SUMMED, Layout
from shard.backends.neuron.native.placement import Run, even_runs, placement
from shard.families import Piece, TensorMap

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


class Weights:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._dtype = TORCH_TYPES[layout.dtype]
        self._reader = TensorReader(Path(layout.config.model_dir))
        self._map = TensorMap(layout.model, self._reader.stored_names)

    def for_cores(self) -> Iterator[tuple[str, Shards]]:
        """Each of the base model's weights. Drop one before taking the next, and the host holds little."""
        yield "final_norm", self._norm(self._map.final_norm)
        yield "head", self._head()
        firsts = torch.arange(self._layout.cores, dtype=torch.int32) * self._layout.vocab
        yield FIRST_TOKEN, list(firsts.split(1))
        for index in range(self._layout.model.num_layers):
            pieces = self._map.layer(index)
            for role in self._layout.layer_weights:
                if role in MATRICES:
                    yield from self._matrix(f"{index}.{role}", role, pieces)
                elif not role.endswith(("_scale", "_lora_a", "_lora_b")):  # a scale comes with its matrix
                    yield f"{index}.{role}", self._small(role, pieces)

    def embedding(self) -> Tensor:
        """[vocabulary, hidden size], scaled. It stays on the host."""
        model = self._layout.model
        table = torch.empty(model.vocab_size, model.hidden_size, dtype=self._dtype)
        for _, start, _, count in _in_blocks([Run(0, 0, 0, model.vocab_size)], model.vocab_size):
            table[start : start + count] = self._reader.piece(self._map.embedding)[start : start + count]
        return table.mul_(model.embedding_scale)

    def _head(self) -> Shards:
        layout = self._layout
        shards = self._zeros(layout.head_weights["head"].sizes, self._dtype)
        for run in _in_blocks(even_runs(layout.model.vocab_size, layout.vocab), layout.model.vocab_size):
            place(self._reader.piece(self._map.head).T, shards, [run])
        return shards

    def _matrix(self, name: str, role: str, pieces: dict[str, Piece]) -> Iterator[tuple[str, Shards]]:
        spec = self._layout.layer_weights[role]
        shards = self._zeros(spec.sizes, torch.float32 if spec.dtype == "s8" else self._dtype)
        for source, runs in placement(self._layout, role).items():
            stored = self._reader.piece(pieces[source])
            place(stored if role in SUMMED else stored.T, shards, runs)
        if spec.dtype == "s8":
            yield f"{name}_scale", _quantize(shards, inputs_axis=int(role in SUMMED))
        yield name, shards

    def _small(self, role: str, pieces: dict[str, Piece]) -> Shards:
        """A norm, a router or a bias."""
        matrix = role.removesuffix("_bias")
        if role.endswith("_norm"):
            return self._norm(pieces[role])
        if role == "router":
            return [self._reader.piece(pieces[role]).T.to(self._dtype)] * self._layout.cores
        if matrix in SUMMED:
            return [self._reader.piece(pieces[role]).to(self._dtype)] * self._layout.cores
        shards = self._zeros(self._layout.layer_weights[role].sizes, self._dtype)
        for source, runs in placement(self._layout, matrix).items():
            place(self._reader.piece(pieces[f"{source}_bias"]), shards, runs)
        return shards

    def _norm(self, piece: Piece) -> Shards:
        return [self._reader.piece(piece).float() + self._layout.model.norm_offset] * self._layout.cores

    def _zeros(self, sizes: tuple[int, ...], dtype: torch.dtype) -> Shards:
        return [torch.zeros(sizes, dtype=dtype) for _ in range(self._layout.cores)]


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
