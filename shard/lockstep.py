"""Lets one of TGI's routers drive several replicas, which it takes for the shards of one model.

The router sends every call to every replica. It joins their tokens, and takes the batch from the last reply
alone. So each replica keeps the same books of all the requests, works out the same placement from the calls,
and hands its engine only its own share. A replica cannot know that another's request has ended, so a batch
lists every request until the router filters it out, which the router does before it admits another.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from loguru import logger

from shard.engine.engine import Engine
from shard.engine.sequence import cut_short
from shard.replicas.identity import Identity
from shard.replicas.placement import Placement
from shard.request_faults import loggable
from shard.text import Vocabulary
from shard.types import (
    CachedBatch,
    CapacityError,
    FinishReason,
    GeneratedText,
    Generation,
    LimitError,
    Request,
    RequestError,
    Step,
    Token,
    UnknownBatchError,
)


@dataclass
class _Batch:
    owners: dict[int, int]  # request id -> replica
    share: CachedBatch | None = None  # those of them that are running here, as the engine knows them


@dataclass
class _Output:
    request: Request
    tokens: list[Token] = field(default_factory=list)


class Lockstep:
    def __init__(self, engine: Engine, identity: Identity, vocabulary: Vocabulary) -> None:
        self.identity = identity
        self.slots = engine.limits.slots * len(identity.sockets)
        self._engine = engine
        self._vocabulary = vocabulary
        self._batches: dict[int, _Batch] = {}
        self._outputs: dict[int, _Output] = {}
        self._placement = Placement(len(identity.sockets), engine.limits.slots)
        self._lock = threading.Lock()

    def holds(self, batch_id: int) -> bool:
        return batch_id in self._batches

    def prefill(self, batch_id: int, requests: list[Request]) -> Step:
        with self._lock:
            batch = self._batches[batch_id] = _Batch(self._place(batch_id, requests))
            own = [request for request in requests if batch.owners[request.id] == self.identity.number]
            self._outputs.update({request.id: _Output(request) for request in own})
            # After an error the batch stays in the books, as it does elsewhere, until the router clears it.
            return self._step(
                batch_id, [each.id for each in own], lambda: self._engine.prefill(batch_id, own)
            )

    def decode(self, batches: list[CachedBatch]) -> Step:
        with self._lock:
            unknown = [batch.id for batch in batches if batch.id not in self._batches]
            if unknown or not batches:
                raise UnknownBatchError(f"The shard holds no batch with the ids {unknown[:8]}")
            for batch in batches:
                self._keep(batch.id, set(batch.request_ids))
            named = [held for batch in batches if (held := self._batches.pop(batch.id, None))]
            shares = [batch.share for batch in named if batch.share]
            own = tuple(id_ for share in shares for id_ in share.request_ids)
            self._batches[batches[0].id] = _Batch(
                {id_: owner for batch in named for id_, owner in batch.owners.items()},
                CachedBatch(shares[0].id, own) if shares else None,
            )
            return self._step(batches[0].id, own, lambda: self._engine.decode(shares))

    def filter(self, batch_id: int, request_ids: Iterable[int]) -> CachedBatch:
        with self._lock:
            self._keep(batch_id, set(request_ids))
            return self._describe(batch_id)

    def clear(self, batch_id: int | None) -> None:
        with self._lock:
            for cleared in list(self._batches) if batch_id is None else [batch_id]:
                self._keep(cleared, ())
            if batch_id is None:  # a router is starting, perhaps with a new replica that remembers nothing
                self._placement = Placement(len(self.identity.sockets), self._engine.limits.slots)
                self._engine.clear(None)

    def _place(self, batch_id: int, requests: list[Request]) -> dict[int, int]:
        """Whatever this refuses, every replica refuses."""
        held = {id_: owner for batch in self._batches.values() for id_, owner in batch.owners.items()}
        if len(held) + len(requests) > self.slots:
            raise CapacityError(
                f"{len(requests)} requests arrived with {self.slots - len(held)} of {self.slots} slots free. "
                f"Start the router with --max-batch-size {self.slots}"
            )
        if batch_id in self._batches or len({each.id for each in requests} - held.keys()) < len(requests):
            raise LimitError(f"Batch {batch_id} repeats a batch or request id that is in use")
        loads, owners = Counter(held.values()), {}
        replicas, adapters = range(len(self.identity.sockets)), self._engine.capabilities.adapters
        for request in requests:
            # On OpenAI's routes the router passes the base model's names as adapters too.
            meant = request if request.adapter_id in adapters else replace(request, adapter_id=None)
            with_room = {each: loads[each] for each in replicas if loads[each] < self._engine.limits.slots}
            owners[request.id] = self._placement.place(meant, with_room)
            loads[owners[request.id]] += 1
        return owners

    def _step(self, batch_id: int, own: Collection[int], run: Callable[[], Step]) -> Step:
        batch = self._batches[batch_id]
        try:
            step = run() if own else Step([], None)
        except RequestError as error:
            # The engine fails a call for a request that is alone here, but it may have company elsewhere.
            if len(batch.owners) == 1 or len(own) > 1:
                raise
            step = Step([self._cut_short(self._outputs[id_], error) for id_ in own], None)
        batch.share = step.batch
        for generation in step.generations:
            self._outputs[generation.request_id].tokens.append(generation.token)
        if not batch.owners:
            del self._batches[batch_id]
        return step._replace(batch=self._describe(batch_id) if batch.owners else None)

    def _cut_short(self, output: _Output, error: RequestError) -> Generation:
        logger.warning("Request {} was cut short: {}", output.request.name, loggable(error))
        text, sampling = (
            "".join(each.text for each in output.tokens if not each.special),
            output.request.sampling,
        )
        seed = sampling.seed if sampling.is_random else None
        so_far = GeneratedText(text, len(output.tokens), FinishReason.EOS_TOKEN, seed)
        return cut_short(output.request, self._vocabulary, error, so_far)

    def _keep(self, batch_id: int, request_ids: Collection[int]) -> None:
        batch = self._batches.get(batch_id)
        if batch is None:
            return
        for dropped in [id_ for id_ in batch.owners if id_ not in request_ids]:
            del batch.owners[dropped]
            self._outputs.pop(dropped, None)
        if batch.share and not all(id_ in batch.owners for id_ in batch.share.request_ids):
            share = self._engine.filter(batch.share.id, batch.owners)
            batch.share = share if share.request_ids else None
        if not batch.owners:
            del self._batches[batch_id]

    def _describe(self, batch_id: int) -> CachedBatch:
        ids = tuple(self._batches[batch_id].owners) if batch_id in self._batches else ()
        return CachedBatch(batch_id, ids, len(ids) * self._engine.limits.max_total_tokens)
