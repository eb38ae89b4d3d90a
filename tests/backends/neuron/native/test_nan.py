"""What the contract suite leaves open: NaN, failures, and which graphs run."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from shard.backends.base import ForwardSpan
from shard.backends.neuron.native.device import Device
from shard.backends.shortlists import Ask
from shard.types import Request, SetupError
from tests.backends.contract import SLOTS, Driver
from tests.support import native
from tests.support.adapters import ADAPTERS, three_adapters
from tests.support.neuron import edited_copy, gap
from tests.support.shards import finish, make_engine, run_alone, token_ids

ADAPTER = next(iter(ADAPTERS))
BAD = 7  # its embedding is NaN


class SoundDriver(Driver):
    def tokens(self, count):
        return [token + (token == BAD) for token in super().tokens(count)]

    def spoil(self, slot, before, wanted=1, is_step=False):
        """Add some sound tokens and then the bad one."""
        held = self.held.get(slot, [])
        tokens = [*self.tokens(before), BAD]
        self.held[slot] = held + tokens
        return self.backend.forward([ForwardSpan(slot, len(held), tokens, wanted, is_step)])


def with_nan(sound, scratch, value=math.nan):
    def spoil(weights):
        weights["model.embed_tokens.weight"][BAD] = value

    return edited_copy(sound, scratch / "model", None, spoil)


@pytest.fixture(scope="module")
def loaded(tiny_model, tmp_path_factory):
    sound = tiny_model("llama", tie_word_embeddings=False)
    return native.load(with_nan(sound, tmp_path_factory.mktemp("nan"))), sound


@pytest.fixture
def driver(loaded):
    yield SoundDriver(*loaded)
    for slot in range(SLOTS):
        loaded[0].release(slot)


@pytest.fixture
def runs(monkeypatch):
    """The name of each graph that runs."""
    names, run = [], Device.run

    def recorded(self, shape, *arguments, **keywords):
        names.append(shape.name)
        return run(self, shape, *arguments, **keywords)

    monkeypatch.setattr(Device, "run", recorded)
    return names


@pytest.mark.parametrize("wanted", [0, 1], ids=["in mid-prompt", "with logits"])
@pytest.mark.parametrize("released", [True, False], ids=["released", "overwritten"])
def test_nan_spoils_neither_a_neighbour_nor_the_next_request(driver, wanted, released):
    driver.forward(driver.piece(0, 20))
    assert np.isnan(driver.spoil(1, 25, wanted)).all()
    driver.forward(driver.step(0))
    if released:
        driver.backend.release(1)
    driver.held[1] = []
    driver.forward(driver.piece(1, 3))
    driver.forward(driver.step(1), driver.step(0))
    driver.verify()


def test_a_nan_is_reported_until_its_slot_is_cleaned(driver):
    driver.forward(driver.piece(1, 20))
    driver.spoil(2, 20)
    driver.backend.copy(2, 0, 18)
    assert driver.backend.spoiled == {0, 2}
    driver.backend.release(2)
    driver.held[0] = []
    driver.forward(driver.piece(0, 2))
    assert not driver.backend.spoiled


@pytest.mark.parametrize("adapter", [None, ADAPTER])
@pytest.mark.parametrize("other", ["has left", "is running", "came together"])
def test_the_engine_computes_the_tokens_before_a_nan_again(tiny_model, tmp_path, other, adapter):
    """The bad token lies in mid-prompt, so its request has not failed when another wants its start."""
    sound = tiny_model("llama", tie_word_embeddings=False)
    fields = {
        "max_input_tokens": 60,
        "max_loras": 3,
        "max_lora_rank": 8,
        "lora_adapters": three_adapters(sound),
    }
    backend = native.load(with_nan(sound, tmp_path), **fields, **native.FEWEST_GRAPHS)
    engine, _ = make_engine(sound, lambda _: backend, prefill_chunk_tokens=3)
    start = tuple(range(10, 30))
    bad = Request(1, "", 2, input_ids=(*start, BAD, *range(40, 75)), adapter_id=adapter)
    good = Request(2, "", 3, input_ids=(*start, *range(80, 115)), adapter_id=adapter)
    expected = run_alone(engine, replace(good, scope="alone"))

    steps = [engine.decode([engine.prefill(0, [bad, good] if other == "came together" else [bad]).batch])]
    assert backend.spoiled and not steps[0].generations
    if other == "has left":
        engine.clear(steps.pop().batch.id)
    if other != "came together":
        steps.append(engine.prefill(1, [good]))
    given = finish(engine, *steps)[2]

    assert (token_ids(given), given[0].cached_tokens) == (token_ids(expected), 0)
    assert given[-1].token.logprob == pytest.approx(expected[-1].token.logprob, abs=1e-4)


def test_a_copy_cleans_its_target(driver):
    driver.forward(driver.piece(0, 6), driver.piece(1, 9))
    driver.spoil(1, 2, is_step=True)
    driver.copy(0, 1, 4)
    driver.forward(driver.step(1))
    driver.verify()


def test_a_sequence_with_a_nan_stays_nan_and_off_the_device(driver, runs):
    driver.spoil(0, 3)
    runs.clear()
    assert np.isnan(driver.spoil(0, 0, is_step=True)).all()
    assert runs == []


@pytest.mark.parametrize("bad", [(0,), (2,), (1, 3), (0, 1, 2, 3)])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_nan_that_reaches_every_row_of_a_step_costs_only_its_own(driver, bad, is_listed):
    held = [driver.tokens(5 + slot) for slot in range(SLOTS)]
    backend, asks = driver.backend, [Ask(1.0)] * SLOTS
    backend.forward([ForwardSpan(slot, 0, tokens, 0) for slot, tokens in enumerate(held)])
    for step in range(2):  # the second reads the cache that the first has left
        for slot, tokens in enumerate(held):
            tokens.append(BAD if slot in bad and not step else 9)
        spans = [ForwardSpan(slot, len(each) - 1, each[-1:], 1, True) for slot, each in enumerate(held)]
        logits = backend.step(spans, asks) if is_listed else backend.forward(spans)
        for slot, tokens in enumerate(held):
            assert (
                np.isnan(logits[slot]).all()
                if slot in bad
                else gap(driver.folder, tokens, logits[slot]) < 1e-3
            )
    assert backend.spoiled == set(bad)


def test_a_draft_that_would_give_a_nan_costs_no_token_before_it(driver):
    backend, folder = driver.backend, driver.folder
    rows = backend.forward([ForwardSpan(0, 0, [3, 4, BAD, 5], 4, True), ForwardSpan(1, 0, [8], 1, True)])
    assert max(gap(folder, [3], rows[0]), gap(folder, [3, 4], rows[1]), gap(folder, [8], rows[4])) < 1e-3
    assert np.isnan(rows[2:4]).all()

    (after_rejection,) = backend.forward([ForwardSpan(0, 2, [6], 1, True)])
    assert gap(folder, [3, 4, 6], after_rejection) < 1e-3 and not backend.spoiled


@pytest.mark.parametrize("is_listed", [False, True])
def test_logits_that_overflow_in_float16_cost_only_their_own_row(tiny_model, tmp_path, is_listed):
    def steps(*tokens):
        return [ForwardSpan(slot, 0, [token], 1, True) for slot, token in enumerate(tokens)]

    sound = tiny_model("llama", tie_word_embeddings=False)
    logits = native.load(sound, **native.FEWEST_GRAPHS).forward(steps(3, 4, 5, 6))
    column = int((np.abs(logits[0]) - 2 * np.abs(logits[1:]).max(0)).argmax())

    def magnify(weights):
        weights["lm_head.weight"][column] *= 70_000 / abs(logits[0, column])

    backend = native.load(
        edited_copy(sound, tmp_path / "m", None, magnify), dtype="float16", **native.FEWEST_GRAPHS
    )
    given = (
        backend.step(steps(3, 4, 5, 6), [Ask(1.0)] * 4) if is_listed else backend.forward(steps(3, 4, 5, 6))
    )

    assert not np.isfinite(given[0]).all()
    np.testing.assert_allclose(np.delete(given[1:], column, 1), np.delete(logits[1:], column, 1), atol=0.05)


def test_an_infinite_embedding_goes_to_the_device_as_a_nan(tiny_model, tmp_path):
    sound = tiny_model("llama", tie_word_embeddings=False)
    backend = native.load(with_nan(sound, tmp_path, math.inf), **native.FEWEST_GRAPHS)
    assert np.isnan(backend.forward([ForwardSpan(0, 0, [BAD])])).all()


def test_a_nan_that_the_runtime_reports_is_explained(driver, monkeypatch):
    execute = torch.ops.neuron._parallel_executor_run

    def failing(*arguments):
        execute(*arguments)
        raise RuntimeError("Failed to execute the model status=1003 message=Numerical Error")

    with monkeypatch.context() as patch:
        patch.setattr(torch.ops.neuron, "_parallel_executor_run", failing)
        with pytest.raises(SetupError, match="computed a NaN"):
            driver.spoil(0, 9)
    driver.backend.calls.clear(0, 64)  # a shard would stop here


def test_each_call_takes_the_smallest_graph_that_fits(driver, runs):
    driver.forward(driver.piece(0, 15))
    driver.forward(driver.step(0))
    driver.forward(driver.piece(1, 3, wanted=0))
    driver.forward(driver.step(1, drafts=1))
    assert runs == [
        *("prompt-1x12-13", "append-1x4-16", "head-1x1-16"),
        *("decode-4x1-64", "head-1x1-16"),
        "prompt-1x4-5",
        *("verify-4x4-16", "head-4x1-16"),
    ]
    driver.verify()


def test_a_step_with_more_drafts_than_the_graph_takes_is_appended(driver):
    driver.forward(driver.piece(0, 5), driver.piece(1, 5))
    driver.forward(driver.step(1), driver.step(0, drafts=14))
    driver.verify()


@pytest.mark.parametrize("tokens", [[-1], [3, 331]])
def test_a_token_outside_the_vocabulary_is_refused(driver, runs, tokens):
    with pytest.raises(ValueError, match="vocabulary"):
        driver.backend.forward([ForwardSpan(0, 0, tokens)])
    assert not runs
