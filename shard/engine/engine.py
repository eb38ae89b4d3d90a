"""Batches and slots: prefill, decode, filter and clear."""

import heapq
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns

import numpy as np
from loguru import logger

from shard.backends.base import Backend, Rows, Span
from shard.backends.columns import Columns
from shard.engine.admission import Admission
from shard.engine.device import Call, Device
from shard.engine.sequence import Sequence, cut_short
from shard.sampling.sampler import Choice, logprobs_of
from shard.sampling.shortlist import shortlists
from shard.types import CachedBatch, CapacityError, Generation, Request, RequestError, Step, UnknownBatchError

# A forward begins with Python, which building the reply would hold up by competing for the interpreter.
_HEAD_START_SECONDS = 1e-3

_Outcome = tuple[Sequence, Choice | RequestError]


@dataclass(eq=False)
class _Row:
    """A sequence in its slot. `pending` is the forward that holds its next logits, and where."""

    sequence: Sequence
    slot: int
    pending: tuple[Call[Rows], int] | None = None


class Engine:
    """With `lookahead`, the next forward starts as soon as its tokens are chosen.

    Only the forward runs ahead. Sampling waits for the router's Decode, so nothing is ever undone.
    """

    def __init__(self, backend: Backend, device: Device, admission: Admission, lookahead: bool) -> None:
        self.capabilities = backend.capabilities
        self.limits = admission.limits
        self.device = device
        self._backend = backend
        self._admission = admission
        self._lookahead = lookahead
        self._free = list(range(self.limits.slots))  # a heap, so that live slots stay close together
        self._batches: dict[int, list[_Row]] = {}
        self._lock = threading.Lock()

    @property
    def free_slots(self) -> int:
        return len(self._free)

    def prefill(self, batch_id: int, requests: list[Request]) -> Step:
        started = perf_counter_ns()
        with self._lock:
            self._check_room(batch_id, requests)
            sequences, refusals = self._admit(requests)
            rows = [_Row(sequence, heapq.heappop(self._free)) for sequence in sequences]
            # Beside a running batch the newcomers wait, and join that batch's next forward.
            run_ahead = self._lookahead and not self._batches
            self._batches[batch_id] = rows
            try:
                self._start_prefill(rows)
                step = self._step(batch_id, rows, started, alone=len(requests) == 1, run_ahead=run_ahead)
            except BaseException:
                self._keep(batch_id, ())
                raise
            return step._replace(generations=refusals + step.generations)

    def decode(self, batches: list[CachedBatch]) -> Step:
        started = perf_counter_ns()
        with self._lock:
            unknown = [batch.id for batch in batches if batch.id not in self._batches]
            if unknown or not batches:
                raise UnknownBatchError(f"The shard holds no batch with the ids {unknown}")
            for batch in batches:
                self._keep(batch.id, set(batch.request_ids))
            rows = [row for batch in batches for row in self._batches.pop(batch.id, [])]
            self._batches[batches[0].id] = rows
            if not any(row.pending for row in rows):
                self._start_decode(rows)
            return self._step(batches[0].id, rows, started, alone=len(rows) == 1, run_ahead=self._lookahead)

    def filter(self, batch_id: int, request_ids: Iterable[int]) -> CachedBatch:
        with self._lock:
            self._keep(batch_id, set(request_ids))
            return self._describe(batch_id)

    def clear(self, batch_id: int | None) -> None:
        with self._lock:
            for cleared in list(self._batches) if batch_id is None else [batch_id]:
                self._keep(cleared, ())

    def _check_room(self, batch_id: int, requests: list[Request]) -> None:
        if len(requests) > len(self._free):
            raise CapacityError(
                f"{len(requests)} requests arrived with {len(self._free)} of {self.limits.slots} slots free. "
                f"Start the router with --max-batch-size {self.limits.slots}"
            )
        ids = [request.id for request in requests]
        ids += [row.sequence.request.id for rows in self._batches.values() for row in rows]
        if batch_id in self._batches or len(set(ids)) < len(ids):
            raise RequestError(f"Batch {batch_id} repeats a batch or request id that is in use")

    def _admit(self, requests: list[Request]) -> tuple[list[Sequence], list[Generation]]:
        sequences, refusals = [], []
        for request in requests:
            try:
                sequences.append(self._admission.admit(request))
            except RequestError as error:
                if len(requests) == 1:
                    raise
                logger.warning("Request {} was refused: {}", request.id, error)
                refusals.append(cut_short(request, self._admission.vocabulary, error))
        return sequences, refusals

    def _start_prefill(self, rows: list[_Row]) -> None:
        plain = [row for row in rows if not row.sequence.request.prefill_logprobs]
        if plain:
            spans = [Span(row.slot, 0, row.sequence.prompt) for row in plain]
            _assign(plain, self.device.submit("prefill", partial(self._backend.prefill, spans), len(spans)))
        for row in rows:
            if row.pending is None:
                _assign([row], self.device.submit("prefill", partial(self._score, row)))

    def _score(self, row: _Row) -> Rows:
        """Prefill one prompt, keeping its logprobs and only the last of its logits."""
        prompt = row.sequence.prompt
        logprobs: list[float] = []
        with np.errstate(all="ignore"):
            for piece in self._backend.score(Span(row.slot, 0, prompt)):
                logprobs += logprobs_of(piece, prompt[len(logprobs) + 1 :])
        row.sequence.prompt_logprobs = logprobs
        return piece[-1:].copy()

    def _start_decode(self, rows: list[_Row]) -> None:
        if rows:
            spans = [Span(row.slot, row.sequence.next_position, row.sequence.output[-1:]) for row in rows]
            _assign(rows, self.device.submit("decode", partial(self._backend.decode, spans)))

    def _step(self, batch_id: int, rows: list[_Row], started: int, *, alone: bool, run_ahead: bool) -> Step:
        """Give a token to each row that has logits coming. A row that has just joined has none yet."""
        waiting = perf_counter_ns()
        sampling_ns, outcomes = self.device.between_calls(partial(self._advance, batch_id, rows, run_ahead))
        live = self._batches.get(batch_id)
        if live and live[0].pending:
            live[0].pending[0].wait(_HEAD_START_SECONDS)
        reporting = perf_counter_ns()
        generations = []
        with np.errstate(all="ignore"):
            for sequence, outcome in outcomes:
                if isinstance(outcome, Choice):
                    generations.append(sequence.report(outcome))
                elif alone:
                    raise outcome
                else:
                    logger.warning("Request {} was cut short: {}", sequence.request.id, outcome)
                    generations.append(sequence.cut_short(outcome))
        now = perf_counter_ns()
        batch = self._describe(batch_id) if live else None
        forward_ns, decode_ns = reporting - waiting - sampling_ns, sampling_ns + now - reporting
        return Step(generations, batch, forward_ns, decode_ns, now - started)

    def _advance(self, batch_id: int, rows: list[_Row], run_ahead: bool) -> tuple[int, list[_Outcome]]:
        """All that lies between two forwards, and its time. On the device's thread, it needs no wake-up."""
        sampling = perf_counter_ns()
        forwards: dict[Call[Rows], dict[int, Sequence]] = {}
        for row in rows:
            if row.pending:
                (call, index), row.pending = row.pending, None
                forwards.setdefault(call, {})[index] = row.sequence
        with np.errstate(all="ignore"):
            outcomes = [
                each for call, sequences in forwards.items() for each in _choose(call.result(), sequences)
            ]
        live = self._keep(batch_id, {row.sequence.request.id for row in rows if row.sequence.is_running})
        if run_ahead:
            self._start_decode(live)
        return perf_counter_ns() - sampling, outcomes

    def _keep(self, batch_id: int, request_ids: Collection[int]) -> list[_Row]:
        """Free the batch's other slots. A batch with no request left ceases to exist."""
        kept = []
        for row in self._batches.pop(batch_id, []):
            if row.sequence.request.id in request_ids:
                kept.append(row)
            else:
                # The device takes calls in order, so this precedes the slot's next prefill.
                self.device.submit("release", partial(self._backend.release, row.slot))
                heapq.heappush(self._free, row.slot)
        if kept:
            self._batches[batch_id] = kept
        return kept

    def _describe(self, batch_id: int) -> CachedBatch:
        ids = tuple(row.sequence.request.id for row in self._batches.get(batch_id, []))
        return CachedBatch(batch_id, ids, len(ids) * self.limits.max_total_tokens)


def _choose(logits: Rows, sequences: dict[int, Sequence]) -> list[_Outcome]:
    samplers = {index: sequence.sampler for index, sequence in sequences.items()}
    offered = shortlists(logits, samplers) if isinstance(logits, Columns) else logits
    return [(sequence, sequence.advance(offered[index])) for index, sequence in sequences.items()]


def _assign(rows: list[_Row], call: Call[Rows]) -> None:
    for index, row in enumerate(rows):
        row.pending = call, index
