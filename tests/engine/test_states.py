"""Saved recurrent states, and sequences that become long, on a back end that checks every state it reads."""

from functools import partial

import pytest

from shard.types import Sampling
from tests.engine.test_pool import request, reused_by, text
from tests.support.backends import AppendingBackend
from tests.support.schedules import assert_books_balance, assert_schedules_change_no_token
from tests.support.shards import finish, make_engine, run_alone, token_ids

RECURRENT = partial(AppendingBackend, is_recurrent=True)
LIMITS = {"max_total_tokens": 200, "max_input_tokens": 190}


@pytest.fixture
def engine(tiny_model):
    return make_engine(tiny_model(), RECURRENT, **LIMITS)[0]


def test_a_prompt_that_comes_again_goes_on_from_its_last_full_block(engine):
    assert [reused_by(engine, text(0, 45)) for _ in range(3)] == [0, 40, 40]


def test_a_next_turn_goes_on_from_the_last_full_block_of_the_answer(engine):
    answer = token_ids(run_alone(engine, request(1, text(0, 20), 50)))

    assert len(engine.cache._prefixes._saved) == 2  # and none for the blocks between
    assert reused_by(engine, text(0, 20) + answer + text(1, 9)) == 64
    assert reused_by(engine, text(0, 20) + text(2, 9)) == 16


def test_a_state_is_saved_where_texts_part(engine):
    common = text(0, 35)
    assert [reused_by(engine, common + text(number, 20)) for number in (1, 2, 3)] == [0, 0, 32]


def test_the_least_recently_used_state_goes_first(tiny_model):
    engine, _ = make_engine(tiny_model(), RECURRENT, max_batch_size=2, **LIMITS)
    for number in range(1, 16):
        reused_by(engine, text(0, 12))
        reused_by(engine, text(number, 12))
        assert_books_balance(engine.cache)
    assert [reused_by(engine, text(number, 12)) for number in (0, 15, 1)] == [8, 8, 0]


@pytest.mark.parametrize("keeps_answers", [True, False])
def test_a_chat_in_every_slot_goes_on_from_its_last_turn(tiny_model, keeps_answers):
    engine, _ = make_engine(tiny_model(), RECURRENT, **LIMITS, max_batch_total_tokens=4000)
    chats, known = [text(user, 12) for user in range(4)], [0] * 4
    for turn in range(5):
        step = engine.prefill(turn, [request(user, chat, 20) for user, chat in enumerate(chats)])
        assert [each.cached_tokens for each in step.generations] == [count // 8 * 8 for count in known]
        answers = finish(engine, step)
        for user, chat in enumerate(chats):
            chat += token_ids(answers[user]) if keeps_answers else []
            known[user] = len(chat) - 1
            chat += text(100 * turn + user + 9, 13)


def test_two_requests_that_go_on_from_one_state_are_laid_out_ahead(tiny_model):
    engine, backend = make_engine(tiny_model(), RECURRENT, lookahead=True, prefill_chunk_tokens=20, **LIMITS)
    reused_by(engine, text(0, 18))
    running = engine.prefill(1, [request(1, text(1, 5), 30)]).batch
    joined = engine.prefill(2, [request(id_, text(0, 16) + text(id_, 3), 9) for id_ in (2, 3)]).batch
    answers = finish(engine, engine.decode([running, joined]))

    assert (len(answers[2]), len(answers[3])) == (9, 9) and backend.expected


def test_drafts_save_steps_although_a_wrong_one_spoils_the_state(tiny_model):
    (drafting, backend), (plain, _) = (
        make_engine(tiny_model(), RECURRENT, speculate=n, **LIMITS) for n in (4, 0)
    )
    asked = request(1, text(0, 12), 150, sampling=Sampling(temperature=1.3, seed=1))

    assert token_ids(run_alone(drafting, asked)) == token_ids(run_alone(plain, asked))
    steps = [spans[0] for kind, spans in backend.calls if kind == "step"]
    assert len(steps) < 125 and any(len(step.tokens) > step.wanted for step in steps)


def test_prompt_logprobs_come_in_pieces_that_each_have_their_own_state(engine, tiny_model):
    plain, _ = make_engine(tiny_model(), AppendingBackend, **LIMITS)
    asked = request(1, text(0, 180), 2, prefill_logprobs=True)
    assert repr(run_alone(engine, asked)[0].prefill_tokens) == repr(run_alone(plain, asked)[0].prefill_tokens)


def test_a_sequence_that_becomes_long_is_computed_again_once_and_shares_only_with_long_ones(tiny_model):
    engine, backend = make_engine(
        tiny_model(), partial(AppendingBackend, short_length=30), speculate=4, **LIMITS
    )
    finish(engine, engine.prefill(1, [request(1, text(0, 25), 20)]))

    assert backend.prompt_tokens_computed == 25 + 31
    assert engine.stats().preemptions == 0
    assert reused_by(engine, text(0, 25) + text(1, 9)) >= 24
    assert [reused_by(engine, text(2, length)) for length in (25, 40)] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("traits", "drafts"),
    [({"is_recurrent": True}, 4), ({"is_recurrent": True}, 0), ({"short_length": 30}, 4)],
)
def test_no_schedule_changes_a_token_or_loses_a_state(tiny_model, traits, drafts):
    shape = {"max_input_tokens": 84, "max_total_tokens": 104, "max_batch_total_tokens": 104, "block_size": 4}
    features = {"lookahead": True, "prefill_chunk_tokens": 11, "speculate": drafts}
    load = partial(AppendingBackend, **traits)
    counted = assert_schedules_change_no_token(
        tiny_model(), load, 10, 0, slots=8, crowd=5, **shape, **features
    )
    assert (
        counted["preemptions"]
        and counted["reused_tokens"]
        and bool(counted["accepted_tokens"]) == bool(drafts)
    )
