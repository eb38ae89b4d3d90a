"""The continuous-batching loop that the front, `generate` and `bench` share: a router without HTTP."""

import itertools
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import grpc
from loguru import logger

from launcher.turns import Turns
from shard.system.log_errors import without_message
from shard.types import CachedBatch, Generation, Limits, Request, Room, ScoredPiece, Step
from shard.wire.client import ShardClient, ShardError

Method = Literal["prefill", "decode"]
Sink = Callable[[Generation | ShardError], None]
StepObserver = Callable[[Method, Step | None, float], None]

_SLOT_POLL_SECONDS = 0.05
_MOST_OFFERED = 4  # to other replicas at a time


@dataclass(eq=False)
class Ticket:
    request: Request
    sink: Sink
    input_tokens: int
    queued_at: float
    started_at: float | None = None
    cancelled: bool = False
    batcher: "Batcher | None" = None  # the one that has it now
    owners: tuple[Hashable, ...] = ()  # among whom slots are shared, from the widest to the narrowest
    scored: list[ScoredPiece] = field(default_factory=list)  # until the first token

    def cancel(self) -> None:
        """Stop the request, queued or running. Its slot is free within a step."""
        self.cancelled = True


class Batcher:
    """Runs submitted requests on a thread of its own. Owners take turns, and each one's go in order.

    An idle loop asks `is_alive` before it starts any. If the answer is no, its owner must `withdraw` them.
    Given the shard's `pool_tokens`, it keeps requests while the pool is full, since a shard knows no owners.
    """

    def __init__(
        self,
        client: ShardClient,
        limits: Limits,
        max_prefill_tokens: int | None = None,
        on_step: StepObserver | None = None,
        is_alive: Callable[[], bool] | None = None,
        pool_tokens: int = 0,
    ) -> None:
        self._client = client
        self._limits = limits
        self._max_prefill_tokens = max_prefill_tokens or limits.slots * limits.max_input_tokens
        self._on_step = on_step
        self._is_alive = is_alive
        self._has_pool = pool_tokens > 0
        self._room = self._empty_pool = Room(pool_tokens or sys.maxsize, False)
        # A router on the same shard counts from 0, so start far away from it and from other clients.
        self._ids = itertools.count((1 << 62) + secrets.randbits(61))
        self._queue: deque[Ticket] = deque()
        self._turns = Turns()
        self._joining = 0  # out of the queue, and in a Prefill
        self._running: dict[int, Ticket] = {}
        self._batches: list[CachedBatch] = []
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="batcher", daemon=True)
        self._thread.start()

    def __enter__(self) -> "Batcher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def queue_size(self) -> int:
        with self._changed:
            return sum(not ticket.cancelled for ticket in self._queue)

    @property
    def batch_size(self) -> int:
        return len(self._running)

    @property
    def load(self) -> int:
        """The requests that are waiting or running."""
        with self._changed:
            return self.queue_size + self._joining + len(self._running)

    def has_blocks_for(self, tokens: int) -> bool:
        """Beside those of the requests that are queued."""
        with self._changed:
            queued = sum(ticket.input_tokens for ticket in self._queue if not ticket.cancelled)
            return tokens <= max(self._pool_room().spare_tokens - queued, 0)

    def submit(
        self, request: Request, sink: Sink, input_tokens: int | None = None, owners: tuple[Hashable, ...] = ()
    ) -> Ticket:
        """`sink` gets every Generation of the request, or a ShardError that ends it."""
        length = input_tokens or request.truncate or self._limits.max_input_tokens
        ticket = Ticket(request, sink, length, time.monotonic(), owners=owners)
        self.enqueue(ticket)
        return ticket

    def enqueue(self, ticket: Ticket) -> None:
        with self._changed:
            ticket.request, ticket.batcher = replace(ticket.request, id=next(self._ids)), self
            if not self._closed:
                self._queue.append(ticket)
                self._changed.notify()
                return
        ticket.sink(_shutting_down())

    def withdraw(self) -> list[Ticket]:
        """Takes the requests that have not started out of the queue."""
        with self._changed:
            waiting, self._queue = self._queue, deque()
        return [ticket for ticket in waiting if not ticket.cancelled]

    def without_room(self) -> list[Ticket]:
        """The oldest requests that cannot start until a running one has ended."""
        with self._changed:
            free = max(self._limits.slots - self._joining - len(self._running), 0)
            waiting = [ticket for ticket in self._queue if not ticket.cancelled]
            starting = set(itertools.islice(self._with_blocks(self._unblocked(waiting)), free))
            return [ticket for ticket in waiting if ticket not in starting][:_MOST_OFFERED]

    def give_up(self, ticket: Ticket) -> bool:
        """Takes one request out of the queue, unless it has left it meanwhile."""
        with self._changed:
            if is_waiting := ticket in self._queue:
                self._queue.remove(ticket)
            return is_waiting

    def close(self) -> None:
        """End every request that is left, and give their slots back."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while self._wait_for_work():
            if not self._batches and self._is_alive and not self._is_alive():
                continue
            if joining := self._admit():
                self._prefill(joining)
                self._joining = 0
            if self._batches:
                self._decode()
        self._abort([*self._running.values(), *self._queue], self._batches, _shutting_down())

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._queue or self._batches)
            return not self._closed

    def _admit(self) -> list[Ticket]:
        joining: list[Ticket] = []
        budget = self._max_prefill_tokens
        with self._changed:
            # Also while every slot is taken, or abandoned prompts would pile up without limit.
            self._queue = deque(ticket for ticket in self._queue if not ticket.cancelled)
            free = self._limits.slots - len(self._running)
            in_turn = self._turns.order(self._unblocked(self._queue), self._running.values()) if free else ()
            for ticket in self._with_blocks(in_turn):
                budget -= ticket.input_tokens
                if len(joining) == free or (joining and budget < 0):
                    break
                joining.append(ticket)
                self._queue.remove(ticket)
            spare = self._pool_room().spare_tokens - sum(ticket.input_tokens for ticket in joining)
            if joining and self._has_pool:
                self._room = Room(spare, spare < 0 or self._pool_room().is_awaited)
            self._joining = len(joining)
        return joining

    def _pool_room(self) -> Room:
        return self._room if self._running or self._joining else self._empty_pool

    def _unblocked(self, tickets: Iterable[Ticket]) -> Iterator[Ticket]:
        """While a request waits in the shard, an owner's go only as far as the first that is too large."""
        (spare, is_awaited), blocked = self._pool_room(), set()
        for ticket in tickets:
            if is_awaited and ticket.input_tokens > spare:
                blocked.add(ticket.owners)
            if ticket.owners not in blocked:
                yield ticket

    def _with_blocks(self, tickets: Iterable[Ticket]) -> Iterator[Ticket]:
        """The first that fit, and one that may wait in the shard or share a prefix, unless another waits."""
        spare, is_awaited = self._pool_room()
        for ticket in tickets:
            if (spare := spare - ticket.input_tokens) < 0 and is_awaited:
                return
            is_awaited |= spare < 0
            yield ticket

    def _prefill(self, joining: list[Ticket]) -> None:
        batch_id, started = next(self._ids), time.monotonic()
        try:
            step = self._client.prefill(batch_id, [ticket.request for ticket in joining])
        except Exception as error:
            if isinstance(error, ShardError) and error.code is grpc.StatusCode.RESOURCE_EXHAUSTED:
                self._wait_for_slots(joining)
                return
            self._abort(joining, [CachedBatch(batch_id, ())], error)
            self._report("prefill", None, started)
            return
        with self._changed:
            self._joining = 0
            for ticket in joining:
                ticket.started_at = started
                self._running[ticket.request.id] = ticket
        self._deliver("prefill", step, started)

    def _wait_for_slots(self, joining: list[Ticket]) -> None:
        """Another client of the shard holds some slots. Take one if there is one, and queue the rest."""
        with self._changed:
            self._queue.extendleft(reversed(joining[1:] or joining))
        if len(joining) > 1:
            self._prefill(joining[:1])
        elif not self._batches:
            time.sleep(_SLOT_POLL_SECONDS)

    def _decode(self) -> None:
        batches, self._batches, started = self._batches, [], time.monotonic()
        # A Decode drops the requests that it leaves out, which saves a FilterBatch call.
        for ticket in [ticket for ticket in self._running.values() if ticket.cancelled]:
            del self._running[ticket.request.id]
        live = [
            batch._replace(request_ids=tuple(id_ for id_ in batch.request_ids if id_ in self._running))
            for batch in batches
        ]
        try:
            step = self._client.decode(live)
        except Exception as error:
            self._abort(list(self._running.values()), batches, error)
            self._report("decode", None, started)
            return
        self._room = step.room if step.room and self._has_pool else self._empty_pool
        self._deliver("decode", step, started)

    def _deliver(self, method: Method, step: Step, started: float) -> None:
        if step.batch is not None:
            self._batches.append(step.batch)
        for piece in step.scored:
            self._running[piece.request_id].scored.append(piece)
        for generation in step.generations:
            ticket = self._running[generation.request_id]
            if ticket.scored:
                generation, ticket.scored = _with_prompt(generation, ticket.scored), []
            if generation.generated_text is not None:
                del self._running[generation.request_id]
            _send(ticket, generation)
        self._report(method, step, started)

    def _abort(self, tickets: list[Ticket], batches: list[CachedBatch], error: Exception) -> None:
        if not isinstance(error, ShardError):
            error = ShardError(grpc.StatusCode.INTERNAL, f"Cannot send the request: {error!r}")
        for batch in batches:
            try:
                self._client.clear(batch.id)
            except ShardError as gone:
                logger.debug("Could not clear a batch: {}", gone)
        for ticket in tickets:
            self._running.pop(ticket.request.id, None)
            _send(ticket, error)

    def _report(self, method: Method, step: Step | None, started: float) -> None:
        if self._on_step is not None:
            with logger.catch(message="A step observer failed"):
                self._on_step(method, step, time.monotonic() - started)


def _with_prompt(first: Generation, pieces: list[ScoredPiece]) -> Generation:
    return first._replace(
        prefill_tokens=tuple(itertools.chain.from_iterable(piece.tokens for piece in pieces)),
        prefill_top_tokens=tuple(itertools.chain.from_iterable(piece.top_tokens for piece in pieces)),
    )


def _send(ticket: Ticket, event: Generation | ShardError) -> None:
    if ticket.cancelled:
        return
    try:
        ticket.sink(event)
    except Exception as error:  # one consumer's fault must not stop the loop for the others
        logger.error("A request is cancelled, since its consumer failed with {}", without_message(error))
        ticket.cancel()


def _shutting_down() -> ShardError:
    return ShardError(grpc.StatusCode.UNAVAILABLE, "The server is shutting down")
