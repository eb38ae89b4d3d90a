"""Repetition and frequency penalties, at a cost that follows the distinct tokens seen."""

from collections.abc import Sequence

import numpy as np

from shard.sampling.filters import Floats

_EXTREME = 1e25  # beyond this a penalty changes no ranking, but could overflow float32


class Penalties:
    """Repetition acts once on each id in the prompt or output; frequency counts the output alone."""

    def __init__(self, repetition: float, frequency: float, prompt: Sequence[int], room: int) -> None:
        self._repetition = np.float32(min(max(repetition, 1 / _EXTREME), _EXTREME))
        self._frequency = np.float32(min(max(frequency, -_EXTREME), _EXTREME))
        seen = sorted(set(prompt)) if repetition != 1 else []
        self._places = {token: place for place, token in enumerate(seen)}
        self._ids = np.array(seen + [0] * room, np.intp)
        self._deductions = np.zeros(len(self._ids), np.float32)

    def apply(self, logits: Floats) -> None:
        ids = self._ids[: len(self._places)]
        values = logits[ids]  # `take` would first copy a column
        if self._repetition != 1:
            # Negative logits are multiplied and positive ones divided, without a branch.
            select = np.minimum if self._repetition > 1 else np.maximum
            values = select(values * self._repetition, values / self._repetition)
        if self._frequency:
            values -= self._deductions[: len(ids)]
        logits[ids] = values

    def record(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._places))
        self._ids[place] = token
        self._deductions[place] += self._frequency
