"""Made-up logits for the simulated native device."""

from statistics import NormalDist

import numpy as np

from shard.backends.base import Rows
from shard.backends.timed import realistic_logits

# A chat model is far surer of some tokens than of others, and the unsure ones are those that are fetched.
_MEDIAN_STEEPNESS, _SPREAD, _LEAST_STEEPNESS = 0.95, 0.42, 0.5


def chat_like_logits(rows: int, vocab_size: int) -> Rows:
    """The same rows at every call. They differ in how steeply they fall from their best token."""
    rng = np.random.default_rng(0)
    logits = realistic_logits(rows, vocab_size, rng)
    quantiles = [NormalDist(0, _SPREAD).inv_cdf((rank + 0.5) / rows) for rank in rng.permutation(rows)]
    for row, quantile in zip(logits, quantiles, strict=True):
        best = row.max()
        row[:] = best + (row - best) * max(_MEDIAN_STEEPNESS * np.exp(quantile), _LEAST_STEEPNESS)
    return logits
