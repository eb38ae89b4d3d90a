"""The steps of the sequences that a call names. All of this runs on the device's thread."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns

from shard.backends.base import ForwardSpan, Logits, Rows
from shard.backends.shortlists import Shortlists
from shard.engine.cache import Cache
from shard.engine.device import Call
from shard.engine.runner import Result, Runner
from shard.engine.scheduler import Features, nearest_first, schedule_prompts, schedule_step
from shard.engine.sequence import Sequence
from shard.sampling.batch import Noise
from shard.sampling.choose import choose

# While no stream waits for a token, chunks only let requests join and leave, so they may be longer.
_IDLE_CHUNKS = 8

Work = dict[Sequence, ForwardSpan]


@dataclass
class Counters:
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    sampling_ns: int = 0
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
        self._paused: _Started | None = None  # a step that has not been committed
        self._is_turn_of_nearest = False

    def _run(self, work: Work, ahead: bool = False) -> _Started:
        """Every forward is scheduled, run and committed. Lookahead pauses a step before its commit."""
        return _Started(work, self._runner.start(work, ahead))

    def _commit(self, started: _Started) -> None:
        """Each sequence's first row is sampled, and then the next for as long as its drafts prove right."""
        result = started.call.result()

        began, rows, accepted = perf_counter_ns(), self._first_rows(started.work, result), 0
        while rows:
            samplers = {row: sequence.sampler for row, sequence in rows.items()}
            read = partial(self._read, result.logits, len(rows))
            noise, is_only_round = None if accepted else started.noise, not self._features.drafts
            for row, outcome in choose(result.logits, samplers, read, noise, is_only_round).items():
                rows[row].accept(outcome)
            rows = {
                row + 1: each for row, each in rows.items() if each.drafts and self._verify(each, accepted)
            }
            accepted += 1
        self.counters.sampling_ns += perf_counter_ns() - began

    def join(self, sequences: list[Sequence]) -> None:
        """A Prefill: compute the new prompts or, with chunking, those that one chunk can finish."""
        self._cache.acquire(sequences)
        self._compute_prompts(sequences, may_cut=False)

    def advance(self, sequences: list[Sequence]) -> None:
        """A Decode: a token or more for each sequence that is past its prompt, and a chunk of the prompts."""
        self._cache.acquire(sequences)
        started = self._paused.work if self._paused else ()
        # If lookahead has started their step, those that have just joined wait for the next.
        if not any(sequence in started or sequence.outcomes for sequence in sequences):
            self.start(sequences, ahead=False)
        self._finish()
        if waiting := [sequence for sequence in sequences if not sequence.output]:
            self._cache.stop_awaiting_others_than(waiting)
            # The nearest prompt and the oldest lead by turns: a short one is quick, and no long one starves.
            self._is_turn_of_nearest = not self._is_turn_of_nearest
            self._compute_prompts(
                nearest_first(waiting) if self._is_turn_of_nearest else waiting, may_cut=True
            )

    def start(self, sequences: list[Sequence], ahead: bool) -> None:
        self._finish()  # of another batch: its logits would not outlive this one
        stepping = [sequence for sequence in sequences if sequence.output and sequence.is_running]
        for sequence in stepping if self._features.drafts else ():
            sequence.draft(self._features.drafts)
        if stepping:
            self._paused = self._run(schedule_step(stepping), ahead)
            for sequence in stepping:
                sequence.computed += 1  # a draft counts once it has been accepted

    @property
    def step_under_way(self) -> Call[Result] | None:
        return self._paused.call if self._paused else None

    def draw_ahead(self, vocab_size: int) -> None:
        """Draw the random numbers of the step under way. Another thread does this while the device works."""
        if self._paused and self._runner.may_shortlist:
            samplers = [sequence.sampler for sequence in self._paused.work]
            if any(sampler.rule.is_random for sampler in samplers):
                self._paused.noise = Noise.of(samplers, vocab_size)

    def leave(self, sequence: Sequence) -> None:
        """Free the sequence's slot, if it has one. This may be called from another thread."""
        self._cache.release(sequence)
        if self._paused and not any(map(self._cache.holds, self._paused.work)):
            self._paused = None

    def _finish(self) -> None:
        if started := self._paused:
            started.call.result()  # a failure stays for as long as its sequences do
            self._paused = None
            self._commit(started)

    def _compute_prompts(self, sequences: list[Sequence], may_cut: bool) -> None:
        budget = self._features.chunk_tokens
        if not budget:
            budget, may_cut = sys.maxsize, False
            self._cache.stop_awaiting_others_than(sequences)
        elif not any(sequence.output for sequence in self._cache.running):
            budget *= _IDLE_CHUNKS
        prompts = [sequence for sequence in sequences if sequence.computed < len(sequence.prompt)]
        while work := schedule_prompts(prompts, budget, may_cut):
            self._commit(self._run(work))
            self._cache.copy_awaited(prompts)
            budget -= sum(len(span.tokens) for span in work.values())

    def _first_rows(self, work: Work, result: Result) -> dict[int, Sequence]:
        """Notes the progress of prompts, and gives the first row of each sequence that is still here."""
        rows, row = {}, 0
        for sequence, span in work.items():
            if not span.is_step:
                sequence.computed += len(span.tokens)
                if sequence.scores and result.scores:
                    sequence.scores.add(*result.scores)
            if span.wanted and self._cache.holds(sequence):
                rows[row] = sequence
            row += span.wanted
        return rows

    def _read(self, logits: Logits, wanted: int, rows: list[int]) -> Iterable[Rows]:
        """Whole `rows`, which are those of the `wanted` that no shortlist has settled."""
        if isinstance(logits, Shortlists):
            self.counters.listed_rows += wanted - len(rows)
            self.counters.fetched_rows += len(rows)
        return self._runner.rows(logits, rows)

    def _verify(self, sequence: Sequence, accepted: int) -> bool:
        """Whether the newest token is the next draft. The sampler chose it, so drafts change no output."""
        drafts = sequence.drafts
        if accepted < len(drafts) and sequence.is_running and sequence.output[-1] == drafts[accepted]:
            sequence.computed += 1
            return True
        self.counters.drafted_tokens += len(drafts)
        self.counters.accepted_tokens += accepted
        sequence.end_drafts(accepted)
        return False
