"""The host's side of each graph: picks the smallest that fits, and computes what it is fed."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from shard.backends.base import Span
from shard.backends.neuron.native.device import Device, as_fed
from shard.backends.neuron.native.heads import Heads
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import TRUNKS, Kind, Shape
from shard.backends.neuron.native.weights import TORCH_TYPES

Indices = NDArray[np.int64]


class Calls:
    def __init__(self, layout: Layout, device: Device, embedding: np.ndarray, listed: int) -> None:
        self._layout, self._device, self._embedding = layout, device, embedding
        self._shapes = device.by_kind
        self.heads = Heads(layout, device, listed)
        self.chunk = self._shapes["prompt"][-1].width
        positions, dtype = np.arange(layout.slot_length), TORCH_TYPES[layout.dtype]
        self._turns = {
            f"rope{index}": as_fed(torch.from_numpy(np.stack(rope.cos_sin(positions))).to(dtype))
            for index, rope in enumerate(layout.model.ropes)
        }

    def fitting(self, kind: Kind, width: int, end: int) -> Shape:
        """The smallest trunk that takes `width` tokens a row, and writes a slot up to `end` tokens."""
        needed = min(end + 1, self._layout.slot_length)
        return next(shape for shape in self._shapes[kind] if shape.width >= width and shape.extent >= needed)

    def trunk(self, shape: Shape, rows: Sequence[Span], adapters: Indices) -> list[bool]:
        """Write each row's tokens, of which an idle row has none. Says which rows stayed finite.

        `adapters` has one for each slot. The state after token i of row r is then number r * shape.width + i.
        """
        slots, starts, counts = np.array([(slot, start, len(tokens)) for slot, start, tokens in rows]).T
        offsets = np.arange(shape.width)[:, None]
        is_token = offsets < counts  # [width, rows], as the cache has them
        positions = np.where(is_token, starts + offsets, 0)
        # Padding is zeros, which no weight can turn into an overflow.
        embeddings = self._embedding[np.array([token for row in rows for token in row.tokens], np.intp)]
        if len(embeddings) < is_token.size:
            padded = np.zeros((shape.rows, shape.width, embeddings.shape[1]), embeddings.dtype)
            padded[is_token.T], embeddings = embeddings, padded
        feeds = {
            "embeddings": embeddings,
            "cells": self._cells(slots, positions, is_token),
            "held": starts,
            "slot": slots,
            "adapters": adapters[slots],
            **{name: table.take(positions, 1) for name, table in self._turns.items()},
        }
        (probe,) = self._device.run(shape, feeds, cores_read=1)
        return list(np.isfinite(probe.float().numpy()).reshape(shape.rows, -1).all(1).tolist())

    def copy(self, source: int, target: int, length: int) -> None:
        (shape,) = self._shapes["copy"]
        for start in range(0, length, shape.width):
            positions = np.arange(start, start + shape.width)
            sources, cells = (self._cells(slot, positions, positions < length) for slot in (source, target))
            self._device.run(shape, {"sources": sources, "cells": cells})

    def clear(self, slot: int) -> None:
        """Set all of a slot's cache to zero."""
        (shape,) = self._shapes["clear"]
        for start in range(-1, self._layout.slot_length - 1, shape.width):
            self._device.run(shape, {"cells": self._cells(slot, np.arange(start, start + shape.width), True)})

    def run_each_graph(self, only_smallest: bool) -> None:
        """Nothing is written beyond the scratch position. `only_smallest` runs one graph of each kind."""
        for shapes in self._shapes.values():
            for shape in shapes[:1] if only_smallest else shapes:
                if shape.kind in TRUNKS:
                    idle = [Span(slot, 0, ()) for slot in range(shape.rows)]
                    self.trunk(shape, idle, np.zeros(shape.rows, np.int64))
                else:
                    self._device.run_idle(shape)

    def _cells(self, slots: Indices | int, positions: Indices, is_token: NDArray[np.bool_] | bool) -> Indices:
        """Where tokens lie in the cache. A slot's very last token has no cell, since none can follow it."""
        is_stored = is_token & (positions + 1 < self._layout.slot_length)
        return np.where(is_stored, positions + 1, 0) * self._layout.slots + slots
