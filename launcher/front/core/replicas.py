"""The shards behind the front, each with a batching loop of its own."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from loguru import logger

from launcher.batcher import Batcher, Method, Sink, Ticket
from launcher.front.core.holdings import Holdings, none_is_up
from shard.replicas.placement import Placement
from shard.types import Limits, Request, ShardStats, Step
from shard.wire.client import ShardClient, ShardError

_PROBE_SECONDS = 0.25
_STATS_SECONDS = 1.0
_RETRY_SECONDS = 2.0
PATIENCE_SECONDS = 0.5  # about what it costs to compute a long prefix again on another replica

StepObserver = Callable[[int, Method, Step | None, float], None]  # the first is the replica's number


class Replicas:
    """With several, one that stops answering gets no more requests, and its queue goes to the others."""

    def __init__(
        self,
        clients: Sequence[ShardClient],
        limits: Limits,
        pool_tokens: int,
        max_prefill_tokens: int | None,
        on_step: StepObserver,
    ) -> None:
        self._clients = clients
        self.are_several = len(clients) > 1
        self.is_up = [True]
        if self.are_several:  # a front that is started again may find one frozen
            with ThreadPoolExecutor(len(clients)) as pool:
                self.is_up = list(pool.map(_answers_at_once, clients))
        self._slots = limits.slots
        self._placement = Placement(len(clients), limits.slots, pool_tokens)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.holdings = Holdings(clients, self.is_up, self._lose if self.are_several else lambda *_: None)
        self.batchers = [
            Batcher(
                client,
                limits,
                max_prefill_tokens,
                partial(on_step, number),
                partial(self._takes_requests, number) if self.are_several else None,
                pool_tokens,
            )
            for number, client in enumerate(clients)
        ]
        for number in range(len(clients)) if self.are_several else ():
            threading.Thread(target=self._watch, args=[number], name="replica watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for batcher in self.batchers:
            batcher.close()

    def submit(self, request: Request, sink: Sink, input_tokens: int, owners: tuple[Hashable, ...]) -> Ticket:
        with self._lock:
            self._move_overdue()  # or newcomers would take every slot as it comes free
            number = self._choose(request, input_tokens)
            # With no replica up, the first one's loop is what tells the request so.
            return self.batchers[number or 0].submit(request, sink, input_tokens, owners)

    def number_of(self, ticket: Ticket) -> int:
        return next(number for number, batcher in enumerate(self.batchers) if batcher is ticket.batcher)

    def check_health(self, timeout: float) -> None:
        """Raises ShardError if no request could be served."""
        if not self.are_several:
            self._clients[0].health(timeout)
        elif not any(self.is_up):
            raise none_is_up()

    def stats(self) -> list[ShardStats | None]:
        """None for a replica that does not answer."""
        answers: list[ShardStats | None] = [None] * len(self._clients)
        for number, client in enumerate(self._clients):
            if self.is_up[number]:
                with contextlib.suppress(ShardError):
                    answers[number] = client.stats(_STATS_SECONDS)
        return answers

    def _choose(self, request: Request, tokens: int) -> int | None:
        if not self.are_several:
            return 0
        loads = self._loads()
        return self._placement.place(request, self._roomy(loads, request, tokens) or loads) if loads else None

    def _loads(self) -> dict[int, int]:
        return {number: batcher.load for number, batcher in enumerate(self.batchers) if self.is_up[number]}

    def _roomy(self, loads: dict[int, int], request: Request, tokens: int) -> dict[int, int]:
        """Those whose pools have room for what they do not hold of the prompt."""
        new = self._placement.new_tokens(request, tokens)
        return {at: load for at, load in loads.items() if self.batchers[at].has_blocks_for(new[at])}

    def _watch(self, number: int) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            if self._probe(number) and (self.is_up[number] or self._bring_back(number)):
                with self._lock:
                    self._move_overdue()

    def _move_overdue(self) -> None:
        """Gives free slots to the requests that have waited longest for one on another replica."""
        while self.are_several and self._move_oldest():
            pass

    def _move_oldest(self) -> bool:
        free = {number: load for number, load in self._loads().items() if load < self._slots}
        waiting = {ticket: each for each in self.batchers for ticket in each.without_room()} if free else {}
        for ticket in sorted(waiting, key=lambda each: each.queued_at):
            if time.monotonic() - ticket.queued_at < PATIENCE_SECONDS:
                break
            # A replica is credited with a prompt once it is queued there, so here it counts in full.
            roomy = {
                at: load for at, load in free.items() if self.batchers[at].has_blocks_for(ticket.input_tokens)
            }
            if roomy and waiting[ticket].give_up(ticket):
                self.batchers[self._placement.place(ticket.request, roomy)].enqueue(ticket)
                return True
        return False

    def _takes_requests(self, number: int) -> bool:
        """For its batcher. Only its watch brings one back, since loading its adapters may take long."""
        with self._lock:
            if not self.is_up[number]:
                self._move_queue(number)
                return False
        return self._probe(number)

    def _probe(self, number: int) -> bool:
        try:
            self._clients[number].health()
            if self.is_up[number]:
                self.holdings.check(number)
        except ValueError:  # the channel was closed meanwhile
            return False
        except ShardError as error:
            if not self._closed.is_set():
                self._lose(number, error)
            return False
        return True

    def _bring_back(self, number: int) -> bool:
        def rejoin() -> None:
            with self._lock:
                self.is_up[number] = True
            logger.info(f"Replica {number} answers again")

        try:
            self.holdings.catch_up(number, rejoin)
        except ShardError as error:
            logger.warning(f"Replica {number} gets no requests until it holds the adapters: {error}")
            self._closed.wait(_RETRY_SECONDS)
        return self.is_up[number]

    def _lose(self, number: int, error: ShardError) -> None:
        """Only requests that it never saw move on. One that it did see may be what killed it."""
        with self._lock:
            if self.is_up[number]:
                self.is_up[number] = False
                self._placement.forget(number)
                logger.warning(f"Replica {number} gets no requests until it answers again: {error}")
            self._move_queue(number)

    def _move_queue(self, number: int) -> None:
        for ticket in self.batchers[number].withdraw():
            if (other := self._choose(ticket.request, ticket.input_tokens)) is None:
                ticket.sink(none_is_up())
            else:
                self.batchers[other].enqueue(ticket)


def _answers_at_once(client: ShardClient) -> bool:
    with contextlib.suppress(ShardError):
        client.health(_STATS_SECONDS)
        return True
    return False
