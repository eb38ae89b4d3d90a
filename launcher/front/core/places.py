"""The places of --max-concurrent-requests, shared so that one caller cannot keep the others out."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from launcher.front.core.callers import Caller
from launcher.front.core.errors import overloaded


@dataclass(eq=False)
class Claim:
    caller: Caller
    count: int
    has_output: bool = False  # then it is never displaced


class Places:
    """When all are taken, a caller that has few takes those of the newest requests of one that has many."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._claims: dict[Claim, None] = {}  # the oldest first
        self._held: Counter[Hashable] = Counter()  # by owner
        self._taken = 0

    @contextmanager
    def hold(self, caller: Caller, count: int = 1) -> Iterator[Claim]:
        if (lacking := self._taken + count - self.most) > 0:
            for loser in self._losers(caller, count, lacking):
                self.resize(loser, 0)
                if not loser.caller.displaced.done():
                    loser.caller.displaced.set_result(None)
        claim = Claim(caller, 0)
        self._claims[claim] = None
        self.resize(claim, count)
        try:
            yield claim
        finally:
            self.resize(claim, 0)

    def resize(self, claim: Claim, count: int) -> None:
        """At 0 the claim has ended for good."""
        if claim not in self._claims:
            return
        change, claim.count = count - claim.count, count
        self._taken += change
        for owner in claim.caller.owners:
            self._held[owner] += change
            if not self._held[owner]:
                del self._held[owner]
        if not count:
            del self._claims[claim]

    def _losers(self, caller: Caller, count: int, lacking: int) -> list[Claim]:
        held, losers = self._held.copy(), []
        held.update(dict.fromkeys(caller.owners, count))
        candidates = [claim for claim in reversed(self._claims) if not claim.has_output]

        def is_better_off(claim: Claim) -> bool:
            """Even without this claim, and at the widest level at which the two callers differ."""
            for theirs, ours in zip(claim.caller.owners, caller.owners, strict=True):
                if theirs != ours:
                    return held[theirs] - claim.count >= held[ours]
            return False

        while lacking > 0:
            if not (candidates := [*filter(is_better_off, candidates)]):
                raise overloaded()
            loser = max(candidates, key=lambda claim: [held[owner] for owner in claim.caller.owners[:-1]])
            candidates.remove(loser)
            held.subtract(dict.fromkeys(loser.caller.owners, loser.count))
            losers.append(loser)
            lacking -= loser.count
        return losers
