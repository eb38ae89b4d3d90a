"""The host's side of an encoder on one NeuronCore."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shard.backends.base import Capabilities, Rows, Window
from shard.backends.embeddings import Embeddings
from shard.backends.neuron.native.device import Device, as_fed
from shard.backends.neuron.native.encoder_graph import by_window, ropes_used, starts_name, weights_of
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import Shape, assign
from shard.backends.neuron.native.weights import TORCH_TYPES, Shards, without_infinities
from shard.backends.readout import Pooler
from shard.checkpoint.reader import Weights
from shard.model.weights import Norm


def encoder_weights(layout: Layout, stored: Weights) -> Iterator[tuple[str, Shards]]:
    for name, spec, layer, source in weights_of(layout):
        tensor = stored.gain(layer, source) if isinstance(source, Norm) else stored.read(layer, source)
        yield name, [tensor.to(TORCH_TYPES[spec.dtype], copy=True).contiguous()]


class NativeEncoder:
    def __init__(self, layout: Layout, device: Device, embeddings: Embeddings, pooler: Pooler | None) -> None:
        self.capabilities = Capabilities.of(layout.config, layout.model.vocab_size)
        self.shapes, self.packs = device.shapes, pooler is not None
        self.device, self._embeddings, self._pooler = device, embeddings, pooler
        self._model, self._dtype = layout.model, TORCH_TYPES[layout.dtype]
        positions = np.arange(max(shape.width for shape in self.shapes))
        self._turns = {
            rope: torch.from_numpy(np.hstack(self._model.ropes[rope].cos_sin(positions))).to(self._dtype)
            for rope in ropes_used(self._model)
        }

    def warmup(self, window: Window) -> list[Rows]:
        return [self._finished([window], self.run(shape, [[window]]))[0] for shape in self.shapes]

    def encode(self, windows: Sequence[Window]) -> list[Rows]:
        results: dict[int, Rows] = {}
        for shape, rows in assign([window.shape[1] for window in windows], self.shapes, self.packs):
            numbers = [number for row in rows for number in row]
            outputs = self.run(shape, [[windows[number] for number in row] for row in rows])
            finished = self._finished([windows[number] for number in numbers], outputs)
            for number, scores in zip(numbers, finished, strict=True):
                # On a NeuronCore, one window's NaN reaches the others of its call.
                is_own = len(numbers) == 1 or np.isfinite(scores).all()
                results[number] = scores if is_own else self.encode([windows[number]])[0]
        return [results[number] for number in range(len(windows))]

    def run(self, shape: Shape, rows: Sequence[Sequence[Window]]) -> list[Tensor]:
        """What the graph gives for the tokens of each window, row after row."""
        embeddings = torch.zeros(shape.width, shape.rows, self._model.hidden_size, dtype=self._dtype)
        places: list[tuple[int, slice]] = []
        for row, windows in enumerate(rows):
            end = 0
            for window in windows:
                places.append((row, slice(end, end := end + window.shape[1])))
                embeddings[places[-1][1], row] = self._embeddings.of(window)
        feeds = self._packed(shape, places) if self.packs else {"lengths": _lengths(shape, places)}
        outputs = self.device.run(shape, {"embeddings": as_fed(without_infinities(embeddings)), **feeds}, -1)
        # Either is a copy, which the next call leaves alone.
        scores = outputs[0].to(torch.float32, copy=True) if self.packs else torch.stack(outputs, 2)
        return [scores[tokens, row] for row, tokens in places]

    def _finished(self, windows: Sequence[Window], outputs: list[Tensor]) -> list[Rows]:
        return self._pooler(windows, outputs) if self._pooler else [each.numpy() for each in outputs]

    def _packed(self, shape: Shape, places: list[tuple[int, slice]]) -> dict[str, NDArray[np.generic]]:
        """Each place that no window takes is a window of its own, so that its softmax is sound."""
        columns = np.tile(np.arange(shape.width, dtype=np.int32), (shape.rows, 1))
        firsts, ends = columns.copy(), columns + 1
        mixers = by_window(self._model)
        for row, tokens in places:
            firsts[row, tokens] = tokens.start
            if not all(mixer.is_causal for mixer in mixers.values()):
                ends[row, tokens] = tokens.stop
        positions = columns - firsts
        by_token = torch.from_numpy(positions.T.ravel())
        return {
            "ends": ends,
            **{starts_name(window): firsts + mixer.first_seen(positions) for window, mixer in mixers.items()},
            **{f"rope{rope}": as_fed(table[by_token]) for rope, table in self._turns.items()},
        }


def _lengths(shape: Shape, places: list[tuple[int, slice]]) -> NDArray[np.int32]:
    lengths = np.ones(shape.rows, np.int32)  # a spare row sees one token, so that its softmax is sound
    lengths[: len(places)] = [tokens.stop for _, tokens in places]
    return lengths
