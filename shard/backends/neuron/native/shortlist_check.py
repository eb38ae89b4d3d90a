"""Holds the shortlist head, with its pick and edit graphs, to the plain head, and times both."""

import time
import timeit
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from loguru import logger

from shard.backends.base import BLOCK, ForwardSpan, Rows
from shard.backends.differences import relative_error, share_of_spread
from shard.backends.neuron.native.heads import Heads
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import RECENT_EDITS
from shard.backends.shortlists import Ask, Edit, Shortlists

_SCALE = 1 / 0.7
_REPEATS = 3


class Errors(NamedTuple):
    """As shares of the logits' spread."""

    rows: float  # of the shortlist head's whole rows against the plain head's
    lists: float  # of its lists against those rows


_ALLOWED = Errors(rows=0.05, lists=0.002)  # two graphs may round a 16-bit product apart


def is_shortlist_right(heads: Heads, layout: Layout, states: int) -> bool:
    """At every size. The last forward must have left so many hidden `states`."""
    for rows in heads.sizes:
        try:
            errors = shortlist_errors(heads, layout, rows, states)
            is_right = errors.rows <= _ALLOWED.rows and errors.lists <= _ALLOWED.lists
            fault = (
                None
                if is_right
                else f"differs from the plain head by {max(errors):.3g} of the logits' spread"
            )
        except Exception as error:
            fault = f"failed: {error}"
        if fault:
            logger.warning(f"The plain head serves, since the shortlist head for {rows} row(s) {fault}")
            return False
    return True


def quicker_sizes(heads: Heads, vocab_size: int) -> set[int]:
    """Top-k on a device may cost what it saves, so only a timing can tell."""
    timings = {rows: _timings(heads, rows, vocab_size) for rows in heads.sizes}
    listing = ", ".join(
        f"{rows}: {'shortlist' if listed < plain else 'plain'} ({listed:.2f} against {plain:.2f})"
        for rows, (plain, listed) in timings.items()
    )
    logger.info(f"The head for each number of rows (ms of the shortlist against the plain): {listing}")
    return {rows for rows, (plain, listed) in timings.items() if listed < plain}


def shortlist_errors(heads: Heads, layout: Layout, rows: int, states: int) -> Errors:
    """At one size, which is a graph of its own. Slots share its rows, each with its own penalties."""
    picks = [row % states for row in range(rows)]
    plain = _plain(heads, picks, layout.model.vocab_size)
    shares = [own for own in np.array_split(range(rows), layout.slots) if len(own)]
    spans = [ForwardSpan(slot, 0, [0] * len(own), len(own), True) for slot, own in enumerate(shares)]
    penalties = [_Penalties() for _ in spans]
    of_rows, of_lists = [], []
    # The first edits go to the device's tables, and the few that follow are fed to the head.
    for count in (2 * RECENT_EDITS, 2):
        for slot, (own, share) in enumerate(zip(penalties, shares, strict=True)):
            # The last id of a core's share shows an index that has lost its high bits.
            last = min((slot + count) % layout.cores * layout.vocab + layout.vocab, plain.shape[1]) - 1
            own.add(plain[share[0]], count, favoured=last)
        lists = heads.shortlists(picks, spans, [Ask(_SCALE, own) for own in penalties])
        if lists is None:
            return Errors(0.0, np.inf)
        whole = lists.fetch(range(rows))
        for own, share in zip(penalties, shares, strict=True):
            of_rows += [relative_error(whole[row], plain[row]) for row in share]
            of_lists += [_list_error(lists, row, own.applied(whole[row]), whole[row]) for row in share]
    assert lists is not None
    for size in heads.pick_sizes:
        some = [(-1 - back) % rows for back in range(size)]
        of_rows += map(relative_error, lists.fetch(some), plain[some])
    return Errors(max(of_rows), max(of_lists))


@dataclass
class _Penalties:
    edits: list[Edit] = field(default_factory=list)

    def edits_after(self, drafts: Sequence[int]) -> list[list[Edit]]:
        return [[] for _ in drafts]

    def add(self, row: Rows, count: int, favoured: int) -> None:
        """A ban and penalties on the best tokens that are left, where an edit that is lost shows most."""
        left, spread = self.applied(row), float(row.std())
        best = [token for token in _best_of(left, count + 1).tolist() if token != favoured]
        banned, *penalised = best[:count]
        self.edits += [(banned, 1.0, np.inf), *((token, 1.5, spread) for token in penalised)]
        self.edits.append((favoured, 1.0, float(row[favoured] - left.max()) - spread / 8))

    def applied(self, row: Rows) -> Rows:
        edited = row.copy()
        for token, factor, deduction in self.edits:
            edited[token] = min(row[token] / factor, row[token] * factor) - deduction
        return edited


def _best_of(row: Rows, count: int) -> np.ndarray:
    """Their ids, the best first."""
    count = min(count, len(row))
    best = np.argpartition(-row, count - 1)[:count]
    return best[np.argsort(-row[best])]


def _list_error(lists: Shortlists, row: int, expected: Rows, logits: Rows) -> float:
    """By the worst entry of one row's list: its values, the logits of its ids, and its blocks' masses."""
    best = expected[_best_of(expected, min(lists.values.shape[1], np.isfinite(expected).sum()))]
    values = lists.values[row, : len(best)]
    masses = np.add.reduceat(np.exp((expected - expected.max()) * _SCALE), np.arange(0, len(expected), BLOCK))
    gaps = (
        values - best,
        values - expected[lists.ids[row, : len(best)]],
        np.log1p(lists.masses[row]) - np.log1p(masses),
    )
    return share_of_spread(float(np.abs(np.concatenate(gaps)).max()), logits)


def _timings(heads: Heads, rows: int, vocab_size: int) -> list[float]:
    """Milliseconds of the plain head and of the shortlist."""

    def read_and_sum() -> None:
        """With the least that the host does to a whole row, and that a shortlist spares it."""
        for row in _plain(heads, [0] * rows, vocab_size):
            np.exp(row - row.max()).sum()

    listed = partial(heads.shortlists, [0] * rows, [ForwardSpan(0, 0, [0] * rows, rows, True)], [Ask(1.0)])
    return [
        1000 * min(timeit.repeat(way, timer=time.perf_counter, repeat=_REPEATS, number=1))
        for way in (read_and_sum, listed)
    ]


def _plain(heads: Heads, picks: Sequence[int], vocab_size: int) -> Rows:
    logits = np.empty((len(picks), vocab_size), np.float32)
    heads.plain(picks, logits)
    return logits
