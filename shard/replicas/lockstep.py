"""Lets one of TGI's routers drive several replicas, which it takes for the shards of one model.

The router sends every call to every replica. It joins their tokens, and takes the batch from the last reply
alone. So each replica keeps the same books of all the requests, works out the same placement from the calls,
and hands its engine only its own share. A replica cannot know that another's request has ended, so a batch
lists every request until the router filters it out, which the router does before it admits another.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from shard.engine.batches import Batches
from shard.engine.engine import Engine
from shard.replicas.identity import Identity
from shard.replicas.placement import Placement, likely_tokens
from shard.types import CachedBatch, Request, Step


@dataclass
class _Placed:
    request_id: int
    owner: int
    tokens: int
    runs_here: bool  # as far as the router has been told, even if the engine has dropped it


class Lockstep:
    """The engine knows its share of a batch by the same id."""

    def __init__(self, engine: Engine, identity: Identity) -> None:
        self.identity = identity
        self.slots = engine.limits.slots * len(identity.sockets)
        self.batches: Batches[_Placed] = Batches(self.slots, engine.limits.max_total_tokens)
        self._engine = engine
        self._pool_tokens = engine.stats().pool_tokens
        self._placement = self._new_placement()
        self._lock = threading.Lock()

    def prefill(self, batch_id: int, requests: list[Request]) -> Step:
        """Whatever the books refuse, every replica refuses."""
        with self._lock:
            held: list[list[int]] = [[] for _ in self.identity.sockets]
            for each in chain.from_iterable(map(self.batches.entries, self.batches.ids)):
                held[each.owner].append(each.tokens)
            self.batches.add(batch_id, requests, partial(self._place, held))
            placed = self.batches.entries(batch_id)
            own = [request for request, each in zip(requests, placed, strict=True) if each.runs_here]
            # After an error the batch stays in the books, as it does elsewhere, until the router clears it.
            step = self._engine.prefill(batch_id, own, company=len(placed) > 1) if own else None
            return self._whole(batch_id, step)

    def decode(self, batches: list[CachedBatch]) -> Step:
        with self._lock:
            own = [batch for batch in batches if self._has_share_of(batch.id)]
            batch_id = self.batches.merge(batches)
            company = len(self.batches.entries(batch_id)) > 1
            return self._whole(batch_id, self._engine.decode(own, batch_id, company) if own else None)

    def filter(self, batch_id: int, request_ids: Iterable[int]) -> CachedBatch:
        with self._lock:
            self.batches.keep(batch_id, kept := set(request_ids))
            self._engine.filter(batch_id, kept)
            return self.batches.describe(batch_id)

    def clear(self, batch_id: int | None) -> None:
        with self._lock:
            for cleared in self.batches.ids if batch_id is None else [batch_id]:
                self.batches.keep(cleared, ())
            self._engine.clear(batch_id)
            if batch_id is None:  # a router is starting, perhaps with a new replica that remembers nothing
                self._placement = self._new_placement()

    def _new_placement(self) -> Placement:
        return Placement(len(self.identity.sockets), self._engine.limits.slots, self._pool_tokens)

    def _place(self, held: list[list[int]], request: Request) -> _Placed:
        """`held` has the tokens of each replica's requests, and gains this one's."""
        # On OpenAI's routes the router passes the base model's names as adapters too.
        if request.adapter_id not in self._engine.capabilities.adapters:
            request = replace(request, adapter_id=None)
        limits = self._engine.limits
        new = self._placement.new_tokens(request, min(likely_tokens(request), limits.max_input_tokens))
        loads = {number: len(own) for number, own in enumerate(held) if len(own) < limits.slots}
        roomy = {at: load for at, load in loads.items() if sum(held[at]) + new[at] <= self._pool_tokens}
        owner = self._placement.place(request, roomy or loads)
        held[owner].append(new[owner])
        return _Placed(request.id, owner, new[owner], owner == self.identity.number)

    def _has_share_of(self, batch_id: int) -> bool:
        return any(each.runs_here for each in self.batches.entries(batch_id))

    def _whole(self, batch_id: int, own: Step | None) -> Step:
        running = set(own.batch.request_ids if own and own.batch else ())
        for each in self.batches.entries(batch_id):
            each.runs_here = each.request_id in running
        batch = self.batches.describe(batch_id) if batch_id in self.batches else None
        return (own or Step([], None))._replace(batch=batch)
