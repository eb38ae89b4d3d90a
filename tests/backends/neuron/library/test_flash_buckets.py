"""Llama's long prompt graphs run a kernel of their own: the log says so, and the self-check tries them."""

import pytest

from shard.backends.neuron.library import layout
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.emulator import kernels
from shard.engine.selfcheck import check_slots
from shard.text import Vocabulary
from shard.types import SetupError
from tests.support import neuron


@pytest.mark.parametrize(
    ("family", "total", "flash", "advice"),
    [
        ("llama", 4095, (), ""),
        ("llama", 4096, (4096,), ""),
        ("llama", 5024, (4096, 5024), "--max-total-tokens 4864 or 5120"),
        ("mistral", 5024, (), ""),
    ],
)
def test_the_log_names_them_and_warns_of_an_odd_one(logs, family, total, flash, advice):
    settings = ModelSpec.from_config({"model_type": family}), ShardConfig("", "", "neuron", 1, 4000, total)
    assert layout.flash_buckets(*settings) == flash
    layout.log_flash_buckets(*settings)
    assert len(logs) == bool(flash) + bool(advice)
    assert advice in "".join(logs[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "width"),
    [
        ({"max_total_tokens": 4100}, 4100),
        ({"max_total_tokens": 4096, "optimum_graphs": True, "prompt_buckets": (64, 4096)}, 4096),
    ],
    ids=["continuous", "static"],
)
def test_the_self_check_finds_a_faulty_kernel(tiny_model, monkeypatch, shape, width):
    folder = tiny_model("llama", max_position_embeddings=8192, num_hidden_layers=1)
    backend = neuron.load("emulated", folder, max_batch_size=1, **shape)
    check_slots(backend, Vocabulary.load(folder))
    sound = kernels._CUSTOM_CALLS["AwsNeuronCustomNativeKernel"]

    def without_its_last_tile(*arguments):
        attended = sound(*arguments).clone()
        attended[:, -4:] = 0
        return attended

    monkeypatch.setitem(kernels._CUSTOM_CALLS, "AwsNeuronCustomNativeKernel", without_its_last_tile)
    with pytest.raises(SetupError, match=f"prompts of {width} tokens and the decode graph disagree"):
        check_slots(backend, Vocabulary.load(folder))
