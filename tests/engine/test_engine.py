import threading

import numpy as np
import pytest

from shard.types import (
    CachedBatch,
    CapacityError,
    FinishReason,
    GrammarType,
    LogitsError,
    Request,
    RequestError,
    Sampling,
    UnknownBatchError,
)
from tests.support.backends import FakeBackend, hashed_logits
from tests.support.models import BOS
from tests.support.shards import finish, make_engine, run_alone, token_ids, wait_until


def request(id_, **fields):
    sampling = Sampling(temperature=0.9, repetition_penalty=1.2, seed=id_)
    usual = {"inputs": f"prompt {id_}", "max_new_tokens": 6, "sampling": sampling, "ignore_eos_token": True}
    return Request(id_, **{**usual, **fields})


@pytest.fixture(params=[False, True], ids=["plain", "lookahead"])
def parts(tiny_model, request):
    return make_engine(tiny_model(), FakeBackend, lookahead=request.param, model_id="org/model")


@pytest.fixture
def engine(parts):
    return parts[0]


@pytest.fixture
def assert_unharmed(tiny_model, engine):
    """Finish the steps: exactly these requests must give their usual tokens, and free every slot."""

    def check(steps, ids):
        reference, _ = make_engine(tiny_model(), FakeBackend)
        results = finish(engine, *steps)
        finished = {
            id_ for id_, entries in results.items() if entries[-1].generated_text and not entries[-1].error
        }
        assert finished == set(ids)
        for id_ in ids:
            assert results[id_] == run_alone(reference, request(id_))
        assert engine.free_slots == 4
        return results

    return check


def test_a_request_joins_without_recomputing_the_others(parts, assert_unharmed):
    engine, backend = parts
    running = engine.prefill(7, [request(1), request(2)])
    joining = engine.prefill(9, [request(3)])
    assert joining.batch == CachedBatch(9, (3,), 256)
    assert_unharmed([running, joining], [1, 2, 3])
    assert [len(spans) for name, spans in backend.calls if name == "prefill"] == [2, 1]


def test_filter_and_clear_touch_only_the_batch_named(engine, assert_unharmed):
    running = engine.prefill(7, [request(1)])
    joining = engine.prefill(9, [request(2), request(3)])
    engine.prefill(11, [request(4)])
    assert engine.filter(9, [3, 1, 99]) == CachedBatch(9, (3,), 256)
    engine.clear(11)
    engine.clear(404)
    assert engine.filter(404, [1]) == CachedBatch(404, (), 0)
    assert engine.free_slots == 2
    assert_unharmed([running, joining], [1, 3])


def test_clearing_without_an_id_frees_everything(parts):
    engine, backend = parts
    engine.prefill(0, [request(1)])
    engine.prefill(1, [request(2)])
    engine.clear(None)
    assert engine.free_slots == 4
    wait_until(lambda: not backend.slots)


def test_decode_drops_requests_left_out_and_keeps_batches_not_named(engine, assert_unharmed):
    engine.prefill(7, [request(1), request(2)])
    parked = engine.prefill(9, [request(3)])
    step = engine.decode([CachedBatch(7, (1,))])
    assert [entry.request_id for entry in step.generations] == [1]
    assert engine.free_slots == 2
    finish(engine, step)
    assert_unharmed([parked], [3])


def test_a_merged_batch_is_cleared_whole_under_the_id_returned(engine):
    batches = [engine.prefill(7, [request(1)]).batch, engine.prefill(9, [request(2)]).batch]
    merged = engine.decode(batches).batch
    assert merged == CachedBatch(7, (1, 2), 512)
    engine.clear(merged.id)
    assert engine.free_slots == 4


def test_refused_calls_change_nothing(engine, assert_unharmed):
    running = engine.prefill(7, [request(1), request(2)])
    with pytest.raises(CapacityError, match="3 requests.*2 of 4 slots.*--max-batch-size 4"):
        engine.prefill(8, [request(3), request(4), request(5)])
    for batch_id, ids in [(7, [3]), (8, [1]), (8, [3, 3])]:
        with pytest.raises(RequestError, match="in use"):
            engine.prefill(batch_id, [request(id_) for id_ in ids])
    with pytest.raises(UnknownBatchError, match="404"):
        engine.decode([CachedBatch(7, (1,)), CachedBatch(404, ())])
    assert_unharmed([running], [1, 2])


UNSERVABLE = [
    ({"inputs": "x" * 200}, "201 tokens, and the limit is 128.*truncate"),
    (
        {"inputs": "x" * 2_000_001, "truncate": 5},
        "characters in the prompt: 2000001, and the limit is 2000000",
    ),
    ({"stop_sequences": ("x",) * 65}, "stop strings: 65, and the limit is 64"),
    ({"stop_sequences": ("x" * 1025,)}, "stop string: 1025, and the limit is 1024"),
    ({"max_new_tokens": 0}, "max_new_tokens"),
    ({"sampling": Sampling(temperature=-1)}, "temperature"),
    ({"sampling": Sampling(grammar="(", grammar_type=GrammarType.REGEX)}, "grammar cannot be used"),
    ({"has_image": True}, "Images are not supported"),
    ({"adapter_id": "my-lora"}, "adapter_id 'my-lora' is not served"),
]


@pytest.mark.parametrize(("fields", "cause"), UNSERVABLE, ids=[cause[:20] for _, cause in UNSERVABLE])
def test_a_bad_request_fails_alone_and_ends_at_once_in_company(engine, assert_unharmed, logs, fields, cause):
    with pytest.raises(RequestError, match=cause) as alone:
        engine.prefill(0, [request(9, **fields)])
    step = engine.prefill(0, [request(1), request(9, **fields), request(2)])
    (ended,) = assert_unharmed([step], [1, 2])[9]
    assert (ended.error, ended.refused) == (str(alone.value), True)
    assert ended.generated_text[::2] == ("", FinishReason.EOS_TOKEN)
    [line] = [line for line in logs if line.startswith("Request 9 was refused: ")]
    may_quote = "sampling" in fields or "adapter_id" in fields
    assert line.endswith(" cannot be served" if may_quote else str(alone.value))


@pytest.mark.parametrize(
    "fields",
    [
        {"inputs": "", "add_special_tokens": False},
        {"sampling": Sampling(top_k=2**32 - 1, temperature=1e-40), "top_n_tokens": 2**32 - 1},
        {"adapter_id": "gpt-4", "add_special_tokens": False},  # chat's `model` field
        {"adapter_id": "org/model"},
        {"adapter_id": "dummy"},
    ],
    ids=str,
)
def test_odd_requests_are_served(engine, fields):
    assert len(run_alone(engine, request(9, **fields))) == 6


def test_an_empty_prompt_starts_from_bos(parts):
    engine, backend = parts
    engine.prefill(0, [request(1, inputs="", add_special_tokens=False)])
    assert backend.calls[0][1][0].tokens == [BOS]


def test_what_the_back_end_lacks_is_refused_before_it_reaches_the_device(tiny_model):
    engine, backend = make_engine(tiny_model(), lambda c: FakeBackend(c, vocab_size=50))
    with pytest.raises(RequestError, match="the model's 50 embeddings"):
        engine.prefill(0, [request(1)])
    assert not backend.calls


def test_without_their_graph_prompt_logprobs_are_left_out_with_one_warning(tiny_model, logs):
    engine, _ = make_engine(tiny_model(), lambda c: FakeBackend(c, prompt_logits=False))
    for _ in range(2):
        first, *others = run_alone(engine, request(1, prefill_logprobs=True))
        assert {repr(token.logprob) for token in first.prefill_tokens} == {"nan"}
        assert [first._replace(prefill_tokens=()), *others] == run_alone(engine, request(1))
    assert sum("--enable-prefill-logprobs" in line for line in logs) == 1


def test_a_batch_that_its_client_has_abandoned_gives_way(engine, assert_unharmed, monkeypatch, logs):
    engine.prefill(0, [request(id_) for id_ in range(10, 14)])
    with pytest.raises(CapacityError):
        engine.prefill(1, [request(1)])
    monkeypatch.setattr("shard.engine.engine.ABANDONED_SECONDS", 0)
    assert_unharmed([engine.prefill(1, [request(1)])], [1])
    assert any("Batch 0 was dropped" in line for line in logs)


def test_a_routers_completion_gets_its_prompt_counted_without_the_extra_graph(tiny_model):
    engine, backend = make_engine(tiny_model(), lambda c: FakeBackend(c, prompt_logits=False), model_id="a/b")
    (first,) = engine.prefill(0, [request(1, prefill_logprobs=True, adapter_id="a/b")]).generations
    assert [token.id for token in first.prefill_tokens] == backend.slots[0]
    assert np.isnan([token.logprob for token in first.prefill_tokens]).all()


@pytest.mark.parametrize("good_tokens", [0, 2])
def test_nan_logits_end_only_their_own_request(parts, assert_unharmed, good_tokens):
    engine, backend = parts
    poisoned = request(9, inputs="~")
    backend.logits_for = lambda tokens: (
        hashed_logits(tokens) * (np.nan if len(tokens) == 2 + good_tokens else 1)
    )
    *body, last = assert_unharmed([engine.prefill(0, [poisoned, request(1)])], [1])[9]
    assert (len(body), last.refused, last.token.special) == (good_tokens, False, True)
    assert "non-finite" in last.error
    with pytest.raises(LogitsError):
        run_alone(engine, poisoned)
    assert engine.free_slots == 4


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_prompt_logits_are_no_device_fault(tiny_model, value):
    size = 5000  # enough for the sampler to skip the tail

    def logits_for(tokens):
        return np.full(size, value, np.float32) if len(tokens) == 2 else hashed_logits(tokens, size)

    engine, _ = make_engine(tiny_model(), lambda config: FakeBackend(config, logits_for, size))
    first, *_ = run_alone(engine, request(1, inputs="~~~", prefill_logprobs=True))
    assert [np.isnan(token.logprob) for token in first.prefill_tokens] == [True, False, True, False]
    with pytest.raises(LogitsError):
        run_alone(engine, request(2, inputs="~", prefill_logprobs=True))
    assert engine.free_slots == 4


def test_lookahead_replies_while_the_next_forward_runs_and_computes_nothing_spare(tiny_model):
    engine, backend = make_engine(tiny_model(), FakeBackend, lookahead=True)
    entered, proceed, decode = threading.Event(), threading.Event(), backend.decode
    backend.decode = lambda spans: (entered.set(), proceed.wait(), decode(spans))[-1]
    step = engine.prefill(0, [request(1, max_new_tokens=2), request(2, max_new_tokens=4)])
    assert entered.wait(30)
    proceed.set()
    assert [len(token_ids(entries)) for entries in finish(engine, step).values()] == [2, 4]
    assert [len(spans) for name, spans in backend.calls if name == "decode"] == [2, 1, 1]
