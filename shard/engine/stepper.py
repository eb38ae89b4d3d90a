"""One step of the sequences that a call names: schedule, run, post-process, all on the device's thread."""

import sys
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import NamedTuple

from shard.backends.base import ForwardSpan
from shard.backends.columns import Columns
from shard.backends.logits import Logits
from shard.backends.shortlists import Shortlists
from shard.engine.device import Call
from shard.engine.drafts import Drafter, NgramDrafter
from shard.engine.features import Features
from shard.engine.runner import Runner
from shard.engine.scheduler import nearest_first, schedule_prompts, schedule_step
from shard.engine.sequence import Sequence
from shard.engine.slots import Prefix, Slots
from shard.sampling.batch import Noise, choose_listed
from shard.sampling.sampler import Choice
from shard.sampling.shortlist import shortlists
from shard.types import RequestError

# While no stream waits for a token, chunks only let requests join and leave, so they may be longer.
_IDLE_CHUNKS = 8

Outcome = Choice | RequestError


@dataclass
class Counters:
    prompt_tokens: int = 0
    reused_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    sampling_ns: int = 0
    listed_rows: int = 0  # settled from a device's shortlist
    fetched_rows: int = 0  # that their shortlist could not settle


@dataclass
class _State:
    drafter: Drafter | None
    awaited: Prefix | None  # the start of its prompt, which another sequence is about to compute
    outcomes: list[Outcome] = field(default_factory=list)  # chosen, and not yet sent


class _Pending(NamedTuple):
    call: Call[Logits]
    sequences: list[Sequence]
    spans: list[ForwardSpan]
    noise: Noise | None = None


class Stepper:
    def __init__(self, runner: Runner, slot_count: int, features: Features) -> None:
        self.counters = Counters()
        self._runner = runner
        self._features = features
        self._slots = Slots(slot_count)
        self._states: dict[Sequence, _State] = {}
        self._pending: _Pending | None = None  # the step that has started, and has not been sampled
        self._is_turn_of_nearest = False

    @property
    def step_under_way(self) -> Call[Logits] | None:
        return self._pending.call if self._pending else None

    def join(self, sequences: list[Sequence]) -> None:
        """A Prefill: compute the new prompts or, with chunking, those that one chunk can finish."""
        self._place(sequences)
        self._compute_prompts(sequences, may_cut=False)

    def step(self, sequences: list[Sequence]) -> None:
        """A Decode: a token or more for each sequence that is past its prompt, and a chunk of the prompts."""
        self._place(sequences)
        if not self._is_ahead(sequences):
            self.start_step(sequences, ahead=False)
        self._finish_step()
        if waiting := [sequence for sequence in sequences if not sequence.output]:
            self._stop_awaiting_others_than(waiting)
            self._compute_prompts(self._in_turn(waiting), may_cut=True)

    def start_step(self, sequences: list[Sequence], ahead: bool) -> None:
        self._finish_step()  # of another batch: its logits would not outlive this one
        stepping = [sequence for sequence in sequences if sequence.output and sequence.is_running]
        if not stepping:
            return
        if self._features.drafts:
            for sequence in stepping:
                self._draft(sequence)
        spans = schedule_step(stepping)
        for sequence in stepping:
            sequence.computed += 1  # a draft counts once it has been accepted
        asks = [sequence.sampler.ask for sequence in stepping]
        self._pending = _Pending(self._runner.step(spans, asks, ahead), stepping, spans)

    def draw_ahead(self, vocab_size: int) -> None:
        """Draw the random numbers of the step under way. Another thread does this while the device works."""
        if self._pending and self._runner.may_shortlist:
            samplers = [sequence.sampler for sequence in self._pending.sequences]
            if any(sampler.rule.is_random for sampler in samplers):
                self._pending = self._pending._replace(noise=Noise.of(samplers, vocab_size))

    def take_outcomes(self, sequence: Sequence) -> list[Outcome]:
        state = self._states[sequence]
        outcomes, state.outcomes = state.outcomes, []
        return outcomes

    def leave(self, sequence: Sequence) -> None:
        """Free the sequence's slot, if it has one. This may be called from another thread."""
        if self._states.pop(sequence, None) is None:
            return
        keep = self._features.prefix_caching and not sequence.has_failed
        self._slots.release(sequence.slot, keep)
        if not keep:
            self._runner.release(sequence.slot)
        if self._pending and not any(each in self._states for each in self._pending.sequences):
            self._pending = None
        for state in self._states.values():
            if state.awaited and state.awaited.slot == sequence.slot:
                state.awaited = None

    def _place(self, sequences: list[Sequence]) -> None:
        new = [sequence for sequence in sequences if sequence not in self._states]
        reuses = self._features.prefix_caching
        if reuses and len(new) > 1:  # or one of them might evict the prefix of another
            new.sort(key=lambda sequence: -self._slots.longest_held(sequence))
        for sequence in new:
            slot, reused, coming = self._slots.acquire(sequence, reuses and not sequence.is_scored)
            sequence.slot = slot
            self._states[sequence] = _State(NgramDrafter() if self._features.drafts else None, coming)
            self.counters.prompt_tokens += len(sequence.prompt)
            self._reuse(sequence, reused)

    def _reuse(self, sequence: Sequence, prefix: Prefix) -> None:
        self.counters.reused_tokens += prefix.length - sequence.reused
        sequence.computed = sequence.reused = prefix.length
        if prefix.slot != sequence.slot:
            self._runner.copy(prefix.slot, sequence.slot, prefix.length)

    def _is_ahead(self, sequences: list[Sequence]) -> bool:
        """Whether lookahead has started their step. Those that have just joined then wait for the next."""
        started = set(self._pending.sequences) if self._pending else ()
        return any(sequence in started or self._states[sequence].outcomes for sequence in sequences)

    def _draft(self, sequence: Sequence) -> None:
        if drafter := self._states[sequence].drafter:
            limit = min(self._features.drafts, sequence.tokens_left - 1)
            sequence.drafts = drafter.propose(sequence.tokens, limit)

    def _finish_step(self) -> None:
        if pending := self._pending:
            logits = pending.call.result()  # a failure stays pending for as long as its sequences do
            self._pending = None
            self._choose(logits, pending.sequences, pending.spans, pending.noise)

    def _stop_awaiting_others_than(self, sequences: list[Sequence]) -> None:
        """A prefix is worth waiting for only if this call is computing it."""
        slots = {sequence.slot for sequence in sequences if not sequence.output}
        self._copy_awaited(sequences)
        for sequence in sequences:
            state = self._states[sequence]
            if state.awaited and state.awaited.slot not in slots:
                state.awaited = None

    def _copy_awaited(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            state = self._states[sequence]
            if state.awaited and self._slots.holder(state.awaited.slot).computed >= state.awaited.length:
                prefix, state.awaited = state.awaited, None
                self._reuse(sequence, prefix)

    def _in_turn(self, waiting: list[Sequence]) -> list[Sequence]:
        """The nearest prompt and the oldest lead by turns: a short one is quick, and no long one starves."""
        self._is_turn_of_nearest = not self._is_turn_of_nearest
        if not self._is_turn_of_nearest:
            return waiting
        awaited = {each.slot: prefix for each in waiting if (prefix := self._states[each].awaited)}
        return nearest_first(waiting, awaited)

    def _compute_prompts(self, sequences: list[Sequence], may_cut: bool) -> None:
        budget = self._features.chunk_tokens
        if not budget:
            budget, may_cut = sys.maxsize, False
            self._stop_awaiting_others_than(sequences)
        elif not any(sequence.output for sequence in self._states):
            budget *= _IDLE_CHUNKS
        prompts = [sequence for sequence in sequences if sequence.computed < len(sequence.prompt)]
        while spans := schedule_prompts([s for s in prompts if not self._states[s].awaited], budget, may_cut):
            by_slot = {sequence.slot: sequence for sequence in prompts}
            self._run_prompts([by_slot[span.slot] for span in spans], spans)
            self._copy_awaited(prompts)
            budget -= sum(len(span.tokens) for span in spans)

    def _run_prompts(self, sequences: list[Sequence], spans: list[ForwardSpan]) -> None:
        first = sequences[0]
        if first.is_scored and first.scores:
            top_n = min(first.request.prefill_top_tokens, first.request.top_n_tokens)
            logprobs, likeliest, logits = self._runner.score(spans[0], first.prompt, top_n)
            first.scores.add(logprobs, likeliest)
            is_finished = first.computed + len(spans[0].tokens) == len(first.prompt)
            spans = [spans[0]._replace(wanted=int(is_finished))]
        else:
            logits = self._runner.prompts(spans)
        for sequence, span in zip(sequences, spans, strict=True):
            sequence.computed += len(span.tokens)
        self._choose(logits, sequences, spans)

    def _choose(
        self, logits: Logits, sequences: list[Sequence], spans: list[ForwardSpan], noise: Noise | None = None
    ) -> None:
        """Sample each sequence's first row, and the next one for as long as its drafts prove right."""
        started, rows, row = perf_counter_ns(), {}, 0
        for sequence, span in zip(sequences, spans, strict=True):
            if span.wanted and sequence in self._states:
                rows[row] = sequence
            row += span.wanted
        accepted = 0
        while rows:
            for row, outcome in self._advance(logits, rows, None if accepted else noise):
                self._states[rows[row]].outcomes.append(outcome)
            rows = {
                row + 1: each for row, each in rows.items() if each.drafts and self._verify(each, accepted)
            }
            accepted += 1
        self.counters.sampling_ns += perf_counter_ns() - started

    def _advance(
        self, logits: Logits, rows: dict[int, Sequence], noise: Noise | None
    ) -> list[tuple[int, Outcome]]:
        samplers = {row: sequence.sampler for row, sequence in rows.items()}
        if isinstance(logits, Columns) and not self._features.drafts:
            return [(row, rows[row].advance(offer)) for row, offer in shortlists(logits, samplers).items()]
        outcomes: list[tuple[int, Outcome]] = []
        left = list(rows)
        if isinstance(logits, Shortlists):
            choices = choose_listed(logits, samplers, noise)
            outcomes += [(row, rows[row].accept(choice)) for row, choice in choices.items()]
            left = [row for row in rows if row not in choices]
            self.counters.listed_rows += len(choices)
            self.counters.fetched_rows += len(left)
        wholes = self._runner.rows(logits, left)
        return outcomes + [(row, rows[row].advance(whole)) for row, whole in zip(left, wholes, strict=True)]

    def _verify(self, sequence: Sequence, accepted: int) -> bool:
        """Whether the newest token is the next draft. The sampler chose it, so drafts change no output."""
        drafts = sequence.drafts
        if accepted < len(drafts) and sequence.is_running and sequence.output[-1] == drafts[accepted]:
            sequence.computed += 1
            return True
        self.counters.drafted_tokens += len(drafts)
        self.counters.accepted_tokens += accepted
        sequence.drafts = ()
        if drafter := self._states[sequence].drafter:
            drafter.record(accepted)
        return False
