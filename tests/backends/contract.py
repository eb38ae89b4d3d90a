"""The one suite that every back end passes, with transformers as the oracle.

Subclass `BackendContract` and supply two fixtures: `model_dir`, and `backend` with 4 slots, prompts of up to
32 tokens, 64 positions, float32 and prompt logits. The tests can share one back end.
A back end that has `forward` and a pool also subclasses `ForwardContract`, with the same fixtures.
"""

import random

import numpy as np
import pytest

from shard.backends.base import SCORED_ROWS, ForwardSpan, Span
from shard.backends.by_slot import BySlot
from tests.support.backends import five_methods
from tests.support.models import oracle

SLOTS, MAX_PROMPT, SLOT_LENGTH = 4, 32, 64
TOLERANCE = 5e-4  # on logits, so that logprobs are within 1e-3


class Driver:
    """Feeds a back end random tokens and compares every row that comes back with the oracle's."""

    def __init__(self, backend, model_dir, tolerance=TOLERANCE):
        self.backend = BySlot(backend) if backend.capabilities.appends else backend
        self.whole = five_methods(self.backend)
        self.folder, self.oracle = model_dir, oracle(model_dir)
        self.tolerance = tolerance
        self.random = random.Random(0)
        self.held = {}  # slot -> tokens written
        self._shared = {}  # slot -> those of them that another may read
        self._unchecked = []  # (tokens, logits after the last of them)

    def tokens(self, count):
        return [self.random.randrange(self.backend.capabilities.vocab_size) for _ in range(count)]

    def prefill(self, lengths):
        """`lengths` maps slots to prompt lengths."""
        spans = [Span(slot, 0, self.tokens(length)) for slot, length in lengths.items()]
        return self._record(spans, self.whole.prefill(spans))

    def score(self, slot, length):
        tokens = self.held[slot] = self.tokens(length)
        pieces = list(self.whole.score(Span(slot, 0, list(tokens))))
        for piece in pieces:
            self._check_form(piece, len(piece))
        logits = np.concatenate(pieces)
        np.testing.assert_allclose(logits, self.oracle.logits(tokens), rtol=0, atol=self.tolerance)
        return pieces

    def decode(self, *slots, steps=1):
        for _ in range(steps):
            spans = [Span(slot, len(self.held[slot]), self.tokens(1)) for slot in slots]
            logits = self._record(spans, self.whole.decode(spans))
        return logits

    def piece(self, slot, count, wanted=1):
        """A span of a prompt that continues the slot, for `forward`."""
        return ForwardSpan(slot, len(self.held.get(slot, [])), self.tokens(count), wanted)

    def step(self, slot, drafts=0):
        return ForwardSpan(slot, len(self.held[slot]), self.tokens(1 + drafts), 1 + drafts, is_step=True)

    def forward(self, *spans):
        """Returns what the back end did, after reading all its rows."""
        logits = self.backend.forward(spans)
        rows = [logits[row] for row in range(len(logits))]
        assert len(rows) == sum(span.wanted for span in spans)
        if rows:
            self._check_form(rows, len(rows))
        for span in spans:
            held = self.held[span.slot] = [*self.held.get(span.slot, [])[: span.start], *span.tokens]
            for end in range(len(held) - span.wanted, len(held)):
                self._unchecked.append((held[: end + 1], rows.pop(0).copy()))
        return logits

    def share(self, source, target, length):
        """The target goes on from the source's full blocks among so many tokens."""
        shared = self.backend.share(source, target, length)
        self.held[target] = self.held[source][:shared]
        self._shared |= {target: shared, source: max(shared, self._shared.get(source, 0))}

    def rewind(self, slot, count=1):
        """To the start of a block, if that may be shared."""
        length = len(self.held[slot]) - count
        if length < self._shared.get(slot, 0):
            self._shared[slot] = length = length - length % self.backend.pool.block_size
        self.held[slot] = self.held[slot][:length]

    def release(self, slot):
        self.backend.release(slot)
        self.held.pop(slot, None)

    def verify(self):
        """One oracle pass over the longest history checks the rows of all its prefixes."""
        assert self._unchecked, "nothing was computed"
        rows = sorted(self._unchecked, key=lambda row: -len(row[0]))
        self._unchecked = []
        while rows:
            longest = rows[0][0]
            expected = self.oracle.logits(longest)
            for tokens, logits in rows:
                if tokens == longest[: len(tokens)]:
                    where = f"after {len(tokens)} tokens"
                    np.testing.assert_allclose(
                        logits, expected[len(tokens) - 1], rtol=0, atol=self.tolerance, err_msg=where
                    )
            rows = [row for row in rows if row[0] != longest[: len(row[0])]]

    def _record(self, spans, logits):
        self._check_form(logits, len(spans))
        for (slot, start, tokens), row in zip(spans, logits, strict=True):
            self.held[slot] = [*self.held.get(slot, [])[:start], *tokens]
            self._unchecked.append((self.held[slot], row.copy()))
        return np.asarray(logits)

    def _check_form(self, logits, rows):
        assert np.shape(logits) == (rows, self.backend.capabilities.vocab_size)
        assert all(
            row.dtype == np.float32 and row.flags.writeable and row.flags.c_contiguous for row in logits
        )
        assert np.isfinite(logits).all()


def run_random_schedule(driver, seed, steps):
    """Joins, decodes of subsets, rewinds and releases in any order."""
    choose = random.Random(seed)
    limits = driver.backend.capabilities
    for _ in range(steps):
        free = [slot for slot in range(limits.slots) if slot not in driver.held]
        live = [slot for slot, tokens in driver.held.items() if len(tokens) < limits.slot_length]
        action = choose.random()
        if free and (action < 0.25 or not live):
            joining = choose.sample(free, choose.randint(1, len(free)))
            driver.prefill({slot: choose.randint(1, limits.max_prompt_tokens) for slot in joining})
        elif action < 0.4 or not live:
            driver.release(choose.choice(list(driver.held)))
        else:
            running = choose.sample(live, choose.randint(1, len(live)) if action < 0.7 else len(live))
            if action > 0.9 and len(driver.held[running[0]]) > 1:
                driver.rewind(running[0])
            driver.decode(*running)
    driver.verify()


def run_random_forwards(driver, seed, steps):
    """Pieces of prompts, steps with drafts, both at once, rewinds, sharing and releases in any order."""
    choose = random.Random(seed)
    limits = driver.backend.capabilities

    def some(slots):
        return choose.sample(slots, choose.randint(1, len(slots)))

    for _ in range(steps):
        lengths = {slot: len(driver.held.get(slot, [])) for slot in range(limits.slots)}
        filled = [slot for slot, length in lengths.items() if length]
        live = [slot for slot in filled if lengths[slot] < limits.slot_length]
        room = {slot: limits.max_prompt_tokens - length for slot, length in lengths.items()}
        open_prompts = [slot for slot in room if room[slot] > 0]
        action = choose.random()
        if open_prompts and (action < 0.25 or not filled):
            counts = {slot: choose.randint(1, room[slot]) for slot in some(open_prompts)}
            driver.forward(*(driver.piece(slot, n, choose.randint(0, 1)) for slot, n in counts.items()))
        elif open_prompts and action < 0.32 and limits.prompt_logits:
            slot = choose.choice(open_prompts)
            count = choose.randint(1, min(room[slot], SCORED_ROWS))
            driver.forward(driver.piece(slot, count, choose.randint(1, count)))
        elif action < 0.42:
            source, target = choose.choice(filled), choose.randrange(limits.slots)
            if source != target:
                driver.share(source, target, choose.randint(1, lengths[source]))
        elif action < 0.46:
            driver.release(choose.choice(filled))
        elif action < 0.58 or not live:
            slot = choose.choice(filled)
            driver.rewind(slot, choose.randint(1, choose.choice([min(3, lengths[slot]), lengths[slot]])))
        else:
            most = choose.choice([0, limits.max_drafts])
            spare = {slot: min(most, limits.slot_length - lengths[slot] - 1) for slot in some(live)}
            steps = [driver.step(slot, choose.randint(0, n)) for slot, n in spare.items()]
            beside = [slot for slot in open_prompts if slot not in spare and choose.random() < 0.6]
            driver.forward(
                *steps, *(driver.piece(s, choose.randint(1, room[s]), choose.randint(0, 1)) for s in beside)
            )
    driver.verify()


class _Driven:
    @pytest.fixture
    def driver(self, backend, model_dir):
        yield Driver(backend, model_dir)
        for slot in range(SLOTS):
            backend.release(slot)


class BackendContract(_Driven):
    def test_capabilities_state_the_shape(self, driver):
        limits = driver.backend.capabilities
        assert (limits.slots, limits.max_prompt_tokens, limits.slot_length) == (
            SLOTS,
            MAX_PROMPT,
            SLOT_LENGTH,
        )
        assert limits.vocab_size == driver.oracle.logits([0]).shape[1]
        assert limits.dtype == "float32"
        assert limits.prompt_logits

    def test_every_slot_works_after_warmup(self, driver):
        driver.backend.warmup()
        driver.prefill({0: 4, 1: 9, 2: 2, 3: 9})
        driver.decode(0, 1, 2, 3, steps=2)
        driver.verify()

    def test_requests_join_in_mid_decode(self, driver):
        for slot, length in {0: 5, 1: 17, 2: 3, 3: 11}.items():
            driver.prefill({slot: length})
            driver.decode(*driver.held, steps=2)
        driver.verify()

    def test_rows_follow_the_order_of_the_spans(self, driver):
        driver.prefill({3: 6, 0: 13, 2: 2})
        driver.decode(2, 3, 0)
        driver.decode(3, 0, 2)
        driver.verify()

    def test_slots_left_out_of_a_decode_are_preserved(self, driver):
        driver.prefill({0: 7, 1: 20, 2: 4, 3: 9})
        driver.decode(2, steps=2)
        driver.decode(3, 0, steps=2)
        driver.decode(0, 1, 2, 3)
        driver.verify()

    def test_one_token_prompts(self, driver):
        driver.prefill({1: 8})
        driver.prefill({2: 1})
        driver.decode(1, 2)
        driver.prefill({3: 1, 0: 1})
        driver.decode(0, 1, 2, 3, steps=2)
        driver.verify()

    @pytest.mark.parametrize("released", [True, False], ids=["released", "overwritten"])
    def test_a_reused_slot_forgets_its_last_request(self, driver, released):
        driver.prefill({0: 25, 1: 12})
        driver.decode(0, 1)
        if released:
            driver.release(0)
        driver.prefill({0: 3})
        driver.decode(0, 1, steps=2)
        driver.verify()

    def test_the_last_position_can_be_written_again(self, driver):
        driver.prefill({0: 6, 2: 10})
        driver.decode(0, 2)
        driver.rewind(2)
        driver.decode(0, 2, steps=2)
        driver.verify()

    def test_a_slot_fills_to_its_end_beside_short_neighbours(self, driver):
        driver.prefill({1: MAX_PROMPT, 0: 2})
        driver.decode(1, steps=SLOT_LENGTH - MAX_PROMPT - 2)
        driver.prefill({3: 3})
        driver.decode(0, 1, 3, steps=2)
        driver.decode(3, 0)  # while the full slot is parked
        driver.rewind(1)
        driver.decode(1, 0)
        assert len(driver.held[1]) == SLOT_LENGTH
        driver.verify()

    def test_releasing_a_free_slot_does_nothing(self, driver):
        driver.prefill({0: 5, 2: 7})
        for slot in (1, 0, 0, 3):
            driver.release(slot)
        driver.decode(2)
        driver.verify()

    def test_spans_out_of_range_are_refused_and_change_nothing(self, driver):
        driver.prefill({0: 5, 1: 8})
        backend, overwrite, advance = driver.whole, Span(0, 0, [7, 8]), Span(0, 4, [7])
        for bad in (
            Span(SLOTS, 0, [5]),
            Span(-1, 0, [5]),
            Span(2, 0, []),
            Span(2, 0, [5] * (1 + (SLOT_LENGTH if driver.backend.capabilities.pool else MAX_PROMPT))),
        ):
            with pytest.raises(ValueError, match="slot|fit"):
                backend.prefill([overwrite, bad])
            with pytest.raises(ValueError, match="slot|fit"):
                list(backend.score(bad))
        for bad in (Span(SLOTS, 3, [5]), Span(1, SLOT_LENGTH, [5]), Span(1, -1, [5]), advance):
            with pytest.raises(ValueError, match="slot|fit"):
                backend.decode([advance, bad])
        with pytest.raises(ValueError, match="twice"):
            backend.prefill([overwrite, overwrite])
        driver.decode(0, 1)
        driver.verify()

    def test_the_caller_owns_the_logits(self, driver):
        kept = [driver.prefill({0: 4, 1: 6}), *driver.score(2, 3), driver.decode(0, 1, 2)]
        for logits in kept:
            logits.fill(np.nan)
        driver.decode(0, 1, 2)
        driver.prefill({2: 4, 3: 6})
        driver.score(2, 3)
        assert all(np.isnan(logits).all() for logits in kept)
        driver.verify()

    @pytest.mark.parametrize("length", [1, 13, MAX_PROMPT])
    def test_score_gives_every_position_and_fills_the_slot(self, driver, length):
        driver.prefill({0: 9})
        driver.score(2, length)
        driver.decode(2, 0)
        driver.verify()

    def test_a_random_schedule(self, driver):
        run_random_schedule(driver, seed=1, steps=40)


class ForwardContract(_Driven):
    def test_a_prompt_goes_in_pieces_between_the_steps_of_others(self, driver):
        assert driver.backend.capabilities.appends
        driver.forward(driver.piece(2, 6))
        for count, wanted in ((5, 0), (1, 0), (17, 0), (9, 1)):
            driver.forward(driver.piece(0, count, wanted))
            driver.forward(driver.step(2))
        driver.forward(driver.step(2), driver.step(0))
        driver.verify()

    def test_only_the_wanted_rows_come_back_in_the_order_of_the_spans(self, driver):
        driver.forward(driver.piece(3, 7), driver.piece(1, 4, wanted=0), driver.piece(0, 12))
        driver.forward(driver.piece(0, 3, wanted=0), driver.piece(2, 9), driver.piece(1, 20))
        driver.forward(driver.piece(0, 11, wanted=4))
        driver.verify()

    def test_drafts_are_verified_together_and_rejected_ones_forgotten(self, driver):
        most = driver.backend.capabilities.max_drafts
        driver.forward(driver.piece(0, 30), driver.piece(1, 3), driver.piece(3, 18))
        driver.forward(driver.step(3, most), driver.step(1), driver.step(0, most))
        driver.rewind(0, most)
        driver.rewind(3, most // 2)
        driver.forward(driver.step(0), driver.step(1, most), driver.step(3, most // 2))
        driver.forward(driver.step(1), driver.step(0), driver.step(3))
        driver.verify()

    def test_drafts_reach_the_end_of_a_slot(self, driver):
        driver.forward(driver.piece(1, MAX_PROMPT), driver.piece(2, 2))
        while room := SLOT_LENGTH - len(driver.held[1]):
            drafts = min(driver.backend.capabilities.max_drafts, room - 1)
            driver.forward(driver.step(1, drafts), driver.step(2))
        driver.verify()

    def test_a_finished_slot_keeps_its_prefix_for_a_later_prompt(self, driver):
        driver.forward(driver.piece(0, 25), driver.piece(1, 5))
        for _ in range(3):
            driver.forward(driver.step(1))
        driver.forward(driver.piece(3, MAX_PROMPT))
        driver.rewind(0, 8)
        driver.forward(driver.piece(0, 6))
        driver.forward(driver.step(0), driver.step(1))
        driver.verify()

    @pytest.mark.parametrize("length", [8, 16, MAX_PROMPT])
    def test_several_go_on_from_the_same_blocks(self, driver, length):
        driver.forward(driver.piece(2, MAX_PROMPT), driver.piece(0, 20), driver.piece(1, 4))
        driver.share(2, 0, length)
        driver.share(2, 3, length)
        assert len(driver.held[3]) == length
        driver.forward(driver.piece(0, 7), driver.piece(3, 9))
        driver.forward(*map(driver.step, range(SLOTS)))
        driver.release(2)
        driver.forward(driver.step(3), driver.piece(2, 30), driver.piece(0, 6))
        driver.verify()

    def test_a_step_carries_pieces_of_prompts(self, driver):
        most = driver.backend.capabilities.max_drafts
        driver.forward(driver.piece(1, 21), driver.piece(3, 2))
        driver.forward(driver.step(3), driver.step(1, most), driver.piece(0, 9, wanted=0), driver.piece(2, 1))
        driver.forward(
            driver.step(2, most), driver.step(1), driver.piece(0, 23), driver.piece(3, 6, wanted=0)
        )
        driver.forward(*map(driver.step, range(SLOTS)))
        driver.verify()

    def test_prompts_and_steps_leave_each_others_logits_intact(self, driver):
        driver.forward(driver.piece(0, 5))
        step = driver.forward(driver.step(0))
        stepped = step[0].copy()
        prompt = driver.forward(driver.piece(1, 7))
        prompted = prompt[0].copy()
        np.testing.assert_array_equal(step[0], stepped)
        driver.forward(driver.step(0))
        np.testing.assert_array_equal(prompt[0], prompted)
        driver.verify()

    def test_a_missing_block_is_refused_and_changes_nothing(self, driver, backend):
        driver.forward(driver.piece(0, 5), driver.piece(1, 8))
        overwrite, step = driver.backend.placed([ForwardSpan(0, 4, [7]), driver.step(1)])
        beyond = 1 + max(group.blocks for group in backend.capabilities.pool.groups)
        for last in ([], [0], [beyond]):
            with pytest.raises(ValueError, match="slot 1 lacks a block"):
                backend.forward(
                    [overwrite, step._replace(tables=[table[:-1] + last for table in step.tables])]
                )
        with pytest.raises(ValueError, match="0 tables"):
            backend.forward([overwrite, step._replace(tables=())])
        driver.forward(driver.step(0), driver.step(1))
        driver.verify()

    @pytest.mark.parametrize("seed", [1, 2])
    def test_a_random_mix_of_forwards(self, driver, seed):
        run_random_forwards(driver, seed, steps=50)
