"""The paged cache under pressure, on a back end whose cells know which text they were computed from."""

import random
from dataclasses import replace
from functools import partial

import pytest

from shard.backends.pool import FORWARD_TOKENS
from shard.engine import step as stepping
from shard.types import CachedBatch, GrammarType, Request, Sampling
from tests.support.backends import AppendingBackend
from tests.support.schedules import assert_books_balance, assert_schedules_change_no_token
from tests.support.shards import finish, make_engine, run_alone, token_ids

WINDOWS = {"full": (None,), "both": (None, 10), "windows": (24, 7)}


def request(id_, ids, length=3, **fields):
    return Request(id_, "", length, ignore_eos_token=True, input_ids=tuple(ids), **fields)


def text(number, length):
    return random.Random(number).choices(range(5, 300), k=length)


@pytest.fixture
def start(tiny_model):
    def start(pool, windows=(None,), length=64, traits=None, **fields):
        limits = {"max_total_tokens": length, "max_input_tokens": length - 1, "max_batch_total_tokens": pool}
        return make_engine(
            tiny_model(), partial(AppendingBackend, windows=windows, **traits or {}), **limits, **fields
        )

    return start


def reused_by(engine, ids):
    return run_alone(engine, request(0, ids, 1))[0].cached_tokens


def history(engine, *steps):
    """The ids of the requests that get a token in each call, until all have ended."""
    heard, batches = (
        [{each.request_id for each in step.generations} for step in steps],
        [step.batch for step in steps],
    )
    while batches := [*filter(None, batches)]:
        step = engine.decode(batches)
        batches = [step.batch]
        heard.append({each.request_id for each in step.generations})
    return heard


@pytest.mark.slow
@pytest.mark.parametrize(
    ("windows", "features"),
    [
        ("full", {"lookahead": True, "prefill_chunk_tokens": 11, "speculate": 4}),
        ("full", {"prefix_caching": False}),
        ("both", {"prefill_chunk_tokens": 3, "speculate": 2, "block_size": 4}),
        ("windows", {"lookahead": True, "block_size": 2}),
    ],
)
def test_no_schedule_changes_a_token_or_loses_a_block(tiny_model, windows, features):
    """Eight requests of 40 tokens on average ask for three times the pool."""
    shape = {"max_input_tokens": 84, "max_total_tokens": 104, "max_batch_total_tokens": 104}
    load = partial(AppendingBackend, windows=WINDOWS[windows])
    counted = assert_schedules_change_no_token(
        tiny_model(), load, 15, 0, slots=8, crowd=5, **shape, **features
    )
    assert counted["preemptions"] > 0
    assert (counted["reused_tokens"] > 0) == features.get("prefix_caching", True)


@pytest.mark.parametrize(
    ("seed", "traits"),
    [*enumerate([{}] * 10 + [{"is_recurrent": True}] * 6 + [{"short_length": 30}] * 2)],
)
def test_a_crowd_on_a_small_pool_gets_the_tokens_that_each_gets_alone(start, seed, traits):
    chance = random.Random(seed)
    windows, size = chance.choice(list(WINDOWS.values())), chance.choice([2, 4, 16])
    windows = WINDOWS["full"] if "is_recurrent" in traits else windows
    features = {
        "block_size": size,
        "lookahead": chance.random() < 0.5,
        "prefix_caching": chance.random() < 0.8,
        "prefill_chunk_tokens": chance.choice([0, 5, 20]),
        "speculate": chance.choice([0, 3]),
    }
    (engine, _), (plain, _) = (
        start(96, windows, 80, traits, max_batch_size=6, **features),
        start(0, length=80),
    )
    kinds = [
        {},
        {"prefill_logprobs": True},
        {"sampling": Sampling(top_p=0.9, repetition_penalty=1.2, seed=1)},
    ]
    kinds.append({"sampling": Sampling(do_sample=True, grammar="[1-4]{30}", grammar_type=GrammarType.REGEX)})
    due, batches, texts = {}, [], [text(0, 20), text(1, 33)]
    has_waited = False
    for number in range(250):
        if number < 150 and engine.free_slots and chance.random() < 0.5:
            ids = (chance.choice(texts)[: chance.randint(1, 50)] + text(number, chance.randint(0, 12)))[:50]
            asked = request(number, ids, chance.randint(1, 30), **chance.choice(kinds))
            due[number] = run_alone(plain, asked)
            texts.append(ids + token_ids(due[number]))
            step = engine.prefill(number, [asked])
        elif batches:
            kept = [
                CachedBatch(id_, tuple(each for each in ids if chance.random() > 0.01))
                for id_, ids, _ in batches
            ]
            step, batches = engine.decode(kept), []
        else:
            continue
        batches += [step.batch] if step.batch else []
        for generation in step.generations:
            assert repr(generation._replace(cached_tokens=0)) == repr(
                due[generation.request_id].pop(0)._replace(cached_tokens=0)
            )
        assert_books_balance(engine.cache)
        has_waited |= engine.cache.waiting > 0
    assert has_waited and not batches
    assert engine.stats().pool_tokens_in_use == 0


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_the_newest_request_pauses_and_the_oldest_never_does(start, prefix_caching):
    engine, backend = start(64, prefix_caching=prefix_caching)
    heard = history(engine, engine.prefill(0, [request(id_, text(id_, 8), 40) for id_ in (1, 2)]))
    assert all(1 in ids for ids in heard[:40])
    assert [2 in ids for ids in heard] == [True] * 25 + [False] * 15 + [True] * 15
    assert engine.stats().preemptions == 1
    # The older one has needed only two of its four blocks.
    assert backend.prompt_tokens_computed == 16 + (17 if prefix_caching else 33)


def test_a_short_request_overtakes_a_long_one_that_waits_but_cannot_starve_it(start):
    engine, _ = start(64, prefill_chunk_tokens=64)
    batches = [
        engine.prefill(id_, [request(id_, text(id_, size), 20)]).batch for id_, size in ((0, 9), (1, 44))
    ]
    first = {}
    for number in range(2, 40):
        if engine.free_slots:
            batches.append(engine.prefill(number, [request(number, text(number, 3), 4)]).batch)
        step = engine.decode([*filter(None, batches)])
        batches = [step.batch]
        first = {each.request_id: number for each in step.generations} | first
    assert first[2] < 5 and 20 <= first[1] <= 23


def test_requests_that_share_a_prefix_hold_it_once(start):
    engine, _ = start(96, max_batch_size=6, prefill_chunk_tokens=16)
    step = engine.prefill(0, [request(id_, [*text(0, 40), id_], 5) for id_ in range(6)])
    assert history(engine, step)[:5] == [set(range(6))] * 5
    assert not engine.stats().preemptions


def test_blocks_behind_a_window_are_given_up(start):
    engine, _ = start(16_000, (None, 20), 4000, max_batch_size=2)
    whole, windowed = engine.cache.groups
    step = engine.prefill(0, [request(id_, text(id_, 3000), 30) for id_ in (1, 2)])
    assert windowed.count * 8 < FORWARD_TOKENS + 1000 and len(step.generations) == 2
    assert (len(whole.holders), len(windowed.holders)) == (2 * 375, 2 * 3)
    answer = token_ids(finish(engine, step)[1])
    assert reused_by(engine, [*text(1, 3000), *answer, 7]) == 3029
    assert reused_by(engine, [*text(1, 2000), 7]) < 1000, "the window before that point is gone"
    assert not engine.stats().preemptions


def test_an_opening_that_others_start_from_outlasts_what_else_left_a_window(start):
    engine, _ = start(16_000, (None, 20), 4000, max_batch_size=2)
    reused = [reused_by(engine, text(0, 1600) + text(number, 2000)) for number in range(1, 5)]
    assert reused[1] < 1000 and reused[2:] == [1600, 1600]


def test_the_text_that_was_used_longest_ago_is_evicted_from_its_end(start):
    engine, _ = start(96)
    for number in (1, 2, 1):
        reused_by(engine, text(number, 41))
    reused_by(engine, text(3, 16))
    assert reused_by(engine, text(2, 41)) == 32


def test_a_text_s_last_block_is_taken_over_only_if_little_of_it_is_lost(start):
    engine, _ = start(0, block_size=16)
    reused_by(engine, text(1, 30))
    assert reused_by(engine, [*text(1, 30)[:19], 1, 2, 3]) == 16
    assert reused_by(engine, [*text(1, 30)[:26], 1, 2, 3]) == 26


@pytest.mark.parametrize("length", [15, 40])
def test_no_block_is_reused_in_another_scope(start, length):
    engine, _ = start(0, block_size=32)
    asked = [request(0, [*text(1, length + 2), at], 1, scope=scope) for at, scope in enumerate("aba")]
    assert [run_alone(engine, each)[0].cached_tokens for each in asked] == [0, 0, length + 2]


def test_drafts_take_no_blocks_from_anyone(start):
    engine, _ = start(64, speculate=4)
    first = engine.prefill(0, [request(1, [7, 8, 9] * 7, 4)])  # its last step but one fills its blocks
    second = engine.prefill(1, [request(2, text(2, 33), 4)])
    finish(engine, first, second)
    assert not engine.stats().preemptions


def test_blocks_of_a_batch_that_nobody_decodes_go_to_one_that_waits(start, monkeypatch):
    (engine, _), (plain, _) = start(64), start(0)
    asked = [request(id_, text(id_, 50), 5) for id_ in (1, 2)]
    idle, waiting = (engine.prefill(each.id, [each]) for each in asked)
    monkeypatch.setattr(stepping, "STALLED_SECONDS", 1e9)
    assert not engine.decode([waiting.batch]).generations and engine.stats().waiting_for_blocks == 1
    monkeypatch.setattr(stepping, "STALLED_SECONDS", 0)
    for step, each in ((waiting, asked[1]), (idle, asked[0])):
        assert token_ids(finish(engine, step)[each.id]) == token_ids(run_alone(plain, each))


def test_a_prompt_that_was_half_scored_when_it_was_preempted_has_each_logprob_once(start):
    (engine, _), (plain, _) = start(72, prefill_chunk_tokens=1, prefix_caching=False), start(0)
    scored = request(2, text(2, 44), 1, prefill_logprobs=True)
    steps = engine.prefill(1, [request(1, text(1, 3), 60)]), engine.prefill(2, [scored])
    assert repr(finish(engine, *steps)[2]) == repr(run_alone(plain, scored))
    assert engine.stats().preemptions == 1


def test_another_question_finds_its_document_after_a_windows_blocks_have_all_been_used(start):
    engine, _ = start(0, (None, 24), 256, block_size=4)
    for number in range(14):
        run_alone(engine, request(0, document := text(number, 200), 12))
        assert reused_by(engine, document[:-4] + text(99, 4)) == 196


def test_a_batch_that_nobody_decodes_gives_its_blocks_up_while_others_keep_the_device_busy(
    start, monkeypatch
):
    engine, _ = start(64)
    engine.prefill(0, [request(0, text(0, 40), 9)])
    step = engine.prefill(1, [request(1, text(1, 40), 1), request(2, [7], 7)])
    assert engine.decode([step.batch]).waiting == (1,)
    monkeypatch.setattr("shard.engine.engine.ABANDONED_SECONDS", 0)
    monkeypatch.setattr(stepping, "STALLED_SECONDS", 600)
    assert any(1 in engine_ids for engine_ids in history(engine, step)[:4])


def test_a_prefill_spares_the_logits_of_prompts_that_lookahead_has_started(start):
    """An older prompt's piece has preempted the only stream."""
    met = 0
    for length in range(30, 62, 2):
        engine, _ = start(64, lookahead=True, prefill_chunk_tokens=8, block_size=4)
        asked = [request(0, text(0, 20)), request(1, text(1, length)), request(2, text(2, 5), 30)]
        batches = [engine.prefill(0, asked).batch]
        while batches := [*filter(None, batches)]:
            if (paused := engine._stepper._paused) and not any(span.is_step for span in paused.work.values()):
                met += 1
                batches += filter(None, [engine.prefill(9 + met, [request(9 + met, [7], 1)]).batch])
            batches = [engine.decode(batches).batch]
    assert met


@pytest.mark.parametrize(("is_lazy", "used"), [(False, 40 * 3), (True, 4 * 3)])
def test_finished_texts_take_no_more_of_a_lazy_pool_than_the_slots_could_need(start, is_lazy, used):
    engine, _ = start(4096)
    engine.cache.pool = replace(engine.cache.pool, is_lazy=is_lazy)
    for number in range(40):
        run_alone(engine, request(0, text(number, 20)))
    assert engine.cache.groups[0]._ever_used == used
    assert reused_by(engine, text(37, 20)) >= 16
