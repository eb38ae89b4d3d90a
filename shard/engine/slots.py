"""The one owner of the KV cache's slots, and of the tokens that each one holds.

A finished request's slot keeps its tokens. A new request is given the free slot where it destroys the
least, and starts from the longest prefix of its prompt that a slot of its lineage holds. That is usually
the slot of its own conversation's last turn. If the prefix lies in a busy slot, or in one whose other tokens
are worth keeping, it is copied.
"""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

SHORTEST_REUSE = 16  # tokens; fewer are computed about as fast as they are copied
_COPY_COST = 1 / 16  # of copying a token, against computing it


class Holder(Protocol):
    """A running sequence. Its slot holds the first `computed` of its tokens."""

    tokens: "array[int]"
    computed: int

    @property
    def lineage(self) -> Hashable:
        """Tokens are reused only within one: another adapter computes them otherwise, and another scope
        must not learn of them."""


class Prefix(NamedTuple):
    slot: int
    length: int


class Placement(NamedTuple):
    slot: int
    reused: Prefix  # to be copied, unless it is in that slot already
    coming: Prefix | None  # a longer one, which a busy slot has yet to compute


@dataclass
class _Remains:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    computed: int = 0
    lineage: Hashable = None
    left_at: int = 0  # the count of placements when its request ended


class Slots:
    def __init__(self, count: int) -> None:
        self._contents: list[Holder] = [_Remains() for _ in range(count)]
        self._placements = 0

    def holder(self, slot: int) -> Holder:
        return self._contents[slot]

    def longest_held(self, holder: Holder) -> int:
        return max(min(_common_length(holder, each), each.computed) for each in self._contents)

    def acquire(self, holder: Holder, may_reuse: bool) -> Placement:
        """Give `holder` a free slot and set its `computed`. The caller makes the copy, if there is one."""
        common = [_common_length(holder, each) if may_reuse else 0 for each in self._contents]
        held = [min(length, each.computed) for length, each in zip(common, self._contents, strict=True)]
        held = [length if length >= SHORTEST_REUSE else 0 for length in held]
        best = _longest(held)
        copy_cost = SHORTEST_REUSE + _COPY_COST * best.length
        costs = {
            slot: self._worth(each, held[slot]) + copy_cost * (held[slot] < best.length)
            for slot, each in enumerate(self._contents)
            if isinstance(each, _Remains)
        }
        slot = min(costs, key=costs.__getitem__)
        reused = best if best.length - held[slot] >= SHORTEST_REUSE else Prefix(slot, held[slot])
        coming = _longest(common)
        self._contents[slot], holder.computed = holder, reused.length
        self._placements += 1
        return Placement(slot, reused, coming if coming.length - best.length >= SHORTEST_REUSE else None)

    def release(self, slot: int, keep: bool) -> None:
        holder = self._contents[slot]
        count = holder.computed if keep else 0
        self._contents[slot] = _Remains(holder.tokens[:count], count, holder.lineage, self._placements)

    def _worth(self, remains: _Remains, kept: int) -> float:
        """The tokens that would be lost. They count for half after each round of requests that passed."""
        rounds = (self._placements - remains.left_at) / len(self._contents)
        return (remains.computed - kept) * 0.5**rounds


def _longest(lengths: list[int]) -> Prefix:
    return Prefix(lengths.index(length := max(lengths)), length)


def _common_length(new: Holder, old: Holder) -> int:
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
