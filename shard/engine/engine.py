"""TGI's calls on batches of requests: prefill, decode, filter and clear."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns

import numpy as np
from loguru import logger

from shard.backends.base import Backend
from shard.engine.admission import Admission
from shard.engine.device import Device
from shard.engine.features import Features
from shard.engine.runner import Runner
from shard.engine.sequence import Sequence, cut_short
from shard.engine.stepper import Outcome, Stepper
from shard.request_faults import loggable, without_message
from shard.sampling.sampler import Choice
from shard.types import (
    CachedBatch,
    CapacityError,
    Generation,
    LimitError,
    Request,
    RequestError,
    ScoredPiece,
    ShardStats,
    Step,
    UnknownBatchError,
)

ABANDONED_SECONDS = 60.0  # a batch that no call has named for so long gives way to new requests

# A forward begins with Python, which building the reply would hold up by competing for the interpreter.
_HEAD_START_SECONDS = 1e-3
_ADMISSION_PATIENCE_SECONDS = 0.02
_LONG_PROMPT_CHARACTERS = 50_000  # tokenising fewer takes less than that patience


@dataclass(eq=False)
class _Entry:
    """A request in a batch. It counts as a slot in use even before it has been admitted."""

    request: Request
    sequence: Sequence | None = None
    admitting: "futures.Future[Sequence] | None" = None


@dataclass
class _Batch:
    entries: list[_Entry]
    named_at: float


class Engine:
    """With `lookahead`, the next step starts as soon as its tokens are chosen, before the reply is built."""

    def __init__(
        self,
        backend: Backend,
        device: Device,
        admission: Admission,
        lookahead: bool,
        features: Features | None = None,
    ) -> None:
        self.capabilities = backend.capabilities
        self.limits = admission.limits
        self.device = device
        self.features = features or Features()
        self._admission = admission
        self._admitters = futures.ThreadPoolExecutor(2, "admission")
        self._lookahead = lookahead
        self._stepper = Stepper(Runner(backend, device), self.limits.slots, self.features)
        self.counters = self._stepper.counters
        self._batches: dict[int, _Batch] = {}
        self._prefill_seconds = 0.0
        self._lock = threading.Lock()

    @property
    def free_slots(self) -> int:
        return self.limits.slots - sum(len(batch.entries) for batch in list(self._batches.values()))

    def stats(self) -> ShardStats:
        """It takes no lock, so it answers while the device is busy."""
        counted, slots = self.counters, self.limits.slots
        return ShardStats(
            slots,
            slots - self.free_slots,
            counted.prompt_tokens,
            counted.reused_tokens,
            counted.drafted_tokens,
            counted.accepted_tokens,
            self.device.busy_seconds,
            self.capabilities.prompt_logits,
            list(self.capabilities.adapters),
        )

    def prefill(self, batch_id: int, requests: list[Request], hears_refusals: bool = False) -> Step:
        """If the caller `hears_refusals` in later steps, a slow admission need not finish in this call."""
        started = perf_counter_ns()
        with self._lock:
            locked = time.monotonic()
            self._check_room(batch_id, requests)
            # Beside a running batch the newcomers wait, and join that batch's next step.
            run_ahead = self._lookahead and not self._batches
            entries = [_Entry(request) for request in requests]
            self._batches[batch_id] = _Batch(entries, self._clock())
            try:
                # A router hears of a refusal only if the request is alone in its Prefill.
                if self._admission.may_defer and (hears_refusals or len(entries) > 1):
                    self._admit_slow_ones_aside(entries)
                return self._serve(batch_id, self._stepper.join, started, run_ahead)
            except BaseException:
                self._keep(batch_id, ())
                raise
            finally:
                self._prefill_seconds += time.monotonic() - locked

    def decode(self, batches: list[CachedBatch]) -> Step:
        started = perf_counter_ns()
        with self._lock:
            unknown = [batch.id for batch in batches if batch.id not in self._batches]
            if unknown or not batches:
                raise UnknownBatchError(f"The shard holds no batch with the ids {unknown[:8]}")
            for batch in batches:
                self._keep(batch.id, set(batch.request_ids))
            named = [self._batches.pop(batch.id, None) for batch in batches]
            entries = [entry for batch in named if batch for entry in batch.entries]
            self._batches[batches[0].id] = _Batch(entries, self._clock())
            if not any(entry.sequence for entry in entries):
                _wait_for_admissions(entries, futures.FIRST_COMPLETED)
            return self._serve(batches[0].id, self._stepper.step, started, self._lookahead)

    def filter(self, batch_id: int, request_ids: Iterable[int]) -> CachedBatch:
        with self._lock:
            self._keep(batch_id, set(request_ids))
            return self._describe(batch_id)

    def clear(self, batch_id: int | None) -> None:
        named = list(self._batches) if batch_id is None else [batch_id]  # not one that begins while we wait
        with self._lock:
            for cleared in named:
                self._keep(cleared, ())

    def _clock(self) -> float:
        """It stands still during a Prefill, when a router cannot name its running batch."""
        return time.monotonic() - self._prefill_seconds

    def _check_room(self, batch_id: int, requests: list[Request]) -> None:
        for held_id, batch in list(self._batches.items()):
            if len(requests) > self.free_slots and self._clock() - batch.named_at > ABANDONED_SECONDS:
                logger.warning("Batch {} was dropped: its client has stopped decoding it", held_id)
                self._keep(held_id, ())
        if len(requests) > self.free_slots:
            raise CapacityError(
                f"{len(requests)} requests arrived with {self.free_slots} of {self.limits.slots} slots free. "
                f"Start the router with --max-batch-size {self.limits.slots}"
            )
        ids = [request.id for request in requests]
        ids += [entry.request.id for batch in self._batches.values() for entry in batch.entries]
        if batch_id in self._batches or len(set(ids)) < len(ids):
            raise LimitError(f"Batch {batch_id} repeats a batch or request id that is in use")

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
        self, batch_id: int, advance: Callable[[list[Sequence]], None], started: int, run_ahead: bool
    ) -> Step:
        entries, sampled_ns = self._batches[batch_id].entries, self.counters.sampling_ns
        refusals = self._admit(entries)
        self._drop(batch_id, {request.id for request, _ in refusals})
        sequences = [entry.sequence for entry in entries if entry.sequence]
        waiting = perf_counter_ns()
        outcomes = self.device.between_calls(partial(self._advance, batch_id, sequences, advance, run_ahead))
        if run_ahead and (next_step := self._stepper.step_under_way):
            next_step.wait(_HEAD_START_SECONDS)
        reporting = perf_counter_ns()
        scored = _scored_pieces(sequences)
        generations = self._report(refusals, outcomes, alone=len(entries) == 1)
        if run_ahead:
            self._stepper.draw_ahead(self.capabilities.vocab_size)
        batch = self._batches.get(batch_id)
        live = batch.entries if batch else []
        now, sampling_ns = perf_counter_ns(), self.counters.sampling_ns - sampled_ns
        return Step(
            generations,
            self._describe(batch_id) if live else None,
            forward_ns=reporting - waiting - sampling_ns,
            decode_ns=sampling_ns + now - reporting,
            total_ns=now - started,
            waiting=tuple(
                entry.request.id for entry in live if not (entry.sequence and entry.sequence.output)
            ),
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
            outcomes = [
                (each, outcome) for each in sequences for outcome in self._stepper.take_outcomes(each)
            ]
            self._drop(batch_id, {sequence.request.id for sequence in sequences if not sequence.is_running})
            if run_ahead:
                self._stepper.start_step(sequences, ahead=True)
        return outcomes

    def _report(
        self,
        refusals: list[tuple[Request, RequestError]],
        outcomes: list[tuple[Sequence, Outcome]],
        alone: bool,
    ) -> list[Generation]:
        """A request's error fails the call only if it is `alone`, since a router would fail them all."""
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

    def _drop(self, batch_id: int, request_ids: set[int]) -> None:
        batch = self._batches.get(batch_id)
        if batch and (request_ids or not batch.entries):
            self._keep(batch_id, set(self._describe(batch_id).request_ids) - request_ids)

    def _keep(self, batch_id: int, request_ids: Collection[int]) -> None:
        """Free the batch's other slots. A batch with no request left ceases to exist."""
        batch = self._batches.get(batch_id)
        if batch is None:
            return
        for entry in batch.entries:
            if entry.request.id not in request_ids:
                if entry.admitting:
                    entry.admitting.cancel()
                if entry.sequence:
                    self._stepper.leave(entry.sequence)
        batch.entries = [entry for entry in batch.entries if entry.request.id in request_ids]
        if not batch.entries:
            del self._batches[batch_id]

    def _describe(self, batch_id: int) -> CachedBatch:
        batch = self._batches.get(batch_id)
        ids = tuple(entry.request.id for entry in batch.entries) if batch else ()
        return CachedBatch(batch_id, ids, len(ids) * self.limits.max_total_tokens)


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
