"""Steps and pieces of prompts in one call, over a pool whose blocks are shared, recycled and dropped."""

import random
from collections import Counter
from unittest import mock

import pytest

from shard.backends import pool
from shard.backends.base import SCORED_ROWS, ForwardSpan
from shard.backends.neuron.native.profile import checked_layout
from shard.backends.neuron.native.shapes import plan_shapes
from shard.backends.neuron.native.writers import written
from shard.types import Request
from tests.backends.adapter_contract import AdapterDriver
from tests.backends.contract import Driver
from tests.support import native
from tests.support.adapters import three_adapters
from tests.support.models import assert_greedy
from tests.support.shards import finish, make_engine


def churn(driver, seed, forwards):
    """Requests come, share, draft, are wound back and leave, in a pool that may be too small for them all."""
    choose, backend = random.Random(seed), driver.backend
    limits, size, adapters = backend.capabilities, backend.pool.block_size, getattr(driver, "chosen", {})

    def length(slot):
        return len(driver.held.get(slot, ()))

    def start_anew(slot):
        driver.release(slot)
        adapters[slot] = choose.randint(0, len(limits.adapters))

    for slot in range(limits.slots):
        start_anew(slot)
    for _ in range(forwards):
        spans, room, slots = [], pool.FORWARD_TOKENS, choose.sample(range(limits.slots), limits.slots)
        for slot in slots:
            other, action = choose.choice(slots), choose.random()
            if length(slot) == limits.slot_length or action < 0.05:
                start_anew(slot)
            elif action < 0.3 and other != slot and length(other) >= size:
                shared = choose.choice([length(other), choose.randint(size, length(other))]) // size * size
                if shared < limits.slot_length and backend.can_rewind(other, shared):
                    driver.share(other, slot, shared)
                    adapters[slot] = adapters[other]
        for slot in slots[: choose.choice([1, 2, limits.slots, limits.slots])]:
            if length(slot) and choose.random() < 0.2:
                driver.rewind(slot, choose.randint(1, min(4, length(slot))))
                if not (length(slot) and backend.can_rewind(slot, length(slot))):
                    start_anew(slot)
            left = limits.slot_length - length(slot)
            if length(slot) and (choose.random() < 0.6 or not room):
                spans.insert(0, driver.step(slot, choose.randint(0, min(limits.max_drafts, left - 1))))
            elif room:
                count = choose.randint(1, min(left, room, choose.choice([3, 20, limits.slot_length])))
                spans.append(driver.piece(slot, count, choose.randint(0, 1)))
                room -= count
        if len(spans) == 1 and not spans[0].is_step:
            spans[0] = spans[0]._replace(wanted=choose.randint(1, min(len(spans[0].tokens), SCORED_ROWS)))
        while True:
            ends = {slot: length(slot) for slot in slots} | {s.slot: s.start + len(s.tokens) for s in spans}
            if sum(map(backend.pool.blocks_for, ends.values())) * size <= backend.pool.tokens:
                break
            start_anew(last := slots.pop())
            spans = [span for span in spans if span.slot != last]
        driver.forward(*spans)
    driver.verify()


@pytest.fixture(scope="module")
def backend(tiny_model):
    return native.load(tiny_model(), shortlist=False)


@pytest.fixture
def driver(backend, tiny_model):
    return Driver(backend, tiny_model())


@pytest.mark.parametrize(
    ("family", "window", "fields", "tolerance"),
    [
        ("mistral", 9, {"block_size": 2, "num_cores": 2}, 5e-4),
        ("gemma2", 16, {"block_size": 8, "max_batch_size": 7, "max_batch_total_tokens": 200}, 5e-4),
        ("gemma2", 3, {"max_loras": 3, "max_lora_rank": 8, "num_cores": 4, **native.FEWEST_GRAPHS}, 5e-4),
        ("mistral", 9, {"block_size": 32, "speculate": 0, "max_batch_size": 2, "quantize": "int8"}, 0.3),
        ("gemma2", 150, {**native.DEFAULT_GRAPHS, "max_total_tokens": 300, "max_batch_size": 3}, 5e-4),
    ],
)
def test_any_mix_of_spans_gives_transformers_logits(
    tiny_model, monkeypatch, family, window, fields, tolerance
):
    monkeypatch.setattr(pool, "USUAL_SHARE", 1)  # so that a window's blocks run out, and are really dropped
    monkeypatch.setattr(pool, "FORWARD_TOKENS", max(24, window))
    folder = tiny_model(family, sliding_window=window, max_position_embeddings=300)
    adapters = three_adapters(folder) if "max_loras" in fields else ()
    backend = native.load(folder, shortlist=False, lora_adapters=adapters, **fields)
    forward = backend.forward = mock.Mock(wraps=backend.forward)

    churn((AdapterDriver if adapters else Driver)(backend, folder, tolerance), seed=window, forwards=30)

    tables = [table for call in forward.call_args_list for span in call.args[0] for table in span.tables]
    sizes = backend.capabilities.pool
    is_tight = sizes.groups[0].blocks * sizes.block_size < sizes.tokens
    assert any(pool.NO_BLOCK in table for table in tables) == is_tight


def test_requests_that_outgrow_the_pool_and_a_window_get_transformers_tokens(tiny_model):
    folder, fields = tiny_model("gemma2"), {"max_batch_total_tokens": 80, "speculate": 2}
    backend = native.load(folder, **fields, **native.FEWEST_GRAPHS, few_graphs=True)
    engine, _ = make_engine(folder, lambda _: backend, prefill_chunk_tokens=9, lookahead=True, **fields)
    prompts = [(*range(5, 14), *range(20 * n, 21 * n)) for n in range(1, 5)]
    requests = [Request(n, "", 25, input_ids=ids, ignore_eos_token=True) for n, ids in enumerate(prompts)]

    outputs = finish(engine, engine.prefill(0, requests))

    for number, given in outputs.items():
        assert_greedy(folder, list(prompts[number]), [(each.token.id, each.token.logprob) for each in given])
    assert len(outputs) == 4 and engine.cache.preemptions


def test_each_call_takes_the_cheapest_graphs_that_fit(driver):
    with native.recording() as runs:
        driver.forward(driver.piece(0, 15))
        driver.forward(driver.step(0, drafts=3), driver.piece(1, 13, wanted=0))
        driver.forward(driver.piece(0, 40, wanted=0))
    assert [shape.name for shape, _ in runs] == [
        *("trunk-16x1-4", "head-1x1-64"),
        *("trunk-20x1-4", "head-4x1-64"),
        *("trunk-28x8-4", "trunk-28x16-4"),
    ]
    driver.verify()


def test_spans_whose_blocks_fit_no_trunk_go_in_several_calls(driver):
    driver.forward(*(driver.piece(slot, 50) for slot in range(4)))
    with native.recording() as runs:
        driver.forward(driver.step(0), driver.step(1, 3), driver.step(2), driver.piece(3, 5))
    assert Counter(shape.kind for shape, _ in runs) == {"trunk": 2, "head": 1}
    driver.verify()


def test_a_step_may_have_more_drafts_than_were_compiled_for(driver):
    driver.forward(driver.piece(0, 5), driver.piece(1, 5))
    driver.forward(driver.step(1), driver.step(0, drafts=14))
    driver.verify()


def test_a_common_prefix_is_gathered_once(driver, backend, monkeypatch):
    monkeypatch.setattr(backend.calls, "forced", max(backend.calls.device.shapes))  # it has room for copies
    driver.forward(driver.piece(0, 9))
    for slot in (1, 2, 3):
        driver.share(0, slot, 8)
        driver.forward(driver.piece(slot, slot))
    with native.recording() as runs:
        driver.forward(*map(driver.step, range(4)))

    (_, feeds), _ = runs
    assert (len(feeds["shared0"]), len(feeds["flat0"])) == (2, 4)
    assert len({*feeds["shared0"], *feeds["flat0"]}) == 6
    driver.verify()


def test_no_key_or_value_is_repeated_for_its_query_heads(tiny_model):
    config, spec = native.settings(tiny_model(num_attention_heads=8, head_dim=22), **native.FEWEST_GRAPHS)
    layout = checked_layout(spec, config)
    steps = written(layout, plan_shapes(layout)[0]).instructions()
    caches = {step["id"] for step in steps if step["shape"].get("dimensions") == [65, 4, 2, 22]}
    for step in steps:
        if caches.intersection(step["operand_ids"]) and step["opcode"] not in ("dot", "tuple"):
            assert step["opcode"] not in ("broadcast", "concatenate")
            caches.add(step["id"])
    products = [
        step for step in steps if step["opcode"] == "dot" and caches.intersection(step["operand_ids"])
    ]
    assert len(products) == 2 * 2 * 2  # of keys and values, in both lists of both layers
    assert all(step["shape"]["dimensions"][1] == 2 for step in products)


@pytest.mark.parametrize("tokens", [[-1], [3, 331]])
def test_a_token_outside_the_vocabulary_is_refused(driver, tokens):
    with native.recording() as runs, pytest.raises(ValueError, match="vocabulary"):
        driver.backend.forward([ForwardSpan(0, 0, tokens)])
    assert not runs


def test_a_step_that_no_list_holds_fills_its_first_call(tiny_model):
    backend = native.load(tiny_model(), **native.PLAIN_GRAPHS, max_batch_size=6, speculate=0)
    driver = Driver(backend, tiny_model())
    for slot in range(6):
        driver.forward(driver.piece(slot, 24))
    with native.recording() as runs:
        driver.forward(*map(driver.step, range(6)))
    assert [len(feeds["spans"]) for shape, feeds in runs if shape.kind == "trunk"] == [5, 1]
    driver.verify()
