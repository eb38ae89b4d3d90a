"""How far logits are from what they should be, as a share of their own spread."""

import math

import numpy as np

from shard.backends.base import Logits
from shard.backends.logits import BLOCK
from shard.backends.shortlists import Shortlists


def relative_error(given: Logits, expected: Logits) -> float:
    """By the spread of the differences, since a shift of a whole row changes no probability."""
    return _share(float(np.std(given - expected, dtype=float)), expected)


def shortlist_error(lists: Shortlists, row: int, expected: Logits, scale: float) -> float:
    """By the worst entry of one row's list: its values, the logits of its ids, and its blocks' masses."""
    count = min(lists.values.shape[1], len(expected))
    values = lists.values[row, :count]
    masses = np.add.reduceat(np.exp((expected - expected.max()) * scale), np.arange(0, len(expected), BLOCK))
    gaps = (
        values - np.sort(expected)[::-1][:count],
        values - expected[lists.ids[row, :count]],
        np.log1p(lists.masses[row]) - np.log1p(masses),
    )
    return _share(float(np.abs(np.concatenate(gaps)).max()), expected)


def _share(gap: float, logits: Logits) -> float:
    share = gap / max(float(np.std(logits, dtype=float)), 1e-6)
    return share if math.isfinite(share) else math.inf
