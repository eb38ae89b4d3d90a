import pytest
import torch

from shard.backends.base import ForwardSpan, Span
from shard.backends.cpu.decoder import Decoder
from shard.backends.cpu.plain import PlainBackend
from tests.backends.contract import BackendContract, ForwardContract
from tests.support.cpu import cpu_backend, stored_as

MODELS = {
    "llama": (Decoder, "llama", {}),
    "llama-16-bit": (Decoder, "llama", {"tie_word_embeddings": True}),
    "mistral-window": (Decoder, "mistral", {"sliding_window": 10}),
    "qwen2-tied": (Decoder, "qwen2", {"tie_word_embeddings": True}),
    "gpt2": (PlainBackend, "gpt2", {}),
    "mixtral-window": (Decoder, "mixtral", {"sliding_window": 10}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def model_dir(model, tiny_model, tmp_path_factory):
    _, family, overrides = MODELS[model]
    folder = tiny_model(family, **overrides)
    return stored_as(torch.bfloat16, folder, tmp_path_factory.mktemp(model)) if "16-bit" in model else folder


@pytest.fixture(scope="module")
def backend(model, model_dir):
    backend = cpu_backend(model_dir)
    assert isinstance(backend, MODELS[model][0])
    return backend


class TestCpu(BackendContract):
    @pytest.mark.parametrize(
        ("call", "span", "message"),
        [
            ("prefill", Span(2, 0, [5, 10**6]), "outside the vocabulary"),
            ("decode", Span(1, 6, [-1]), "outside the vocabulary"),
            ("decode", Span(1, 9, [5]), "slot 1 .*hold"),
            ("decode", Span(2, 1, [5]), "slot 2 .*hold"),
        ],
    )
    def test_spans_that_would_read_garbage_are_refused(self, driver, call, span, message):
        driver.prefill({0: 4, 1: 6})
        overwrite = Span(3, 0, [9]) if call == "prefill" else Span(0, 3, [9])
        with pytest.raises(ValueError, match=message):
            getattr(driver.whole, call)([overwrite, span])
        driver.decode(0, 1)
        driver.verify()


@pytest.mark.parametrize("model", ["gpt2"], indirect=True)
def test_transformers_takes_only_whole_prompts_and_single_tokens(backend):
    backend.prefill([Span(1, 0, [5] * 6)])
    with pytest.raises(ValueError, match="from position 0, not from 2"):
        backend.prefill([Span(1, 2, [5])])
    with pytest.raises(ValueError, match="one token"):
        backend.decode([Span(1, 6, [5, 5])])
    backend.release(1)


@pytest.mark.parametrize("model", ["llama-16-bit", "mistral-window"], indirect=True)
class TestForward(ForwardContract):
    @pytest.mark.parametrize(
        ("span", "message"),
        [
            (ForwardSpan(1, 6, [5], wanted=2), "wants 2 rows"),
            (ForwardSpan(1, 6, [5], wanted=-1), "wants -1 rows"),
        ],
    )
    def test_malformed_spans_are_refused(self, driver, span, message):
        driver.prefill({0: 4, 1: 6})
        with pytest.raises(ValueError, match=message):
            driver.backend.forward([ForwardSpan(0, 3, [9]), span])
        driver.decode(0, 1)
        driver.verify()


def test_only_the_batched_decoder_continues_a_slot(model, backend):
    assert (
        backend.capabilities.appends == (backend.capabilities.max_drafts > 0) == (MODELS[model][0] is Decoder)
    )
