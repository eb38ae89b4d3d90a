"""The host's side of each graph: picks the smallest that fits, and computes what it is fed."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from shard.backends.base import ForwardSpan
from shard.backends.neuron.native.device import Device, Feeds, as_fed
from shard.backends.neuron.native.heads import Heads
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import Kind, Shape
from shard.backends.neuron.native.weights import TORCH_TYPES

Indices = NDArray[np.int64]

_SCRATCH = -1  # the position that padding is written to, before a slot's first token
_STAND_INS: dict[Kind, Kind] = {"prompt": "append"}  # for graphs that did not fit on the device


class Calls:
    def __init__(self, layout: Layout, device: Device, embedding: np.ndarray, listed: int) -> None:
        self.layout, self.device, self._embedding = layout, device, embedding
        self._shapes = device.by_kind
        self.heads = Heads(layout, device, listed)
        self.forced: Shape | None = None  # a trunk to take although a smaller one fits, so that it is tried
        self.chunk = self._shapes["append"][-1].width
        positions, dtype = np.arange(layout.slot_length), TORCH_TYPES[layout.dtype]
        self._turns = {
            f"rope{index}": as_fed(torch.from_numpy(np.stack(rope.cos_sin(positions))).to(dtype))
            for index, rope in enumerate(layout.model.ropes)
        }

    def fitting(self, kind: Kind, width: int, end: int) -> Shape:
        """The smallest trunk that takes `width` tokens a row, and writes a slot up to `end` tokens."""
        needed = min(end + 1, self.layout.slot_length)
        shapes = self._shapes.get(kind, ())
        fits = (shape for shape in shapes if shape.width >= width and shape.extent >= needed)
        return self.forced or next(fits, None) or self.fitting(_STAND_INS[kind], width, end)

    def trunk(self, shape: Shape, rows: Sequence[ForwardSpan]) -> bool:
        """Write each row's tokens, of which an idle row has none. After a NaN, erase them and return False.

        The state after token i of row r is then number r * shape.width + i.
        """
        width, slots = shape.width, [row.slot for row in rows]
        # For a step's few tokens, lists are quicker than arrays. This one is [width, rows], as the cache is.
        places = [_SCRATCH] * (shape.rows * width)
        ids: list[int] = []
        for number, row in enumerate(rows):
            count = len(row.tokens)
            places[number : count * shape.rows : shape.rows] = range(row.start, row.start + count)
            ids += row.tokens
        positions = np.array(places)
        embeddings = self._embedding[ids]
        if len(ids) < len(places):  # padding is zeros, which no weight can turn into an overflow
            padded = np.zeros((shape.rows, width, embeddings.shape[1]), embeddings.dtype)
            padded[np.arange(width) < [[len(row.tokens)] for row in rows]] = embeddings
            embeddings = padded
        cells = self._cells(np.array(slots * width), positions)
        feeds: Feeds = {
            "embeddings": embeddings,
            "cells": cells,
            "held": np.array([row.start for row in rows], np.int32),
            "slot": slots,
            "adapters": np.array([row.adapter for row in rows]),
            **{name: table.take(positions, 1) for name, table in self._turns.items()},
        }
        (probes,) = self.device.run(shape, feeds, cores_read=1)
        if math.isfinite(sum(probes.numpy().reshape(-1).tolist())):
            return True
        self._erase(cells)
        return False

    def copy(self, source: int, target: int, length: int) -> None:
        (shape,) = self._shapes["copy"]
        for start in range(0, length, shape.width):
            positions = np.arange(start, start + shape.width)
            positions[length - start :] = _SCRATCH
            sources, cells = (self._cells(slot, positions) for slot in (source, target))
            self.device.run(shape, {"sources": sources, "cells": cells})

    def clear(self, slot: int, length: int) -> None:
        """Set a slot's first tokens to zero in the cache."""
        self._erase(self._cells(slot, np.arange(length)))

    def _erase(self, cells: Indices) -> None:
        (shape,) = self._shapes["clear"]
        for start in range(0, len(cells), shape.width):
            self.device.run(shape, {"cells": np.resize(cells[start : start + shape.width], shape.width)})

    def _cells(self, slots: Indices | int, positions: Indices) -> Indices:
        """Where tokens lie in the cache. A slot's very last token goes to scratch, as none can follow it."""
        return (positions + 1) % self.layout.slot_length * self.layout.slots + slots
