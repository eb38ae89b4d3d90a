"""The host's side of the graphs that give logits: whole rows, or shortlists and the rows that they leave."""

import time
import timeit
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from loguru import logger

from shard.backends.base import BLOCK, ForwardSpan, Rows
from shard.backends.neuron.native.device import Device
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import Kind, Shape
from shard.backends.neuron.native.tables import Tables
from shard.backends.shortlists import Ask, Shortlists

_REPEATS = 3
_ROUNDING = 0.02  # of the logits' magnitude: two graphs may round a 16-bit product apart


class Heads:
    """`picks` are the numbers of hidden states that the last trunk left."""

    def __init__(self, layout: Layout, device: Device, listed: int) -> None:
        self.listed = listed  # the length of a shortlist
        self.sizes = [shape.rows for shape in device.by_kind["shortlist"]]
        self._layout, self._device = layout, device
        self._tables = Tables(device, layout.slots)
        self._steps = 0

    def plain(self, picks: Sequence[int], logits: Rows) -> None:
        """Fills `logits`."""
        self._read("head", picks, logits)

    def shortlists(
        self, picks: Sequence[int], spans: Sequence[ForwardSpan], asks: Sequence[Ask | None]
    ) -> Shortlists:
        count, listed, vocab_size = len(picks), self.listed, self._layout.model.vocab_size
        shape = self._fitting("shortlist", count)
        feeds, invalid = self._tables.feeds(shape, spans, asks)
        scales: list[float] = []
        for span, ask in zip(spans, asks, strict=True):
            if ask is None:
                invalid += range(len(scales), len(scales) + span.wanted)
            scales += [ask.scale if ask else 1.0] * span.wanted
        feeds |= {"picks": _padded(picks, shape), "scales": _padded(scales, shape)}
        self._steps += 1
        (output,) = self._device.run(shape, feeds, cores_read=1)

        packed, masses_at = output.numpy()[:count], listed * (2 + self._layout.cores)
        places = packed[:, listed : 2 * listed].astype(np.intp)
        places += np.arange(2 * listed, packed.size, packed.shape[1])[:, None]
        # Padding may be listed, at minus infinity, and a row with a NaN may list anything.
        ids = np.fmax(np.fmin(packed.take(places, mode="clip"), vocab_size - 1), 0).astype(np.intp)
        masses = packed[:, masses_at : masses_at - (-vocab_size // BLOCK)].copy()
        if invalid:
            masses[invalid] = np.nan
        return Shortlists(
            packed[:, :listed].copy(), ids, masses, vocab_size, partial(self._fetch, self._steps)
        )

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


def sizes_to_shortlist(heads: Heads, vocab_size: int) -> set[int]:
    """The sizes of head at which the shortlist is right and quicker. The last trunk must have had a token.

    Top-k on a device may cost what it saves, so only a timing can tell.
    """
    if not all(_is_right(heads, rows, vocab_size) for rows in heads.sizes):
        logger.warning(
            "The shortlist head disagrees with the plain head, so whole rows of logits will be read"
        )
        return set()
    quicker, timings = set(), []
    for rows in heads.sizes:
        plain, listed = (
            1000 * min(timeit.repeat(way, timer=time.perf_counter, repeat=_REPEATS, number=1))
            for way in (partial(_read_and_sum, heads, rows, vocab_size), partial(_shortlists, heads, rows))
        )
        if listed < plain:
            quicker.add(rows)
        timings.append(
            f"{rows}: {'shortlist' if listed < plain else 'plain'} ({listed:.2f} against {plain:.2f})"
        )
    logger.info(
        f"The head for each number of rows (ms of the shortlist against the plain): {', '.join(timings)}"
    )
    return quicker


def _is_right(heads: Heads, rows: int, vocab_size: int) -> bool:
    """Each size is a graph of its own. All of its rows are given one hidden state."""
    (row,), lists = _plain(heads, 1, vocab_size), _shortlists(heads, rows)
    count = min(heads.listed, vocab_size)
    values, tolerance = lists.values[:, :count], _ROUNDING * max(float(np.abs(row).max()), 1.0)
    pairs = (
        (values, np.sort(row)[::-1][:count]),
        (values, row[lists.ids[:, :count]]),
        (np.log(lists.masses.sum(1)), np.log(np.exp(row - row.max()).sum())),
        (lists[rows - 1], row),
    )
    return all(np.abs(ours - usual).max() <= tolerance for ours, usual in pairs)  # NaN fails too


def _plain(heads: Heads, rows: int, vocab_size: int) -> Rows:
    logits = np.empty((rows, vocab_size), np.float32)
    heads.plain([0] * rows, logits)
    return logits


def _read_and_sum(heads: Heads, rows: int, vocab_size: int) -> None:
    """With the least that the host does to a whole row, and that a shortlist spares it."""
    for row in _plain(heads, rows, vocab_size):
        np.exp(row - row.max()).sum()


def _shortlists(heads: Heads, rows: int) -> Shortlists:
    return heads.shortlists([0] * rows, [ForwardSpan(0, 0, [0] * rows, rows, True)], [Ask(1.0)])
