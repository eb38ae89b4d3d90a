"""The host's side of the graphs that give logits: whole rows, or shortlists and the rows that they leave."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from shard.backends.base import BLOCK, ForwardSpan, Rows
from shard.backends.neuron.native.device import Device
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import FAR, Kind, Shape
from shard.backends.neuron.native.tables import Tables
from shard.backends.shortlists import Ask, Shortlists

# Of 1 / temperature. Beyond these, what stands for infinity on the device would weigh something, or overflow.
_LEAST_SCALE, _MOST_SCALE = 1e-6, 1e20


class Heads:
    """`picks` are the numbers of hidden states that the last forward left."""

    def __init__(self, layout: Layout, device: Device, listed: int) -> None:
        self.listed = listed  # the length of a shortlist
        self.sizes = [shape.rows for shape in device.by_kind.get("shortlist", ())]
        self.pick_sizes = [shape.rows for shape in device.by_kind.get("pick", ())]
        self.most_states = layout.states.sizes[0] - 1
        self._layout, self._device = layout, device
        self._tables = Tables(device, layout.slots)
        self._steps = 0

    def plain(self, picks: Sequence[int], logits: Rows) -> None:
        """Fills the first rows of `logits`. One row's NaN reaches the others, which are then read alone."""
        self._read("head", picks, logits)
        if len(picks) > 1:
            # Only float16 overflows in some logits. Any other NaN is in the state, and so in all of them.
            shown = logits[: len(picks), : None if self._layout.dtype == "f16" else 1]
            for row in np.flatnonzero(~np.isfinite(shown).all(1)).tolist():
                self._read("head", [picks[row]], logits[row:])

    def shortlists(
        self, picks: Sequence[int], spans: Sequence[ForwardSpan], asks: Sequence[Ask | None]
    ) -> Shortlists | None:
        """None after a NaN, which may have reached the whole rows that it left too."""
        count, listed, vocab_size = len(picks), self.listed, self._layout.model.vocab_size
        shape = self._fitting("shortlist", count)
        feeds, invalid = self._tables.feeds(shape, spans, asks)
        scales: list[float] = []
        for span, ask in zip(spans, asks, strict=True):
            if ask and _LEAST_SCALE <= ask.scale <= _MOST_SCALE:
                scales += [ask.scale] * span.wanted
            else:
                invalid += range(len(scales), len(scales) + span.wanted)
                scales += [1.0] * span.wanted
        feeds |= {"picks": _padded(picks, shape), "scales": _padded(scales, shape)}
        self._steps += 1
        (output,) = self._device.run(shape, feeds, cores_read=1)
        packed, masses_at = output.numpy()[:count], listed * (2 + self._layout.cores)
        values = packed[:, :listed].copy()
        masses = packed[:, masses_at : masses_at - (-vocab_size // BLOCK)].copy()
        if not math.isfinite(masses.sum() + values[:, 0].sum()):
            return None
        if values[:, -1].min() < -FAR / 2:  # a ban or the vocabulary's padding is listed
            values[values < -FAR / 2] = -np.inf
            invalid += np.flatnonzero(np.isinf(values[:, 0])).tolist()
        places = packed[:, listed : 2 * listed].astype(np.intp)
        places += np.arange(2 * listed, packed.size, packed.shape[1])[:, None]
        ids = np.fmax(np.fmin(packed.take(places, mode="clip"), vocab_size - 1), 0).astype(np.intp)
        if invalid:
            masses[invalid] = np.nan
        return Shortlists(values, ids, masses, vocab_size, partial(self._fetch, self._steps))

    def _fetch(self, step: int, rows: Sequence[int]) -> Rows:
        if step != self._steps:
            raise ValueError("a later step has overwritten these logits")
        logits = np.empty((len(rows), self._layout.model.vocab_size), np.float32)
        self._read("pick", rows, logits)
        return logits

    def _read(self, kind: Kind, picks: Sequence[int], logits: Rows) -> None:
        most, share = self._device.by_kind[kind][-1].rows, self._layout.vocab
        for at in range(0, len(picks), most):
            some = picks[at : at + most]
            shape = self._fitting(kind, len(some))
            (by_core,) = self._device.run(shape, {"picks": _padded(some, shape)}, cores_read=-1)
            columns = torch.from_numpy(logits[at : at + len(some)]).split(share, dim=1)
            # A tiny vocabulary may leave the last cores only padding.
            for target, computed in zip(columns, by_core.view(-1, shape.rows, share), strict=False):
                target.copy_(computed[: len(some), : target.shape[1]])

    def _fitting(self, kind: Kind, rows: int) -> Shape:
        return next(shape for shape in self._device.by_kind[kind] if shape.rows >= rows)


def _padded(numbers: Sequence[float], shape: Shape) -> np.ndarray:
    return np.array([*numbers, *[numbers[0]] * (shape.rows - len(numbers))])
