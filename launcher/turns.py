"""The order in which waiting requests get slots."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Protocol, TypeVar


class Owned(Protocol):
    owners: tuple[Hashable, ...]


T = TypeVar("T", bound=Owned)


class Turns:
    """At each level the owner with the fewest slots goes first, or of equals the one that waited longest."""

    def __init__(self) -> None:
        self._clock = itertools.count()
        self._since: dict[Hashable, int] = {}

    def order(self, waiting: Iterable[T], running: Iterable[T]) -> Iterator[T]:
        """`waiting` is in order of arrival. An item has had its turn once the next one is asked for."""
        if not (left := list(waiting)):
            return
        owners = dict.fromkeys(owner for each in left for owner in each.owners)
        self._since = {owner: self._since.get(owner, next(self._clock)) for owner in owners}
        slots = Counter(owner for each in running for owner in each.owners)
        while left:
            first = min(left, key=lambda each: [(slots[owner], self._since[owner]) for owner in each.owners])
            yield first
            left.remove(first)
            slots.update(first.owners)
            self._since |= dict.fromkeys(first.owners, next(self._clock))
