"""Submits the sequences of requests, and brings their tokens from the batchers' threads to the event loop."""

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
from launcher.front.core.base_service import BaseService
from launcher.front.core.output_memory import OutputMemory
from launcher.front.core.places import Claim
from launcher.front.core.replicas import Replicas
from launcher.front.core.request_ids import request_id
from launcher.front.core.run import Run, Timings
from launcher.front.core.tracing import Attributes
from shard.types import FinishReason, GeneratedText, Generation, Limits, Step
from shard.wire.client import ShardClient, ShardError


@dataclass(eq=False)
class _Order:
    """The runs of one request. Times are monotonic."""

    claim: Claim
    width: int
    held_back: deque[Run]  # until earlier ones end
    label: str
    span: Any  # the request's, if traces are on
    arrived_at: float
    queued_at: float
    live: int = 0
    text_bytes: int = 0


@dataclass
class _Progress:
    order: _Order
    ticket: Ticket
    first_token_at: float | None = None
    last_token_at: float | None = None


class RunQueue:
    """A run has a place from its submission until its last token exists, read or not."""

    def __init__(
        self,
        service: BaseService,
        clients: Sequence[ShardClient],
        limits: Limits,
        pool_tokens: int,
        output: OutputMemory,
    ) -> None:
        self._places, self._metrics, self._tracing = service.places, service.metrics, service.tracing
        self._output = output
        self._slots = limits.slots * len(clients)
        self._loop = asyncio.get_running_loop()
        self._held_back = 0
        self._live: dict[Run, _Progress] = {}
        self._inbox: deque[tuple[Run, Generation | ShardError]] = deque()
        self.replicas = Replicas(
            clients, limits, pool_tokens, service.config.max_batch_prefill_tokens, self._after_step
        )
        self._metrics.watch(self.replicas, lambda: self._held_back)

    def close(self) -> None:
        self.replicas.close()

    def places_for(self, count: int) -> int:
        """Runs that are held back share one."""
        return min(count, self._width(count) + 1)

    def _width(self, count: int) -> int:
        """How many of a request's runs go at once. If they need several rounds, they leave others a slot."""
        return count if count <= self._slots else max(self._slots - 1, 1)

    @contextmanager
    def running(self, runs: Sequence[Run], claim: Claim, arrived_at: float) -> Iterator[None]:
        """Leaving the block stops the runs that have not ended."""
        span = self._tracing and self._tracing.current_span()
        order = _Order(
            claim, self._width(len(runs)), deque(runs), request_id.get(), span, arrived_at, time.monotonic()
        )
        self._held_back += len(runs)
        try:
            self._submit(order)
            yield
        finally:
            self._held_back -= len(order.held_back)
            order.held_back.clear()
            for run in runs:
                self.cancel(run)

    def cancel(self, run: Run) -> None:
        """Does nothing to a run that has ended."""
        if progress := self._remove(run):
            self._trace(run, progress, "cancelled")

    def stop(self, run: Run) -> None:
        """Ends a run at a stop string that only the route has seen. It counts as a success."""
        if progress := self._remove(run):
            last, count = run.generations[-1], len(run.generations)
            run.generations.truncate(count - 1)
            run.take(last._replace(generated_text=GeneratedText("", count, FinishReason.STOP_SEQUENCE, None)))
            self._record(run, progress)

    def _submit(self, order: _Order) -> None:
        caller = order.claim.caller
        while order.held_back and order.live < order.width:
            run = order.held_back.popleft()
            self._held_back -= 1
            request = replace(run.request, label=order.label, scope=caller.scope)
            ticket = self.replicas.submit(
                request, partial(self._receive, run), run.input_length, caller.owners
            )
            self._live[run] = _Progress(order, ticket)
            order.live += 1
        self._places.resize(order.claim, order.live + bool(order.held_back))

    def _remove(self, run: Run) -> _Progress | None:
        """Its place goes to the request's next run, or else back to everyone."""
        if progress := self._live.pop(run, None):
            progress.ticket.cancel()
            progress.order.live -= 1
            self._submit(progress.order)
        return progress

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
                if isinstance(event, Generation) and not run.has_failed:
                    self._time_token(progress, now)
                    self._count_text(run, progress.order, event)
                if run.ended_at is not None:
                    self._remove(run)
                    self._record(run, progress)

    def _count_text(self, run: Run, order: _Order, generation: Generation) -> None:
        """What was reserved allows for ordinary tokens, and a request can ask for only the longest."""
        order.claim.caller.has_output = True
        order.text_bytes += sum(
            len(each.text.encode()) for each in (generation.token, *generation.top_tokens)
        )
        if order.text_bytes > self._output.most_text_bytes:
            run.end(self._output.too_much_text())

    def _time_token(self, progress: _Progress, now: float) -> None:
        if progress.last_token_at is None:
            progress.first_token_at = now
            self._metrics.first_token.observe(now - progress.order.arrived_at)
        else:
            self._metrics.token_gap.observe(now - progress.last_token_at)
        progress.last_token_at = now

    def _record(self, run: Run, progress: _Progress) -> None:
        order, ticket = progress.order, progress.ticket
        where = f" on replica {self.replicas.number_of(ticket)}" if self.replicas.are_several else ""
        if run.has_failed:
            if where:  # the route logs the failure itself
                logger.warning(f"Request {ticket.request.name}: A sequence failed{where}")
            self._trace(run, progress, "error")
            return
        assert ticket.started_at is not None and run.ended_at is not None
        run.timings = Timings(
            validation=order.queued_at - order.arrived_at,
            queue=ticket.started_at - order.queued_at,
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
        order, ticket = progress.order, progress.ticket
        starts = {
            "validate": order.arrived_at,
            "queue": order.queued_at,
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
        self._tracing.sequence(order.span, list(zip(begun, begun.values(), ends, strict=True)), facts)
