"""The steps of the sequences that a call names. All of this runs on the device's thread."""

import sys
import time
from collections import abc
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from time import perf_counter_ns

from shard.backends.base import Logits, Rows
from shard.backends.pool import FORWARD_TOKENS
from shard.backends.shortlists import Shortlists
from shard.engine.cache import Cache
from shard.engine.device import Call
from shard.engine.runner import Result, Runner
from shard.engine.scheduler import Features, Work, following_step, in_turn, schedule_prompts, schedule_step
from shard.engine.sequence import Sequence
from shard.sampling.batch import Noise
from shard.sampling.choose import choose
from shard.types import LogitsError

# While no stream waits for a token, chunks only let requests join and leave, so they may be longer.
_IDLE_CHUNKS = 8
# After so long without any forward, whoever holds the blocks that a call waits for is not being decoded.
STALLED_SECONDS = 1.0


@dataclass
class Counters:
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    sampling_ns: int = 0
    forwards: int = 0
    listed_rows: int = 0  # settled from a device's shortlist
    fetched_rows: int = 0  # that their shortlist could not settle


@dataclass
class _Started:
    work: Work
    call: Call[Result]
    noise: Noise | None = None


class Stepper:
    def __init__(self, runner: Runner, cache: Cache, features: Features) -> None:
        self.counters = Counters()
        self._runner, self._cache, self._features = runner, cache, features
        self._most = FORWARD_TOKENS if runner.is_paged else sys.maxsize  # prompt tokens in one forward
        self._carried = min(features.chunk_tokens, self._most) if runner.is_paged else 0  # by a step
        self._paused: _Started | None = None  # a step that has not been committed
        self._is_turn_of_nearest = False
        self._last_commit = time.monotonic()

    @property
    def defers_prompts(self) -> bool:
        """Whether a new prompt waits to go with a step, so that it stops no stream for a call of its own."""
        return bool(self._carried) and any(sequence.is_stepping for sequence in self._cache.running)

    def join(self, sequences: list[Sequence]) -> None:
        """A Prefill: compute the new prompts or, with chunking, those that one chunk can finish."""
        if self._paused and not any(span.is_step for span in self._paused.work.values()):
            self._finish()  # its logits would not outlive those of other prompts
        self._cache.acquire(sequences)
        self._compute_prompts(sequences, self._budget(), may_cut=False)

    def advance(self, sequences: list[Sequence]) -> None:
        """A Decode: a token or more for each sequence that is past its prompt, and a chunk of the prompts."""
        self._cache.acquire(sequences)
        forwards, started = self.counters.forwards, self._paused.work if self._paused else ()
        # If lookahead has started their step, those that have just joined wait for the next.
        if not any(sequence in started or sequence.outcomes for sequence in sequences):
            self.start(sequences, ahead=False)
        step = self._finish()
        if prompts := [each for each in sequences if each.is_running and not each.is_stepping]:
            self._after_step(prompts, step)
        if self.counters.forwards == forwards and time.monotonic() - self._last_commit >= STALLED_SECONDS:
            self._cache.put_last([each for each in self._cache.running if each not in sequences])

    def start(self, sequences: list[Sequence], ahead: bool) -> None:
        """A step, with as much of the prompts as it may carry."""
        self._finish()  # of another batch: its logits would not outlive this one
        cache = self._cache
        cache.admit()
        stepping = [each for each in sequences if each.is_stepping]
        prompts = [each for each in sequences if each.is_running and not each.is_stepping]
        preemptions, work = cache.preemptions, schedule_step(stepping, cache, self._features.drafts)
        if work and prompts and self._carried:
            self._is_turn_of_nearest = not self._is_turn_of_nearest
            order = takewhile(
                lambda each: not each.is_scoring, in_turn(prompts, cache, self._is_turn_of_nearest)
            )
            work |= schedule_prompts(order, cache, self._carried, self._most, may_cut=True)
        if work := self._resident(work, preemptions):
            self._paused = self._run(work, ahead)

    @property
    def step_under_way(self) -> Call[Result] | None:
        return self._paused.call if self._paused else None

    def prepare(self, vocab_size: int) -> None:
        """Do what need not wait for the step under way. Another thread does this while the device works."""
        if not (started := self._paused):
            return
        samplers = [sequence.sampler for sequence, span in started.work.items() if span.wanted]
        if self._runner.may_shortlist and any(sampler.rule.is_random for sampler in samplers):
            started.noise = Noise.of(samplers, vocab_size)
        if expect := self._runner.expect:
            is_everyone = len(samplers) >= len(self._cache.running) - self._cache.waiting
            if (
                is_everyone
                and not self._features.drafts
                and (spans := following_step(started.work, self._cache))
            ):
                expect(spans)

    def leave(self, sequence: Sequence) -> None:
        """Free the sequence's slot and blocks, if it has any. This may be called from another thread."""
        if sequence in self._cache.running:
            self._cache.release(sequence)
            self._runner.release(sequence.slot)
        if self._paused and not any(map(self._cache.is_resident, self._paused.work)):
            self._paused = None

    def _budget(self) -> int:
        has_streams = any(sequence.is_stepping for sequence in self._cache.running)
        return self._features.chunk_tokens * (1 if has_streams else _IDLE_CHUNKS) or sys.maxsize

    def _after_step(self, prompts: list[Sequence], step: Work) -> None:
        """What of the budget no step can carry."""
        budget = self._budget()
        if not (self._carried and any(span.is_step for span in step.values())):
            # The nearest prompt and the oldest lead by turns: a short one is quick, and no long one starves.
            self._is_turn_of_nearest = not self._is_turn_of_nearest
        elif scored := [each for each in prompts if each.is_scoring]:
            prompts = scored
            budget -= sum(len(span.tokens) for span in step.values() if not span.is_step)
        else:
            budget = self._features.chunk_tokens - self._carried
        self._compute_prompts(prompts, budget, may_cut=True)

    def _compute_prompts(self, prompts: list[Sequence], budget: int, may_cut: bool) -> None:
        cache = self._cache
        while budget > 0 and (prompts := [each for each in prompts if each.is_running and not each.outcomes]):
            cache.admit()
            order, preemptions = (
                in_turn(prompts, cache, may_cut and self._is_turn_of_nearest),
                cache.preemptions,
            )
            work = self._resident(schedule_prompts(order, cache, budget, self._most, may_cut), preemptions)
            if not work:
                return
            self._commit(self._run(work))
            budget -= sum(len(span.tokens) for span in work.values())

    def _resident(self, work: Work, preemptions: int) -> Work:
        """Without those whose blocks have gone to one that was scheduled after them."""
        if self._cache.preemptions == preemptions:
            return work
        return {sequence: span for sequence, span in work.items() if self._cache.is_resident(sequence)}

    def _run(self, work: Work, ahead: bool = False) -> _Started:
        """Every forward is scheduled, run and committed. Lookahead pauses a step before its commit."""
        return _Started(work, self._runner.start(work, ahead))

    def _finish(self) -> Work:
        if not (started := self._paused):
            return {}
        started.call.result()  # a failure stays for as long as its sequences do
        self._paused = None
        self._commit(started)
        return started.work

    def _commit(self, started: _Started) -> None:
        """Each sequence's first row is sampled, and then the next for as long as its drafts prove right."""
        result, work = started.call.result(), started.work
        began, rows, accepted = perf_counter_ns(), self._first_rows(work, result), 0
        while rows:
            samplers = {row: sequence.sampler for row, sequence in rows.items()}
            read = partial(self._read, result.logits, len(rows))
            noise, is_only_round = None if accepted else started.noise, not self._features.drafts
            for row, outcome in choose(result.logits, samplers, read, noise, is_only_round).items():
                rows[row].accept(outcome)
            rows = {
                row + 1: each
                for row, each in rows.items()
                if work[each].wanted > 1
                and self._verify(each, work[each].tokens[1 - work[each].wanted :], accepted)
            }
            accepted += 1
        for sequence in work:
            if sequence in self._cache.running and not sequence.has_failed:
                self._cache.settle(sequence)
        self.counters.sampling_ns += perf_counter_ns() - began
        self.counters.forwards, self._last_commit = self.counters.forwards + 1, time.monotonic()

    def _first_rows(self, work: Work, result: Result) -> dict[int, Sequence]:
        """Notes the progress, and gives the first row of each sequence that is still here."""
        rows, row = {}, 0
        for sequence, span in work.items():
            if not self._cache.is_resident(sequence):
                pass
            elif not span.is_step and span.slot in result.spoiled:
                sequence.accept(LogitsError.of_nan())
            else:
                drafts = span.wanted - 1 if span.is_step else 0  # which count once they are accepted
                sequence.computed += len(span.tokens) - drafts
                if sequence.scores and result.scores:
                    sequence.scores.add(*result.scores)
                if span.wanted:
                    rows[row] = sequence
            row += span.wanted
        return rows

    def _read(self, logits: Logits, wanted: int, rows: list[int]) -> abc.Iterable[Rows]:
        """Whole `rows`, which are those of the `wanted` that no shortlist has settled."""
        if isinstance(logits, Shortlists):
            self.counters.listed_rows += wanted - len(rows)
            self.counters.fetched_rows += len(rows)
        return self._runner.rows(logits, rows)

    def _verify(self, sequence: Sequence, drafts: abc.Sequence[int], accepted: int) -> bool:
        """Whether the newest token is the next draft. The sampler chose it, so drafts change no output."""
        if accepted < len(drafts) and sequence.is_running and sequence.output[-1] == drafts[accepted]:
            sequence.computed += 1
            return True
        self.counters.drafted_tokens += len(drafts)
        self.counters.accepted_tokens += accepted
        sequence.end_drafts(accepted)
        return False
