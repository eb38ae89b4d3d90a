"""The one owner of the KV cache: which tokens lie in which slot. A back end only holds the memory.

A finished request's slot keeps its tokens. A new request is given the free slot where it destroys the
least, and starts from the longest prefix of its prompt that a slot of its lineage holds. That is usually
the slot of its own conversation's last turn. If the prefix lies in a busy slot, or in one whose other tokens
are worth keeping, it is copied.
"""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from shard.engine.runner import Runner
from shard.engine.sequence import Prefix, Sequence

SHORTEST_REUSE = 16  # tokens; fewer are computed about as fast as they are copied
_COPY_COST = 1 / 16  # of copying a token, against computing it


@dataclass
class _Remains:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    computed: int = 0
    lineage: Hashable = None
    left_at: int = 0  # the count of placements when its request ended


class Cache:
    """A slot holds the first `computed` of its sequence's tokens. Only `release` suits any thread."""

    def __init__(self, runner: Runner, slots: int, reuses: bool) -> None:
        self.prompt_tokens = self.reused_tokens = 0  # since the start
        self._runner, self._reuses = runner, reuses
        self._contents: list[Sequence | _Remains] = [_Remains() for _ in range(slots)]
        self._placements = 0

    @property
    def running(self) -> list[Sequence]:
        return [each for each in self._contents if isinstance(each, Sequence)]

    def holds(self, sequence: Sequence) -> bool:
        return self._contents[sequence.slot] is sequence

    def acquire(self, sequences: list[Sequence]) -> None:
        """Give a slot to each that has none, with as much of its prompt as can be reused."""
        new = [sequence for sequence in sequences if not self.holds(sequence)]
        if self._reuses and len(new) > 1:  # or one of them might evict the prefix of another
            new.sort(key=lambda sequence: -max(self._held(self._common_lengths(sequence))))
        for sequence in new:
            self._place(sequence)

    def release(self, sequence: Sequence) -> None:
        if not self.holds(sequence):
            return
        slot, keeps = sequence.slot, self._reuses and not sequence.has_failed
        count = sequence.computed if keeps else 0
        self._contents[slot] = _Remains(sequence.tokens[:count], count, sequence.lineage, self._placements)
        if not keeps:
            self._runner.release(slot)
        for other in self.running:
            if other.awaited and other.awaited.slot == slot:
                other.awaited = None

    def copy_awaited(self, sequences: list[Sequence]) -> None:
        """Give each the prefix that it waits for, if that is there by now."""
        for sequence in sequences:
            if (prefix := sequence.awaited) and self._contents[prefix.slot].computed >= prefix.length:
                sequence.awaited = None
                if prefix.slot not in self._runner.spoiled:
                    self._reuse(sequence, prefix)

    def stop_awaiting_others_than(self, sequences: list[Sequence]) -> None:
        """A prefix is worth waiting for only if this call is computing it."""
        slots = {sequence.slot for sequence in sequences if not sequence.output}
        self.copy_awaited(sequences)
        for sequence in sequences:
            if sequence.awaited and sequence.awaited.slot not in slots:
                sequence.awaited = None

    def _place(self, sequence: Sequence) -> None:
        may_reuse = self._reuses and not sequence.is_scored
        common = self._common_lengths(sequence) if may_reuse else [0] * len(self._contents)
        held = [length if length >= SHORTEST_REUSE else 0 for length in self._held(common)]
        best, coming = _longest(held), _longest(common)
        copy_cost = SHORTEST_REUSE + _COPY_COST * best.length
        costs = {
            slot: self._worth(each, held[slot]) + copy_cost * (held[slot] < best.length)
            for slot, each in enumerate(self._contents)
            if isinstance(each, _Remains)
        }
        sequence.slot = slot = min(costs, key=costs.__getitem__)
        sequence.awaited = coming if coming.length - best.length >= SHORTEST_REUSE else None
        self._contents[slot] = sequence
        self._placements += 1
        self.prompt_tokens += len(sequence.prompt)
        self._reuse(
            sequence, best if best.length - held[slot] >= SHORTEST_REUSE else Prefix(slot, held[slot])
        )

    def _reuse(self, sequence: Sequence, prefix: Prefix) -> None:
        self.reused_tokens += prefix.length - sequence.reused
        sequence.computed = sequence.reused = prefix.length
        if prefix.slot != sequence.slot:
            self._runner.copy(prefix.slot, sequence.slot, prefix.length)

    def _common_lengths(self, sequence: Sequence) -> list[int]:
        """With each slot's tokens, computed or not. What a NaN has spoiled must be computed again."""
        spoiled = self._runner.spoiled
        return [
            0 if at in spoiled else _common_length(sequence, each) for at, each in enumerate(self._contents)
        ]

    def _held(self, common: list[int]) -> list[int]:
        return [min(length, each.computed) for length, each in zip(common, self._contents, strict=True)]

    def _worth(self, remains: _Remains, kept: int) -> float:
        """The tokens that would be lost. They count for half after each round of requests that passed."""
        rounds = (self._placements - remains.left_at) / len(self._contents)
        return (remains.computed - kept) * 0.5**rounds


def _longest(lengths: list[int]) -> Prefix:
    return Prefix(lengths.index(length := max(lengths)), length)


def _common_length(new: Sequence, old: Sequence | _Remains) -> int:
    left, right = new.tokens, old.tokens
    count = min(len(left) - 1, len(right))  # a prompt's last token is always computed, for its logits
    if (
        count < SHORTEST_REUSE
        or new.lineage != old.lineage
        or left[:SHORTEST_REUSE] != right[:SHORTEST_REUSE]
    ):
        return 0
    differs = np.frombuffer(left, np.intc, count) != np.frombuffer(right, np.intc, count)
    return int(differs.argmax()) if differs.any() else count
