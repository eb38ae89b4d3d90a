"""Prefix reuse, chunked prefill and speculation, on a back end that shows what it was asked to compute."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from shard.backends.base import Span
from shard.engine.admission import Admission
from shard.engine.scheduler import Features
from shard.sampling.grammar import GrammarCompiler
from shard.types import CachedBatch, Frame, GrammarType, LogitsError, Request, RequestError, Sampling
from shard.wire.client import ShardClient
from tests.support.backends import AppendingBackend, FakeBackend, echoing_logits, endless_logits
from tests.support.schedules import assert_schedules_change_no_token
from tests.support.shards import finish, make_engine, run_alone, serving_engine, token_ids

# A digit is one token, and BOS comes before them.
SYSTEM, OTHER = "1234567890" * 4, "9876543210" * 4


def request(id_, inputs, length=3, **fields):
    return Request(id_, inputs, length, ignore_eos_token=True, **fields)


@pytest.fixture
def start(tiny_model):
    return lambda **fields: make_engine(tiny_model(), AppendingBackend, **fields)


def computed_by(backend, action):
    before = backend.prompt_tokens_computed
    action()
    return backend.prompt_tokens_computed - before


@pytest.mark.slow
@pytest.mark.parametrize("lookahead", [False, True], ids=["plain", "lookahead"])
@pytest.mark.parametrize(("chunk", "drafts"), [(0, 0), (3, 0), (0, 4), (11, 2)])
def test_no_schedule_changes_a_token_or_loses_a_slot(tiny_model, lookahead, chunk, drafts):
    features = {"lookahead": lookahead, "prefill_chunk_tokens": chunk, "speculate": drafts}
    counted = assert_schedules_change_no_token(tiny_model(), AppendingBackend, 20, tolerance=0, **features)
    assert counted["reused_tokens"] > 0
    assert (
        0 < counted["accepted_tokens"] < counted["drafted_tokens"]
        if drafts
        else not counted["drafted_tokens"]
    )


def test_a_conversation_computes_only_what_is_new(start):
    engine, backend = start()
    run_alone(engine, request(1, SYSTEM + "11", 1))
    assert computed_by(backend, lambda: run_alone(engine, request(2, SYSTEM + "11222"))) == 3
    assert computed_by(backend, lambda: run_alone(engine, request(3, SYSTEM + "11222"))) == 1


def test_generated_tokens_are_reused_too(start):
    engine, backend = start()
    digits = Sampling(grammar="[0-9]{30}", grammar_type=GrammarType.REGEX)
    answer = run_alone(engine, request(1, "7", 30, sampling=digits))[-1].generated_text.text
    assert computed_by(backend, lambda: run_alone(engine, request(2, f"7{answer}55"))) == 3


def test_a_prefix_is_shared_with_a_running_request(start):
    engine, backend = start()
    engine.prefill(0, [request(1, SYSTEM + "1", 50)])
    assert computed_by(backend, lambda: run_alone(engine, request(2, SYSTEM + "22"))) == 43 - 40


def test_another_conversation_is_not_destroyed_for_its_opening(start):
    engine, backend = start()
    run_alone(engine, request(1, SYSTEM + OTHER))
    assert computed_by(backend, lambda: run_alone(engine, request(2, SYSTEM + "55"))) == 43 - 40
    assert computed_by(backend, lambda: run_alone(engine, request(3, SYSTEM + OTHER + "6"))) == 1


def test_a_newcomer_does_not_evict_the_prefix_of_one_that_comes_with_it(start):
    engine, backend = start(max_batch_size=2, max_total_tokens=136, max_batch_total_tokens=136)
    run_alone(engine, request(1, SYSTEM))
    run_alone(engine, request(2, OTHER * 2))
    assert computed_by(backend, lambda: engine.prefill(0, [request(3, "5"), request(4, SYSTEM + "5")])) == 3


@pytest.mark.parametrize("chunk", [0, 2])
def test_requests_that_arrive_together_compute_their_opening_once(start, chunk):
    engine, backend = start(prefill_chunk_tokens=chunk)
    finish(engine, engine.prefill(0, [request(id_, f"{SYSTEM}{id_}") for id_ in range(4)]))
    assert backend.prompt_tokens_computed == 40 + 4 * 2


def test_prompt_logprobs_are_complete_after_a_hit(start):
    engine, _ = start(prefill_chunk_tokens=2)
    run_alone(engine, request(1, SYSTEM * 2))
    first, *_ = run_alone(engine, request(2, SYSTEM * 2, prefill_logprobs=True))
    ids = [token.id for token in first.prefill_tokens]
    rows = [echoing_logits(ids[:end]).astype(float) for end in range(1, 81)]
    expected = [row[id_] - np.log(np.exp(row).sum()) for row, id_ in zip(rows, ids[1:], strict=True)]
    assert [token.logprob for token in first.prefill_tokens[1:]] == pytest.approx(expected, abs=1e-4)


def test_a_text_that_gave_nan_is_not_reused(start):
    engine, backend = start()
    backend.logits_for = lambda tokens: endless_logits(tokens) * np.nan
    with pytest.raises(LogitsError):
        run_alone(engine, request(1, SYSTEM))
    backend.logits_for = endless_logits
    assert computed_by(backend, lambda: run_alone(engine, request(2, SYSTEM))) == 41


def test_a_prefix_is_reused_only_under_its_own_adapter(tiny_model):
    engine, backend = make_engine(
        tiny_model(), lambda c: AppendingBackend(c, adapters=("a", "b")), model_id="m"
    )
    names = ["a", "b", None, "a", "tgi", "m", "b"]
    reused = [run_alone(engine, request(1, SYSTEM, adapter_id=name))[0].cached_tokens for name in names]
    assert reused == [0, 0, 0, 40, 40, 40, 40]
    assert [spans[0].adapter for name, spans in backend.calls if name == "prompts"] == [1, 2, 0, 1, 0, 0, 2]
    with pytest.raises(RequestError, match="'gpt-4' is not served. Choose one of a, b, or m for the base"):
        engine.prefill(0, [request(1, SYSTEM, adapter_id="gpt-4", add_special_tokens=False)])


def test_nothing_is_reused_when_it_is_off(start):
    engine, backend = start(prefix_caching=False)
    assert [computed_by(backend, lambda: run_alone(engine, request(1, SYSTEM))) for _ in range(2)] == [41, 41]


@pytest.mark.parametrize("lookahead", [False, True])
def test_a_stream_gets_a_token_after_every_chunk_of_a_long_prompt(start, lookahead):
    engine, backend = start(prefill_chunk_tokens=10, lookahead=lookahead)
    stream = engine.prefill(0, [request(1, "1", 50)])
    joining = engine.prefill(1, [request(2, OTHER)])
    assert (len(stream.generations), joining.generations, joining.waiting) == (1, [], (2,))
    batches, heard = [stream.batch, joining.batch], []
    for _ in range(5 + lookahead):  # whose step had started before it came
        step = engine.decode(batches)
        batches = [step.batch]
        heard.append([generation.request_id for generation in step.generations])
    assert heard == [[1]] * (4 + lookahead) + [[1, 2]]
    mixed = [spans for _, spans in backend.calls[1:] if not spans[-1].is_step]
    assert [(len(piece.tokens), piece.wanted) for _, piece in mixed] == [(10, 0)] * 4 + [(1, 1)]


def test_no_prompt_stops_a_stream_for_a_call_of_its_own(start):
    engine, backend = start(prefill_chunk_tokens=10)
    steps = [engine.prefill(id_, [request(id_, f"{id_}" * 3, 9)]) for id_ in range(4)]
    finish(engine, *steps)
    assert [name for name, _ in backend.calls] == ["prompts"] + ["step"] * 10


def test_a_chunk_beyond_what_a_step_carries_is_still_computed(start):
    engine, backend = start(prefill_chunk_tokens=1500, max_input_tokens=4000, max_total_tokens=4096)
    steps = [engine.prefill(id_, [request(id_, "1" * size, 9)]) for id_, size in ((1, 1), (2, 3999))]
    assert computed_by(backend, lambda: engine.decode([step.batch for step in steps])) == 1500


def test_a_back_end_with_slots_of_its_own_has_chunks_and_drafts_but_no_mixed_call(tiny_model, logs):
    class Slotted(FakeBackend):
        def forward(self, spans):
            assert len({span.is_step for span in spans}) == 1 and not any(span.tables for span in spans)
            self._write("forward", [Span(*span[:3]) for span in spans])
            ends = ((self.slots[span.slot], span.wanted) for span in spans)
            return [echoing_logits(held[: len(held) - back]) for held, n in ends for back in range(n)[::-1]]

    def load(config):
        backend = Slotted(config)
        backend.capabilities = replace(backend.capabilities, appends=True, max_drafts=4)
        return backend

    engine, _ = make_engine(tiny_model(), load, prefill_chunk_tokens=3, speculate=4)
    plain, _ = make_engine(tiny_model(), AppendingBackend, prefix_caching=False)
    asked = [request(1, "1", 20), request(2, SYSTEM, 20)]
    heard = finish(engine, *(engine.prefill(each.id, [each]) for each in asked))
    assert [heard[each.id] for each in asked] == [run_alone(plain, each) for each in asked]
    assert engine.counters.accepted_tokens and any("has no pool" in line for line in logs)


def test_a_hang_up_in_mid_prompt_frees_the_slot_and_keeps_the_work(start):
    engine, backend = start(prefill_chunk_tokens=4)
    step = engine.decode([engine.prefill(0, [request(1, SYSTEM * 2)]).batch])
    assert (step.waiting, backend.prompt_tokens_computed) == ((1,), 32)
    assert engine.decode([CachedBatch(0, ())]).batch is None
    assert engine.free_slots == 4
    assert computed_by(backend, lambda: run_alone(engine, request(2, SYSTEM * 2))) == 81 - 32


def test_drafts_save_steps_and_respect_stop_strings_and_limits(start):
    (engine, backend), (plain, _) = start(speculate=4), start()
    for fields in ({}, {"stop_sequences": ("78",)}):
        for length in range(1, 12):
            asked = request(1, SYSTEM, length, **fields)
            assert run_alone(engine, asked) == run_alone(plain, asked)
    backend.calls.clear()
    run_alone(engine, request(1, SYSTEM, 21))
    assert sum(name == "step" for name, _ in backend.calls) <= 10


def test_drafting_pauses_while_drafts_miss(start):
    engine, backend = start(speculate=4)
    # Only two tokens are ever chosen, so every ending has occurred before, and predicts nothing.
    one, two = (engine._admission.vocabulary.encode(digit, False)[0] for digit in "12")

    def contrary(tokens):
        logits = np.zeros(backend.capabilities.vocab_size, np.float32)
        drafts = backend.calls[-1][1][0].tokens[1:]
        logits[two if list(drafts[:1]) == [one] else one] = 9
        return logits

    backend.logits_for = contrary
    run_alone(engine, request(1, "1" * 20 + "2" * 20, 200))
    drafting = sum(len(spans[0].tokens) > 1 for name, spans in backend.calls if name == "step")
    assert engine.counters.accepted_tokens == 0 and 3 <= drafting <= 12


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_several_tokens_and_waiting_cross_the_wire(start, version):
    (engine, _), (plain, _) = start(speculate=4, prefill_chunk_tokens=2), start()
    asked = request(1, SYSTEM, 20, top_n_tokens=1)
    with serving_engine(engine) as path, ShardClient(path, version) as client:
        first = client.prefill(0, [asked])
        assert (first.generations, first.waiting) == ([], (1,))
        decode = client.schema["DecodeRequest"](batches=[{"id": 0, "request_ids": [1]}])
        (waiting,) = client.call("Decode", decode).generations
        assert waiting.HasField("tokens") and not waiting.tokens.ids  # without the field, a router panics
        heard, expected = finish(client, first)[1], run_alone(plain, asked)
    assert engine.counters.accepted_tokens
    assert token_ids(heard) == token_ids(expected) == [entry.top_tokens[0].id for entry in heard]
    assert [entry.generated_text for entry in heard] == [entry.generated_text for entry in expected]


@pytest.mark.parametrize(("pattern", "is_frame"), [("[0-9]{4}", False), ("(", False), ("[0-9]{4}", True)])
def test_a_slow_admission_stops_no_stream(start, monkeypatch, pattern, is_frame):
    engine, _ = start(prefill_chunk_tokens=8)
    stream = engine.prefill(0, [request(1, "1", 50)])
    proceed, admit = threading.Event(), Admission.admit
    monkeypatch.setattr(Admission, "admit", lambda *arguments: (proceed.wait(30), admit(*arguments))[1])
    alone = Sampling(grammar=pattern, grammar_type=GrammarType.REGEX)
    slow = request(2, "2", sampling=Sampling(frames=(Frame(f"reply: /{pattern}/"),)) if is_frame else alone)
    step = engine.decode([stream.batch, engine.prefill(1, [slow], hears_refusals=True).batch])
    assert ([generation.request_id for generation in step.generations], step.waiting) == ([1], (2,))
    proceed.set()
    engine.batches.entries(0)[1].admitting.exception()
    last = finish(engine, step)[2][-1]
    assert last.refused if pattern == "(" else last.generated_text.text.isdigit()
    assert engine.free_slots == 4


@pytest.mark.parametrize(("count", "hears_refusals"), [(1, True), (2, False)])
def test_slow_admissions_stop_no_stream_on_any_engine_or_router(
    tiny_model, monkeypatch, count, hears_refusals
):
    engine, _ = make_engine(tiny_model(), FakeBackend, prefill_chunk_tokens=8)
    stream = engine.prefill(0, [request(1, "1", 50)])
    proceed, admit = threading.Event(), Admission.admit
    monkeypatch.setattr(Admission, "admit", lambda *arguments: (proceed.wait(3), admit(*arguments))[1])
    digits, ids = Sampling(grammar="[0-9]{4}", grammar_type=GrammarType.REGEX), (2, 3)[:count]
    joined = engine.prefill(1, [request(id_, "2", sampling=digits) for id_ in ids], hears_refusals)
    assert joined.waiting == ids
    step = engine.decode([stream.batch, joined.batch])
    assert [generation.request_id for generation in step.generations] == [1]
    proceed.set()
    for entry in engine.batches.entries(0)[1:]:
        entry.admitting.result()
    results = finish(engine, step)
    assert all(results[id_][-1].generated_text.text.isdigit() for id_ in ids)


def test_an_engine_without_the_features_serves_as_before_and_says_so_once(tiny_model, logs):
    engine, backend = make_engine(tiny_model(), FakeBackend, prefill_chunk_tokens=2, speculate=2)
    for _ in range(2):
        run_alone(engine, request(1, SYSTEM))
    assert engine.features == Features()
    assert [len(spans[0].tokens) for name, spans in backend.calls if name == "prefill"] == [41, 41]
    assert sum("--prefix-caching, --prefill-chunk-tokens, --speculate" in line for line in logs) == 1


def steps_until_first_tokens(engine, *requests):
    """By request id. They join one after another, beside a stream."""
    batches = [engine.prefill(99, [request(99, "7", 500)]).batch]
    batches += [engine.prefill(each.id, [each]).batch for each in requests]
    steps, count = {}, 0
    while len(steps) < len(requests):
        step, count = engine.decode(batches), count + 1
        batches = [step.batch]
        steps |= {each.request_id: count for each in step.generations if each.request_id != 99}
    return steps


LONG_PROMPTS = {"prefill_chunk_tokens": 8, "max_input_tokens": 1024, "max_total_tokens": 1100}


@pytest.mark.parametrize("is_scored", [False, True])
def test_a_short_prompt_does_not_wait_for_all_of_a_long_one(start, is_scored):
    engine, _ = start(**LONG_PROMPTS)
    long = request(1, "1" * 799, 1, prefill_logprobs=is_scored)
    steps = steps_until_first_tokens(engine, long, request(2, "2" * 9, 1), request(3, "3" * 30, 1))
    assert steps[2] <= 4 and steps[3] <= 12 and steps[1] <= 106


def test_a_short_prompt_does_not_wait_for_a_long_one_through_a_shared_opening(start):
    engine, _ = start(**LONG_PROMPTS)
    oldest, later = request(1, "1" * 400, 1), request(2, SYSTEM + "2" * 800, 1)
    assert steps_until_first_tokens(engine, oldest, later, request(3, SYSTEM + "3", 1))[3] <= 14


def test_short_prompts_that_keep_coming_do_not_starve_a_long_one(start):
    engine, _ = start(**LONG_PROMPTS)
    batches = [
        engine.prefill(0, [request(0, "7", 500)]).batch,
        engine.prefill(1, [request(1, "1" * 159)]).batch,
    ]
    answered = set()
    for id_ in range(2, 44):
        if engine.free_slots:
            batches.append(engine.prefill(id_, [request(id_, f"{id_:02}" * 5, 1)]).batch)
        step = engine.decode([*filter(None, batches)])
        batches = [step.batch]
        answered |= {each.request_id for each in step.generations}
    assert 1 in answered and len(answered) > 5


def test_another_scope_neither_waits_for_a_prefix_nor_shares_it(start):
    engine, backend = start(prefill_chunk_tokens=2)
    finish(engine, engine.prefill(0, [request(id_, SYSTEM, scope=f"{id_}") for id_ in range(3)]))
    assert backend.prompt_tokens_computed == 3 * 41


def test_a_compiled_grammar_is_reused_only_in_its_scope(start, monkeypatch):
    engine, _ = start()
    compiled, compile_ = [], GrammarCompiler._compile
    monkeypatch.setattr(GrammarCompiler, "_compile", lambda *given: compiled.append(1) or compile_(*given))
    digits = Sampling(grammar="[0-9]{3}", grammar_type=GrammarType.REGEX)
    for scope in "aab":
        run_alone(engine, request(1, "7", sampling=digits, scope=scope))
    assert len(compiled) == 2
