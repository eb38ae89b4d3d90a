"""One request's NaN, or its huge numbers, cost no other request anything."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from shard.backends.base import ForwardSpan
from shard.backends.neuron.native.sdk.torch_neuronx import TorchNeuronx
from shard.backends.shortlists import Ask
from shard.types import Request, Sampling, SetupError
from tests.backends.contract import SLOTS, Driver
from tests.support import native
from tests.support.adapters import ADAPTERS, three_adapters
from tests.support.models import oracle
from tests.support.neuron import edited_copy, gap
from tests.support.shards import finish, make_engine, run_alone, token_ids

ADAPTER = next(iter(ADAPTERS))
BAD = 7  # its embedding is NaN
HUGE, AVERSE = 7, 8  # in another model: one has keys near float16's limit, and one a far negative score


class SoundDriver(Driver):
    def tokens(self, count):
        return [9 if token in (BAD, HUGE, AVERSE) else token for token in super().tokens(count)]

    def beside(self, *spans, odd, asks=None):
        """A forward whose `odd` slots are not held to the oracle. Returns their rows."""
        placed, others = self.backend.placed(spans), []
        logits = self.backend.backend.step(placed, asks) if asks else self.backend.backend.forward(placed)
        rows = (logits[row].copy() for row in range(len(logits)))
        for span in spans:
            held = self.held[span.slot] = [*self.held.get(span.slot, [])[: span.start], *span.tokens]
            given = [(held[: len(held) - back], next(rows)) for back in reversed(range(span.wanted))]
            (others if span.slot in odd else self._unchecked).extend(given)
        return np.array([row for _, row in others])


def spoilt(span, at=-1):
    tokens = list(span.tokens)
    tokens[at] = BAD
    return span._replace(tokens=tokens)


def with_nan(sound, scratch, value=math.nan):
    def spoil(weights):
        weights["model.embed_tokens.weight"][BAD] = value

    return edited_copy(sound, scratch / "model", None, spoil)


@pytest.fixture(scope="module")
def loaded(tiny_model, tmp_path_factory):
    """With a layer of each kind, and the tensors of their caches."""
    sound = tiny_model("gemma2", tie_word_embeddings=False)
    fields = {"max_input_tokens": 60, "max_loras": 3, "max_lora_rank": 8, **native.FEWEST_GRAPHS}
    upload, buffers = TorchNeuronx.upload, []
    with mock.patch.object(
        TorchNeuronx, "upload", lambda *given: buffers.append(upload(*given)) or buffers[-1]
    ):
        folder = with_nan(sound, tmp_path_factory.mktemp("nan"))
        backend = native.load(folder, lora_adapters=three_adapters(sound), **fields)
    return backend, sound, [buffer.shards[0] for buffer in buffers if len(buffer.shape) == 4]


@pytest.fixture
def backend(loaded):
    backend, _, caches = loaded
    yield backend
    assert len(caches) == 4 and all(cache.isfinite().all() for cache in caches)


@pytest.fixture
def driver(loaded, backend):
    return SoundDriver(backend, loaded[1])


@pytest.mark.parametrize("wanted", [0, 1], ids=["in mid-prompt", "with logits"])
@pytest.mark.parametrize("at", [0, 35], ids=["in the first call", "in the second"])
def test_a_piece_spoils_neither_the_steps_that_it_rides_with_nor_its_blocks(driver, backend, wanted, at):
    driver.forward(driver.piece(0, 20), driver.piece(3, 3))
    bad = spoilt(driver.piece(1, 40, wanted), at)

    given = driver.beside(driver.step(0, 2), driver.step(3), bad, driver.piece(2, 5), odd=[1])

    assert len(given) == wanted and np.isnan(given).all() and set(backend.spoiled) == {1}
    driver.release(1)
    driver.forward(driver.step(0), driver.piece(1, 3))
    assert not backend.spoiled
    driver.forward(*map(driver.step, range(SLOTS)))
    driver.verify()


@pytest.mark.parametrize("bad", [(0,), (2,), (1, 3), (0, 1, 2, 3)])
@pytest.mark.parametrize("asks", [None, [Ask(1.0)] * SLOTS], ids=["plain", "listed"])
def test_a_step_spoils_neither_the_others_nor_the_prefix_that_they_share(driver, backend, bad, asks):
    driver.forward(driver.piece(0, 10))
    for slot in (1, 2):
        driver.share(0, slot, 8)
    driver.forward(driver.piece(1, 1), driver.piece(3, 6))
    steps = [spoilt(step) if step.slot in bad else step for step in map(driver.step, range(SLOTS))]

    assert np.isnan(driver.beside(*steps, odd=bad, asks=asks)).all()

    assert set(backend.spoiled) == set(bad)
    for slot in bad:
        driver.rewind(slot)
    driver.beside(*map(driver.step, range(SLOTS)), odd=(), asks=asks)
    driver.verify()


@pytest.mark.parametrize("at", [1, 2, 3])
def test_a_draft_that_would_give_a_nan_costs_no_token_before_it(driver, backend, at):
    driver.forward(driver.piece(0, 6), driver.piece(1, 3))

    rows = driver.beside(spoilt(driver.step(0, 3), at), driver.step(1, 2), odd=[0])

    assert max(gap(driver.folder, driver.held[0][: 7 + row], rows[row]) for row in range(at)) < 1e-3
    assert np.isnan(rows[at:]).all() and set(backend.spoiled) == {0}
    driver.rewind(0, 4 - at)
    driver.forward(driver.step(0), driver.step(1))
    driver.verify()


@pytest.mark.parametrize("adapter", [None, ADAPTER])
@pytest.mark.parametrize("other", ["has failed", "is running", "came together"])
def test_the_engine_reuses_no_block_that_a_nan_has_left_unwritten(driver, backend, other, adapter):
    """The bad token lies in mid-prompt, and another request wants the tokens before it."""
    engine, _ = make_engine(driver.folder, lambda _: backend, prefill_chunk_tokens=7)
    start = tuple(range(10, 30))
    bad = Request(1, "", 2, input_ids=(*start, BAD, *range(40, 75)), adapter_id=adapter)
    good = Request(2, "", 3, input_ids=(*start, *range(80, 115)), adapter_id=adapter)
    expected = run_alone(engine, replace(good, scope="alone"))
    # With it running, prompts go in pieces.
    running = engine.prefill(5, [Request(3, "a", 18, Sampling(logit_bias=((9, 99.0),)))])

    steps = [running, engine.prefill(0, [bad, good] if other == "came together" else [bad])]
    outputs = finish(engine, *steps) if other == "has failed" else {}
    later = [] if other == "came together" else [engine.prefill(1, [good])]
    outputs |= finish(engine, *([] if outputs else steps), *later)

    assert [bool(each.error) for each in outputs[1]] == [True] and len(outputs[3]) == 18
    assert token_ids(outputs[2]) == token_ids(expected) and outputs[2][0].cached_tokens < len(start)
    assert outputs[2][-1].token.logprob == pytest.approx(expected[-1].token.logprob, abs=1e-4)


def with_extremes(tiny_model, scratch, aversion):
    """Each of the two tokens alone has a dimension of the embedding."""

    def edit(weights):
        embedding = weights["model.embed_tokens.weight"]
        embedding[:, :2] = embedding[[HUGE, AVERSE]] = 0
        embedding[HUGE, 0] = embedding[AVERSE, 1] = 1
        weights["model.layers.0.input_layernorm.weight"][:2] = 1
        weights["model.layers.0.self_attn.q_proj.weight"][:, :2] = torch.tensor([0.0, aversion])
        weights["model.layers.0.self_attn.k_proj.weight"][:, :2] = torch.tensor([6000.0, -aversion])

    return edited_copy(tiny_model("llama", tie_word_embeddings=False), scratch / "model", None, edit)


@pytest.fixture(scope="module")
def extreme(tiny_model, tmp_path_factory):
    folder = with_extremes(tiny_model, tmp_path_factory.mktemp("extreme"), 17)
    return native.load(folder, dtype="float16", **native.FEWEST_GRAPHS), folder, 0.05


@pytest.mark.parametrize("where", ["recycled blocks", "the shared list", "a rejected draft"])
def test_huge_keys_that_a_request_does_not_see_do_not_fail_it(extreme, where):
    driver = SoundDriver(*extreme)
    driver.forward(ForwardSpan(0, 0, [HUGE] * 16, 0))
    if where == "recycled blocks":
        driver.release(0)
    driver.forward(driver.piece(1, 5), driver.piece(2, 1))
    if where == "a rejected draft":
        driver.beside(ForwardSpan(1, 5, [HUGE] * 3, 3, True), odd=[1])
        driver.rewind(1, 3)
    reader = [ForwardSpan(0, 16, [HUGE] * 6)] * (where == "the shared list")

    with native.recording() as runs:
        driver.forward(driver.step(1), driver.step(2), *reader)

    assert any(shape.kind == "clear" for shape, _ in runs), "nothing overflowed"
    assert extreme[0]._unexplained
    driver.verify()


def test_a_far_negative_score_still_outweighs_the_keys_of_other_requests(extreme):
    driver = SoundDriver(*extreme)
    driver.forward(ForwardSpan(0, 0, [AVERSE]), driver.piece(1, 9), driver.piece(2, 2))
    driver.verify()


def test_a_score_below_the_mask_fails_its_request_and_no_other(tiny_model, tmp_path):
    folder = with_extremes(tiny_model, tmp_path, 1e15)
    driver = SoundDriver(native.load(folder, **native.PLAIN_GRAPHS), folder)
    own = driver.beside(ForwardSpan(0, 0, [AVERSE]), driver.piece(1, 9), driver.piece(2, 2), odd=[0])
    assert np.isnan(own).all()
    driver.verify()


def test_logits_that_overflow_in_float16_cost_only_their_own_row(tiny_model, tmp_path):
    sound = tiny_model("llama", tie_word_embeddings=False)
    logits = np.concatenate([oracle(sound).logits([token]) for token in (3, 4, 5, 6)])
    column = int((np.abs(logits[0]) - 2 * np.abs(logits[1:]).max(0)).argmax())

    def magnify(weights):
        weights["lm_head.weight"][column] *= 70_000 / abs(logits[0, column])

    backend = native.load(
        edited_copy(sound, tmp_path / "m", None, magnify), dtype="float16", **native.FEWEST_GRAPHS
    )
    steps = native.firsts(backend, 3, 4, 5, 6)
    for given in (backend.forward(steps), backend.step(steps, [Ask(1.0)] * 4)):
        assert not np.isfinite(given[0]).all()
        np.testing.assert_allclose(
            np.delete(given[1:], column, 1), np.delete(logits[1:], column, 1), atol=0.05
        )


def test_an_infinite_embedding_goes_to_the_device_as_a_nan(tiny_model, tmp_path):
    sound = tiny_model("llama", tie_word_embeddings=False)
    backend = native.load(with_nan(sound, tmp_path, math.inf), **native.FEWEST_GRAPHS)
    assert np.isnan(backend.forward(native.firsts(backend, BAD))).all()


def test_a_nan_that_the_runtime_reports_is_explained(backend, monkeypatch):
    def failing(*arguments):
        raise RuntimeError("Failed to execute the model status=1003 message=Numerical Error")

    monkeypatch.setattr(torch.ops.neuron, "_parallel_executor_run", failing)
    with pytest.raises(SetupError, match="computed a NaN"):
        backend.forward(native.firsts(backend, BAD))
