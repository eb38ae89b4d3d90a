"""How far one row of logits is from another. Unrelated rows are about 1 apart."""

import math

import numpy as np

from shard.backends.base import Rows


def relative_error(given: Rows, expected: Rows) -> float:
    """By the spread of the differences, since a shift of a whole row changes no probability."""
    with np.errstate(invalid="ignore"):
        return share_of_spread(float(np.std(given - expected, dtype=float)), expected)


def share_of_spread(gap: float, logits: Rows) -> float:
    share = gap / max(float(np.std(logits, dtype=float)), 1e-6)
    return share if math.isfinite(share) else math.inf
