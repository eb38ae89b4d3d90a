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


class Places:
    """When all are taken, a caller that has few takes those of the newest requests of one that has many."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._claims: dict[Claim, None] = {}  # the oldest first
        self._held: Counter[Hashable] = Counter()  # by owner
        self._taken = 0

    @contextmanager
    def hold(self, caller: Caller, count: int = 1) -> Iterator[Claim]:
        if not caller.has_output and (lacking := self._taken + count - self.most) > 0:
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
        candidates = [claim for claim in reversed(self._claims) if not claim.caller.has_output]

        def lead_of(other: Caller) -> int:
            """In places, at the widest level at which the two callers differ."""
            levels = zip(other.owners, caller.owners, strict=True)
            return next((held[theirs] - held[ours] for theirs, ours in levels if theirs != ours), 0)

        # A request that has begun cannot be displaced, so to a caller with fewer it counts as one place.
        begun = {claim.caller for claim in self._claims if claim.caller.has_output}
        lacking -= sum(held[other.owners[-1]] - 1 for other in begun if lead_of(other) > 0)
        while lacking > 0:
            if not (candidates := [claim for claim in candidates if lead_of(claim.caller) >= claim.count]):
                raise overloaded()
            loser = max(candidates, key=lambda claim: [held[owner] for owner in claim.caller.owners[:-1]])
            candidates.remove(loser)
            held.subtract(dict.fromkeys(loser.caller.owners, loser.count))
            losers.append(loser)
            lacking -= loser.count
        return losers
