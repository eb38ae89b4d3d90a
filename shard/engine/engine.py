"""TGI's calls on batches of requests: prefill, decode, filter and clear."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns

import numpy as np
from loguru import logger

from shard.backends.base import Adapting, Backend, ForwardBackend
from shard.engine.admission import Admission
from shard.engine.batches import Batches
from shard.engine.cache import Cache
from shard.engine.device import Device
from shard.engine.runner import Runner
from shard.engine.scheduler import Features
from shard.engine.sequence import Sequence, cut_short
from shard.engine.step import Stepper
from shard.sampling.choose import Outcome
from shard.sampling.sampler import Choice
from shard.system.log_errors import loggable, without_message
from shard.types import (
    CachedBatch,
    Generation,
    Request,
    RequestError,
    ScoredPiece,
    ShardStats,
    Step,
)

ABANDONED_SECONDS = 60.0  # a batch that no call has named for so long gives way to new requests

# A forward begins with Python, which building the reply would hold up by competing for the interpreter.
_HEAD_START_SECONDS = 1e-3
_ADMISSION_PATIENCE_SECONDS = 0.02
_STALL_SECONDS = 2e-3
_LONG_PROMPT_CHARACTERS = 50_000  # tokenising fewer takes less than that patience


@dataclass(eq=False)
class _Entry:
    """A request in a batch. It counts as a slot in use even before it has been admitted."""

    request: Request
    named_at: float  # when a call last named its batch
    sequence: Sequence | None = None
    admitting: "futures.Future[Sequence] | None" = None


class Engine:
    """With `lookahead`, the next step starts as soon as its tokens are chosen, before the reply is built.

    A request's error fails its call only if it is alone there, since a router would fail them all. In a
    replica, it may have `company` in the others.
    """

    def __init__(
        self,
        backend: Backend | ForwardBackend,
        device: Device,
        admission: Admission,
        lookahead: bool,
        features: Features,
    ) -> None:
        self.capabilities = backend.capabilities
        self.limits = admission.limits
        self.device = device
        self.features = features
        self._admission, self.adapters = admission, admission.adapters
        self.adapting = backend if isinstance(backend, Adapting) else None
        self._admitters = futures.ThreadPoolExecutor(2, "admission")
        self._lookahead = lookahead
        runner = Runner(backend, device)
        self.cache = Cache(self.capabilities.pool, self.limits.slots, features.prefix_caching)
        self._stepper = Stepper(runner, self.cache, features)
        self.counters = self._stepper.counters
        self.batches = Batches(self.limits.slots, self.limits.max_total_tokens, self._free)
        self._prefill_seconds = 0.0
        self._lock = threading.Lock()

    @property
    def free_slots(self) -> int:
        return self.batches.free_slots

    def stats(self) -> ShardStats:
        """It takes no lock, so it answers while the device is busy."""
        in_use = self.limits.slots - self.free_slots
        return ShardStats(
            self.limits.slots,
            in_use,
            self.cache.prompt_tokens,
            self.cache.reused_tokens,
            self.counters.drafted_tokens,
            self.counters.accepted_tokens,
            self.device.busy_seconds,
            self.capabilities.prompt_logits,
            list(self.adapters.by_name),
            self.cache.pool.tokens or self.limits.slots * self.limits.max_total_tokens,
            self.cache.tokens_in_use if self.cache.groups else in_use * self.limits.max_total_tokens,
            self.cache.waiting,
            self.cache.preemptions,
        )

    def prepare_for_grammars(self) -> None:
        self._admitters.submit(self._admission.prepare)

    def prefill(
        self, batch_id: int, requests: list[Request], hears_refusals: bool = False, company: bool = False
    ) -> Step:
        """If the caller `hears_refusals` in later steps, a slow admission need not finish in this call."""
        started = perf_counter_ns()
        with self._lock:
            locked = time.monotonic()
            self._drop_abandoned(lambda: len(requests) > self.free_slots)
            # Beside a running batch the newcomers wait, and join that batch's next step.
            run_ahead = self._lookahead and not self.batches.ids
            self.batches.add(batch_id, requests, partial(_Entry, named_at=self._clock()))
            try:
                # A router hears of a refusal only if the request is alone in its Prefill.
                if self._admission.may_defer and (hears_refusals or len(requests) > 1):
                    self._admit_slow_ones_aside(self.batches.entries(batch_id))
                join = None if self._stepper.defers_prompts else self._stepper.join
                return self._serve(batch_id, join, started, run_ahead, company)
            except BaseException:
                self.batches.keep(batch_id, ())
                raise
            finally:
                self._prefill_seconds += time.monotonic() - locked

    def decode(self, batches: list[CachedBatch], into: int | None = None, company: bool = False) -> Step:
        """They merge under the id `into`, or else under the first one's."""
        started = perf_counter_ns()
        with self._lock:
            batch_id, now = self.batches.merge(batches, into), self._clock()
            entries = self.batches.entries(batch_id)
            for entry in entries:
                entry.named_at = now
            self._drop_abandoned(lambda: self.cache.waiting > 0, but=batch_id)
            if not any(entry.sequence for entry in entries):
                _wait_for_admissions(entries, futures.FIRST_COMPLETED)
            forwards = self.counters.forwards
            step = self._serve(batch_id, self._stepper.advance, started, self._lookahead, company)
            step = step._replace(room=self.cache.room())
            is_stalled = (
                step.batch and self.counters.forwards == forwards and not self._stepper.step_under_way
            )
        if is_stalled:  # another client's requests hold the blocks, and it needs the lock to go on
            time.sleep(_STALL_SECONDS)
        return step

    def filter(self, batch_id: int, request_ids: Iterable[int]) -> CachedBatch:
        with self._lock:
            self.batches.keep(batch_id, set(request_ids))
            return self.batches.describe(batch_id)

    def clear(self, batch_id: int | None) -> None:
        named = self.batches.ids if batch_id is None else [batch_id]  # not one that begins while we wait
        with self._lock:
            for cleared in named:
                self.batches.keep(cleared, ())

    def drop_adapter(self, name: str) -> bool:
        """With its prefixes, unless a request names it."""
        with self._lock:
            entries = (entry for batch_id in self.batches.ids for entry in self.batches.entries(batch_id))
            if is_unused := all(entry.request.adapter_id != name for entry in entries):
                self.cache.forget_adapter(self.adapters.by_name[name].serial)
                self.adapters.remove(name)
            return is_unused

    def _clock(self) -> float:
        """It stands still during a Prefill, when a router cannot name its running batch."""
        return time.monotonic() - self._prefill_seconds

    def _drop_abandoned(self, is_short: Callable[[], bool], but: int | None = None) -> None:
        for batch_id in self.batches.ids if is_short() else ():
            unnamed_for = self._clock() - self.batches.entries(batch_id)[0].named_at
            if batch_id != but and unnamed_for > ABANDONED_SECONDS and is_short():
                logger.warning("Batch {} was dropped: its client has stopped decoding it", batch_id)
                self.batches.keep(batch_id, ())

    def _free(self, entry: _Entry) -> None:
        if entry.admitting:
            entry.admitting.cancel()
        if entry.sequence:
            self._stepper.leave(entry.sequence)

    def _admit_slow_ones_aside(self, entries: list[_Entry]) -> None:
        for entry in entries:
            if entry.request.sampling.has_grammar or len(entry.request.inputs) > _LONG_PROMPT_CHARACTERS:
                entry.admitting = self._admitters.submit(self._admission.admit, entry.request)
        _wait_for_admissions(entries, futures.ALL_COMPLETED)

    def _admit(self, entries: list[_Entry]) -> list[tuple[Request, RequestError]]:
        """Give a sequence to each entry that can have one now. Returns the refusals."""
        refusals = []
        for entry in entries:
            aside = entry.admitting
            if entry.sequence is None and (aside is None or aside.done()):
                try:
                    entry.sequence = aside.result() if aside else self._admission.admit(entry.request)
                except RequestError as error:
                    refusals.append((entry.request, error))
                except Exception as error:  # in a Decode, it would fail every running request
                    logger.error(
                        "Admitting request {} failed with {}", entry.request.name, without_message(error)
                    )
                    refusals.append((entry.request, RequestError(f"It cannot be admitted: {error!r:.200}")))
        return refusals

    def _serve(
        self,
        batch_id: int,
        advance: Callable[[list[Sequence]], None] | None,
        started: int,
        run_ahead: bool,
        company: bool,
    ) -> Step:
        entries, sampled_ns = self.batches.entries(batch_id), self.counters.sampling_ns
        refusals = self._admit(entries)
        self.batches.drop(batch_id, [request.id for request, _ in refusals])
        sequences = [entry.sequence for entry in entries if entry.sequence]
        waiting = perf_counter_ns()
        outcomes = []
        if advance:
            outcomes = self.device.between_calls(
                partial(self._advance, batch_id, sequences, advance, run_ahead)
            )
        if run_ahead and (next_step := self._stepper.step_under_way):
            next_step.wait(_HEAD_START_SECONDS)
        reporting = perf_counter_ns()
        scored = _scored_pieces(sequences)
        generations = self._report(refusals, outcomes, alone=len(entries) == 1 and not company)
        if run_ahead:
            self._stepper.prepare(self.capabilities.vocab_size)
        live, answered = self.batches.entries(batch_id), {each.request_id for each in generations}
        now, sampling_ns = perf_counter_ns(), self.counters.sampling_ns - sampled_ns
        return Step(
            generations,
            self.batches.describe(batch_id) if live else None,
            forward_ns=reporting - waiting - sampling_ns,
            decode_ns=sampling_ns + now - reporting,
            total_ns=now - started,
            waiting=tuple(entry.request.id for entry in live if entry.request.id not in answered),
            scored=scored,
        )

    def _advance(
        self,
        batch_id: int,
        sequences: list[Sequence],
        advance: Callable[[list[Sequence]], None],
        run_ahead: bool,
    ) -> list[tuple[Sequence, Outcome]]:
        """All that lies between two steps. On the device's thread, it needs no wake-up."""
        with np.errstate(all="ignore"):
            advance(sequences)
            outcomes = [(each, outcome) for each in sequences for outcome in each.outcomes]
            for each in sequences:
                each.outcomes.clear()
            self.batches.drop(batch_id, [each.request.id for each in sequences if not each.is_running])
            if run_ahead:
                self._stepper.start(sequences, ahead=True)
        return outcomes

    def _report(
        self,
        refusals: list[tuple[Request, RequestError]],
        outcomes: list[tuple[Sequence, Outcome]],
        alone: bool,
    ) -> list[Generation]:
        generations = []
        for request, error in refusals:
            if alone:
                raise error
            logger.warning("Request {} was refused: {}", request.name, loggable(error))
            generations.append(cut_short(request, self._admission.vocabulary, error))
        with np.errstate(all="ignore"):
            for sequence, outcome in outcomes:
                if isinstance(outcome, Choice):
                    generations.append(sequence.report(outcome))
                    if sequence.request.label and generations[-1].generated_text:
                        _log_ending(sequence)
                elif alone:
                    raise outcome
                else:
                    logger.warning("Request {} was cut short: {}", sequence.request.name, loggable(outcome))
                    generations.append(sequence.cut_short(outcome))
        return generations


def _scored_pieces(sequences: list[Sequence]) -> tuple[ScoredPiece, ...]:
    pieces = (
        ScoredPiece(each.request.id, *each.scores.take())
        for each in sequences
        if each.scores and each.request.prefill_in_pieces
    )
    return tuple(piece for piece in pieces if piece.tokens)


def _log_ending(sequence: Sequence) -> None:
    logger.info(
        "Request {} ran in slot {}: {} prompt tokens, {} of them reused, and {} new ones",
        *(sequence.request.name, sequence.slot, len(sequence.prompt), sequence.reused, len(sequence.output)),
    )


def _wait_for_admissions(entries: list[_Entry], until: str) -> None:
    futures.wait(
        [entry.admitting for entry in entries if entry.admitting], _ADMISSION_PATIENCE_SECONDS, until
    )
