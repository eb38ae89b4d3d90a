import pytest
import torch

from shard.backends.cpu import decoder, weights
from shard.backends.cpu.linear import Linear
from shard.types import SetupError
from tests.backends.adapter_contract import AdapterContract, AdapterDriver, run_mixed_batch
from tests.support.adapters import three_adapters
from tests.support.cpu import cpu_backend, stored_as
from tests.support.models import featured_model


def mixed(model_dir, **fields):
    return cpu_backend(model_dir, lora_adapters=three_adapters(model_dir), **fields)


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=["torch", "kernels"])
def stored(request):
    """The checkpoint's dtype decides how a step is computed."""
    return request.param


@pytest.fixture(scope="module")
def model_dir(stored, tmp_path_factory):
    return stored_as(stored, featured_model("llama"), tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def backend(model_dir):
    return mixed(model_dir)


class TestAdapters(AdapterContract):
    pass


@pytest.mark.parametrize("name", ["phi3", "gemma2", "granite", "qwen3", "arcee"])
def test_adapters_meet_each_family_s_features(name, stored, tmp_path):
    folder = stored_as(stored, featured_model(name), tmp_path)
    run_mixed_batch(AdapterDriver(mixed(folder), folder))


def test_an_adapter_s_rows_are_cut_across_passes(model_dir, monkeypatch):
    for name, size in (("STEP_ROWS", 3), ("STRETCH_TOKENS", 8), ("PASS_TOKENS", 24)):
        monkeypatch.setattr(decoder, name, size)
    run_mixed_batch(AdapterDriver(mixed(model_dir), model_dir))


@pytest.mark.parametrize("rows_too", [False, True])
def test_adapters_hold_in_16_bits(model_dir, monkeypatch, rows_too):
    if rows_too:
        monkeypatch.setattr(weights, "fastest_linear", lambda *_: (Linear, torch.float16))
    run_mixed_batch(AdapterDriver(mixed(model_dir, dtype="float16"), model_dir, 0.06))


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_the_path_through_transformers_refuses_adapters_by_name(tiny_model, family):
    with pytest.raises(SetupError, match=f"adapters poet, coder cannot.*the {family} family"):
        cpu_backend(tiny_model(family), lora_adapters=(("poet", "/a"), ("coder", "/b")))
