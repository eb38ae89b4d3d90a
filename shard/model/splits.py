"""How a matrix's features are shared among cores. Where they do not divide, zeros fill the last shares."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Run(NamedTuple):
    """Features that are neighbours both in the checkpoint and on a core."""

    core: int
    source: int
    target: int
    length: int


@dataclass(frozen=True)
class Even:
    features: int
    unit: int = 1  # a share is a multiple of it

    def share(self, cores: int) -> int:
        return self.unit * math.ceil(self.features / cores / self.unit)

    def runs(self, cores: int) -> Iterator[Run]:
        share = self.share(cores)
        for core, start in enumerate(range(0, self.features, share)):
            yield Run(core, start, 0, min(share, self.features - start))


@dataclass(frozen=True)
class Whole:
    """Every core holds all of them."""

    features: int

    def share(self, cores: int) -> int:
        return self.features

    def runs(self, cores: int) -> Iterator[Run]:
        return (Run(core, 0, 0, self.features) for core in range(cores))


@dataclass(frozen=True)
class Heads:
    """Whole heads, with query heads on the core of the KV head that they read.

    A core has the fewest KV heads that can hold them all, so the cache is as small as it can be. Where
    cores outnumber KV heads, several cores hold each and divide its query heads.
    """

    kv_heads: int
    size: int
    query_heads: int = 0  # 0 for keys and values themselves

    @property
    def features(self) -> int:
        return (self.query_heads or self.kv_heads) * self.size

    def share(self, cores: int) -> int:
        seats, copies = self._seating(cores)
        return seats * math.ceil((self.query_heads // self.kv_heads or 1) / copies) * self.size

    def runs(self, cores: int) -> Iterator[Run]:
        seats, copies = self._seating(cores)
        whole, width = self.features // self.kv_heads, self.share(cores) // seats
        for seat in range(self.kv_heads * copies):
            (core, place), (head, copy) = divmod(seat, seats), divmod(seat, copies)
            first = copy * width if self.query_heads else 0
            if first < whole:
                yield Run(core, head * whole + first, place * width, min(width, whole - first))

    def _seating(self, cores: int) -> tuple[int, int]:
        """The KV heads on a core, and the copies of each."""
        seats = math.ceil(self.kv_heads / cores)
        return seats, seats * cores // self.kv_heads


@dataclass(frozen=True)
class Chain:
    """Features of several kinds, one kind after another both in the checkpoint and on a core."""

    parts: "tuple[Split, ...]"

    @property
    def features(self) -> int:
        return sum(part.features for part in self.parts)

    def share(self, cores: int) -> int:
        return sum(part.share(cores) for part in self.parts)

    def runs(self, cores: int) -> Iterator[Run]:
        source = target = 0
        for part in self.parts:
            for run in part.runs(cores):
                yield Run(run.core, source + run.source, target + run.target, run.length)
            source, target = source + part.features, target + part.share(cores)


Split = Even | Whole | Heads | Chain
