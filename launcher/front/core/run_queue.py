"""Counts the sequences in progress, and brings their tokens from the batchers' threads to the event loop."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from loguru import logger

from launcher.batcher import Ticket
from launcher.front.core.errors import invalid, overloaded
from launcher.front.core.metrics import Metrics
from launcher.front.core.replicas import Replicas
from launcher.front.core.request_ids import request_id
from launcher.front.core.run import Run, Timings
from launcher.front.core.tracing import Attributes, Tracing
from launcher.http_config import HttpConfig
from shard.types import FinishReason, GeneratedText, Generation, Limits, Step
from shard.wire.client import ShardClient, ShardError


@dataclass
class _Progress:
    """Times are monotonic."""

    ticket: Ticket
    span: Any  # the request's, if traces are on
    arrived_at: float
    first_token_at: float | None = None
    last_token_at: float | None = None


class RunQueue:
    """A run counts against --max-concurrent-requests until its last token exists, read or not."""

    def __init__(
        self,
        config: HttpConfig,
        clients: Sequence[ShardClient],
        limits: Limits,
        metrics: Metrics,
        tracing: Tracing | None,
    ) -> None:
        self._most = config.max_concurrent_requests
        self._metrics = metrics
        self._tracing = tracing
        self._loop = asyncio.get_running_loop()
        self._preparing = 0
        self._live: dict[Run, _Progress] = {}
        self._inbox: deque[tuple[Run, Generation | ShardError]] = deque()
        self.replicas = Replicas(clients, limits, config.max_batch_prefill_tokens, self._after_step)
        metrics.watch(self.replicas)

    def close(self) -> None:
        self.replicas.close()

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
        labelled = replace(run.request, label=request_id.get())
        ticket = self.replicas.submit(labelled, partial(self._receive, run), run.input_length)
        self._live[run] = _Progress(ticket, self._tracing and self._tracing.current_span(), arrived_at)

    def cancel(self, run: Run) -> None:
        """Does nothing to a run that has ended."""
        if progress := self._live.pop(run, None):
            progress.ticket.cancel()
            self._trace(run, progress, "cancelled")

    def stop(self, run: Run) -> None:
        """Ends a run at a stop string that only the route has seen. It counts as a success."""
        if progress := self._live.pop(run, None):
            progress.ticket.cancel()
            ending = GeneratedText("", len(run.generations), FinishReason.STOP_SEQUENCE, None)
            run.take(run.generations.pop()._replace(generated_text=ending))
            self._record(run, progress)

    # The next two run on a batcher's thread. Waking the loop takes a system call, so a step makes one.

    def _receive(self, run: Run, event: Generation | ShardError) -> None:
        self._inbox.append((run, event))
        if isinstance(event, ShardError):  # may come outside any step
            self._loop.call_soon_threadsafe(self._deliver)

    def _after_step(self, replica: int, method: str, step: Step | None, seconds: float) -> None:
        new = step.batch.request_ids if step and step.batch and method == "prefill" else ()
        has_joined = 0 < len(new) < self.replicas.batchers[replica].batch_size
        self._loop.call_soon_threadsafe(self._finish_step, method, step, seconds, has_joined)

    def _finish_step(self, method: str, step: Step | None, seconds: float, has_joined: bool) -> None:
        started = time.monotonic()
        self._deliver()
        self._metrics.record_step(method, step, seconds)
        if step is not None:
            tokens_each = Counter(generation.request_id for generation in step.generations).values()
            self._metrics.record_delivery(method, time.monotonic() - started, tokens_each, has_joined)

    def _deliver(self) -> None:
        now = time.monotonic()
        while self._inbox:
            run, event = self._inbox.popleft()
            if progress := self._live.get(run):
                run.take(event)
                if not run.has_failed:
                    self._time_token(progress, now)
                if run.ended_at is not None:
                    self._record(run, self._live.pop(run))

    def _time_token(self, progress: _Progress, now: float) -> None:
        if progress.last_token_at is None:
            progress.first_token_at = now
            self._metrics.first_token.observe(now - progress.arrived_at)
        else:
            self._metrics.token_gap.observe(now - progress.last_token_at)
        progress.last_token_at = now

    def _record(self, run: Run, progress: _Progress) -> None:
        ticket = progress.ticket
        where = f" on replica {self.replicas.number_of(ticket)}" if self.replicas.are_several else ""
        if run.has_failed:
            if where:  # the route logs the failure itself
                logger.warning(f"Request {ticket.request.name}: A sequence failed{where}")
            self._trace(run, progress, "error")
            return
        assert ticket.started_at is not None and run.ended_at is not None
        run.timings = Timings(
            validation=ticket.queued_at - progress.arrived_at,
            queue=ticket.started_at - ticket.queued_at,
            inference=run.ended_at - ticket.started_at,
        )
        self._metrics.record_run(run)
        reason = run.result.finish_reason.name.lower()
        self._trace(run, progress, reason)
        logger.info(
            f"Request {ticket.request.name}: Generated {len(run.generations)} tokens after "
            f"{run.input_length} in {run.timings.total:.3f} s ({run.timings.queue:.3f} s queued)"
            f"{where}: {reason}"
        )

    def _trace(self, run: Run, progress: _Progress, ending: str) -> None:
        if not self._tracing:
            return
        ticket = progress.ticket
        starts = {
            "validate": progress.arrived_at,
            "queue": ticket.queued_at,
            "prefill": ticket.started_at,
            "decode": progress.first_token_at,
        }
        begun = {name: start for name, start in starts.items() if start is not None}
        ends = [*list(begun.values())[1:], time.monotonic()]
        facts: Attributes = {
            "gen_ai.usage.input_tokens": run.input_length,
            "gen_ai.usage.output_tokens": len(run.generations),
            "neuron_shard.reused_tokens": run.generations[0].cached_tokens if run.generations else 0,
            "neuron_shard.replica": self.replicas.number_of(ticket),
            "neuron_shard.ending": ending,
        }
        self._tracing.sequence(progress.span, list(zip(begun, begun.values(), ends, strict=True)), facts)
