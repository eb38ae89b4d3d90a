"""Holds the shortlist head, with its pick and edit graphs, to the plain head's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from shard.backends.base import BLOCK, ForwardSpan, Rows
from shard.backends.neuron.native.heads import Heads
from shard.backends.neuron.native.shapes import RECENT_EDITS
from shard.backends.shortlists import Ask, Edit, Shortlists
from shard.verify.probe import relative_error, share_of_spread

_SCALE = 1 / 0.7


@dataclass
class _Penalties:
    edits: list[Edit] = field(default_factory=list)

    def edits_after(self, drafts: Sequence[int]) -> list[list[Edit]]:
        return [[] for _ in drafts]

    def add(self, row: Rows, count: int) -> None:
        """On the best tokens that are left, where an edit that is lost shows most."""
        self.edits += [
            (int(token), 1.5, float(row.std())) for token in np.argsort(-self.applied(row))[:count]
        ]

    def applied(self, row: Rows) -> Rows:
        edited = row.copy()
        for token, factor, deduction in self.edits:
            edited[token] = min(row[token] / factor, row[token] * factor) - deduction
        return edited


def shortlist_errors(
    heads: Heads, picks: Sequence[int], plain: Rows, slots: int, fetch_sizes: Sequence[int]
) -> Iterator[float]:
    """`plain` has the logits of the hidden states `picks`. Slots share them, each with its own penalties."""
    shares = [rows for rows in np.array_split(range(len(picks)), slots) if len(rows)]
    spans = [ForwardSpan(slot, 0, [0] * len(rows), len(rows), True) for slot, rows in enumerate(shares)]
    penalties = [_Penalties() for _ in spans]
    # The first edits go to the device's tables, and the few that follow are fed to the head.
    for count in (2 * RECENT_EDITS, 2):
        for own, rows in zip(penalties, shares, strict=True):
            own.add(plain[rows[0]], count)
        lists = heads.shortlists(picks, spans, [Ask(_SCALE, own) for own in penalties])
        whole = lists.fetch(range(len(picks)))
        for own, rows in zip(penalties, shares, strict=True):
            for row in rows:
                yield relative_error(whole[row], plain[row])
                yield _list_error(lists, row, own.applied(whole[row]), _SCALE)
    for size in fetch_sizes:
        some = [(-1 - back) % len(picks) for back in range(size)]
        yield from map(relative_error, lists.fetch(some), plain[some])


def _list_error(lists: Shortlists, row: int, expected: Rows, scale: float) -> float:
    """By the worst entry of one row's list: its values, the logits of its ids, and its blocks' masses."""
    count = min(lists.values.shape[1], len(expected))
    values = lists.values[row, :count]
    masses = np.add.reduceat(np.exp((expected - expected.max()) * scale), np.arange(0, len(expected), BLOCK))
    gaps = (
        values - np.sort(expected)[::-1][:count],
        values - expected[lists.ids[row, :count]],
        np.log1p(lists.masses[row]) - np.log1p(masses),
    )
    return share_of_spread(float(np.abs(np.concatenate(gaps)).max()), expected)
