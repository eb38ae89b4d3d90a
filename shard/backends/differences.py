"""How far one row of logits is from another. Unrelated rows are about 1 apart."""

import math

import numpy as np

from shard.backends.base import Rows

_STEPS = {"float32": 0.0, "float16": 2.0**-10, "bfloat16": 2.0**-7}  # between neighbours, as a share at most


def relative_error(given: Rows, expected: Rows) -> float:
    """By the spread of the differences, since a shift of a whole row changes no probability."""
    with np.errstate(invalid="ignore"):
        return share_of_spread(float(np.std(given - expected, dtype=float)), expected)


def share_of_spread(gap: float, logits: Rows) -> float:
    share = gap / max(float(np.std(logits, dtype=float)), 1e-6)
    return share if math.isfinite(share) else math.inf


def error_beyond_storage(given: Rows, expected: Rows, dtype: str) -> float:
    """Less what it costs merely to hold such a row in the type.

    GPT-2's logits all lie near -100, where bfloat16 has steps of 0.5 or 1.
    """
    step = _STEPS[dtype] * math.sqrt(np.square(expected, dtype=float).mean())
    error = relative_error(given, expected)
    return error if math.isinf(error) else max(0.0, error - share_of_spread(step / math.sqrt(12), expected))
