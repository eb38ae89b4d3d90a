"""Top-k, top-p and typical-p over one row. Each returns the positions that it keeps, ascending."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Positions = NDArray[np.intp]

_COLUMNS = 1024


def top_k(values: Floats, k: int) -> Positions:
    """The `k` largest values, and any that tie with the last of them."""
    if k >= len(values):
        return np.arange(len(values))
    if k > _COLUMNS // 2 or len(values) < 4 * _COLUMNS:
        return (values >= np.partition(values, -k)[-k]).nonzero()[0]
    # k columns reach the k-th largest column maximum, so nothing below it can be in the top k.
    whole = len(values) - len(values) % _COLUMNS
    maxima = values[:whole].reshape(-1, _COLUMNS).max(axis=0)
    maxima.partition(-k)
    close = (values >= maxima[-k]).nonzero()[0]
    contenders = values[close]
    return close[contenders >= np.partition(contenders, -k)[-k]]


def top_mass(weights: Floats | NDArray[np.float64], mass: float) -> Positions:
    """The fewest of the heaviest weights that add up to `mass`. Earlier positions win ties."""
    heaviest = weights.argmax()
    if weights[heaviest] >= mass:
        return np.array([heaviest])
    descending = np.sort(weights)[::-1]
    count = min(int(descending.cumsum(dtype=np.float64).searchsorted(mass)) + 1, len(weights))
    lightest = descending[count - 1]
    kept = (weights >= lightest).nonzero()[0]
    if len(kept) == count:
        return kept
    ties = (weights[kept] == lightest).nonzero()[0]
    return np.delete(kept, ties[count - len(kept) :])


def typical(weights: Floats, share: float) -> Positions:
    """The tokens whose surprisal is nearest the entropy, until they hold `share` of the mass."""
    probabilities = weights / weights.sum()
    surprisal = -np.log(probabilities + np.float32(1e-37))
    distance = np.abs(surprisal - (probabilities * surprisal).sum())
    # Sorting is the cost, so sort only a band around the entropy that holds enough mass.
    for radius in (2.0, 4.0, 8.0, np.inf):
        band = (distance <= radius).nonzero()[0]
        if probabilities[band].sum() >= share:
            break
    nearest = band[np.argsort(distance[band])]
    last = min(int(probabilities[nearest].cumsum(dtype=np.float64).searchsorted(share)), len(nearest) - 1)
    return band[distance[band] <= distance[nearest[last]]]
