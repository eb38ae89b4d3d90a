"""Counts the sequences in progress, and brings their tokens from the batcher's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from loguru import logger

from launcher.batcher import Batcher, Ticket
from launcher.front.core.errors import invalid, overloaded
from launcher.front.core.metrics import Metrics
from launcher.front.core.run import Run, Timings
from launcher.http_config import HttpConfig
from shard.types import Generation, Limits, Step
from shard.wire.client import ShardClient, ShardError


class RunQueue:
    """A run counts against --max-concurrent-requests until its last token exists, read or not."""

    def __init__(self, config: HttpConfig, client: ShardClient, limits: Limits, metrics: Metrics) -> None:
        self._most = config.max_concurrent_requests
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._preparing = 0
        self._live: dict[Run, tuple[Ticket, float]] = {}  # with the time of the request's arrival
        self._inbox: deque[tuple[Run, Generation | ShardError]] = deque()
        self._batcher = Batcher(client, limits, config.max_batch_prefill_tokens, self._after_step)
        metrics.gauge("queue_size", "Requests waiting for a slot", lambda: self._batcher.queue_size)
        metrics.gauge("batch_current_size", "Slots in use", lambda: self._batcher.batch_size)

    def close(self) -> None:
        self._batcher.close()

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Holds places for runs that are being prepared, or for other work that counts as much."""
        if count > self._most:
            raise invalid(
                f"the request needs {count} sequences, and --max-concurrent-requests is {self._most}"
            )
        if self._preparing + len(self._live) + count > self._most:
            raise overloaded()
        self._preparing += count
        try:
            yield
        finally:
            self._preparing -= count

    def submit(self, run: Run, arrived_at: float) -> None:
        ticket = self._batcher.submit(run.request, partial(self._receive, run), run.input_length)
        self._live[run] = ticket, arrived_at

    def cancel(self, run: Run) -> None:
        """Does nothing to a run that has ended."""
        if live := self._live.pop(run, None):
            live[0].cancel()

    # The next two run on the batcher's thread. Waking the loop takes a system call, so a step makes one.

    def _receive(self, run: Run, event: Generation | ShardError) -> None:
        self._inbox.append((run, event))
        if isinstance(event, ShardError):  # may come outside any step
            self._loop.call_soon_threadsafe(self._deliver)

    def _after_step(self, method: str, step: Step | None, seconds: float) -> None:
        self._loop.call_soon_threadsafe(self._deliver, (method, step, seconds))

    def _deliver(self, finished_step: tuple[str, Step | None, float] | None = None) -> None:
        while self._inbox:
            run, event = self._inbox.popleft()
            if run in self._live:
                run.take(event)
                if run.ended_at is not None:
                    self._record(run, *self._live.pop(run))
        if finished_step:
            self._metrics.record_step(*finished_step)

    def _record(self, run: Run, ticket: Ticket, arrived_at: float) -> None:
        if run.has_failed:
            return
        assert ticket.started_at is not None and run.ended_at is not None
        run.timings = Timings(
            validation=ticket.queued_at - arrived_at,
            queue=ticket.started_at - ticket.queued_at,
            inference=run.ended_at - ticket.started_at,
        )
        self._metrics.record_run(run)
        logger.info(
            f"Generated {len(run.generations)} tokens after {run.input_length} in {run.timings.total:.3f} s"
            f" ({run.timings.queue:.3f} s queued): {run.result.finish_reason.name.lower()}"
        )
