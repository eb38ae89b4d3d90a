"""Penalties, biases and bans, at a cost that follows the distinct tokens that they touch."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from shard.backends.shortlists import Edit
from shard.sampling.filters import Floats

_EXTREME = 1e25  # beyond this a penalty changes no ranking, but could overflow float32
_HASH_KEY = 15485863


class Penalties:
    """Repetition acts once on each id in the prompt or output; frequency and presence see the output alone.

    They are kept as a list of edits, so that a device can apply them too. `banned` ids cannot be among the
    first `banned_for` tokens.
    """

    def __init__(
        self,
        repetition: float,
        frequency: float,
        prompt: Sequence[int],
        room: int,
        presence: float = 0.0,
        bias: Iterable[tuple[int, float]] = (),
        banned: Collection[int] = (),
        banned_for: int = 0,
    ) -> None:
        self._repetition = min(max(repetition, 1 / _EXTREME), _EXTREME)
        self._frequency, self._presence = (
            min(max(each, -_EXTREME), _EXTREME) for each in (frequency, presence)
        )
        self._bias = dict(bias)
        self._banned, self._banned_for = banned if banned_for else (), banned_for
        self._in_prompt = set(prompt) if repetition != 1 else set()
        self._counts: dict[int, int] = {}
        self.edits = [self._edit(token, 0) for token in self._in_prompt.union(self._bias)]
        self.edits += [(token, 1.0, math.inf) for token in self._banned]
        # The edits as arrays, which `apply` brings up to date.
        self._applied = 0
        self._places: dict[int, int] = {}
        self._ids = np.zeros(len(self.edits) + room, np.intp)
        self._factors, self._deductions = np.zeros((2, len(self._ids)), np.float32)

    def apply(self, logits: Floats) -> None:
        for token, factor, deduction in self.edits[self._applied :]:
            place = self._places.setdefault(token, len(self._places))
            self._ids[place], self._factors[place], self._deductions[place] = token, factor, deduction
        self._applied, count = len(self.edits), len(self._places)
        ids = self._ids[:count]
        values = logits[ids]  # `take` would first copy a column
        if self._repetition != 1:
            # Negative logits are multiplied and positive ones divided, without a branch.
            select = np.minimum if self._repetition > 1 else np.maximum
            values = select(values * self._factors[:count], values / self._factors[:count])
        logits[ids] = values - self._deductions[:count]

    def record(self, token: int) -> None:
        count = self._counts[token] = self._counts.get(token, 0) + 1
        if count == 1 or self._frequency:
            self.edits.append(self._edit(token, count))
        self._banned_for -= 1
        if not self._banned_for:
            self.edits += self._lifted_bans()

    def edits_after(self, drafts: Sequence[int]) -> list[list[Edit]]:
        drafts = list(drafts)
        edits = [
            [self._edit(token, self._counts.get(token, 0) + drafts[:end].count(token))]
            for end, token in enumerate(drafts, 1)
        ]
        if 0 < self._banned_for <= len(drafts):
            edits[self._banned_for - 1] += self._lifted_bans()
        return edits

    def _lifted_bans(self) -> list[Edit]:
        return [self._edit(token, 0) for token in self._banned]

    def _edit(self, token: int, count: int) -> Edit:
        """For a token that the output holds `count` times."""
        bias = self._bias.get(token, 0.0)
        if count:
            return token, self._repetition, self._frequency * count + self._presence - bias
        return token, self._repetition if token in self._in_prompt else 1.0, -bias


@dataclass(frozen=True)
class Watermark:
    """The watermark of Kirchenbauer et al., with the key and the generator that TGI's detectors assume."""

    gamma: float  # the share of the vocabulary that is favoured at each step
    delta: float  # by this many logits

    def apply(self, logits: Floats, previous_token: int) -> None:
        import torch  # only its permutation matches a detector's

        generator = torch.Generator().manual_seed(_HASH_KEY * previous_token)
        permutation = torch.randperm(len(logits), generator=generator).numpy()
        logits[permutation[: int(self.gamma * len(logits))]] += np.float32(self.delta)
