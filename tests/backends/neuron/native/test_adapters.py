"""LoRA adapters in the native graphs, against peft."""

import pytest

from shard.backends.neuron.failures import NeffMismatch
from shard.backends.neuron.native import compiling
from shard.backends.neuron.native.compiling import compile_graphs
from shard.backends.neuron.native.profile import PROFILE
from shard.backends.neuron.native.sdk.torch_neuronx import TorchNeuronx
from shard.types import SetupError
from tests.backends.adapter_contract import AdapterContract, AdapterDriver, run_mixed_batch
from tests.backends.contract import Driver
from tests.support import native
from tests.support.adapters import adapter_oracle, three_adapters, write_adapter
from tests.support.models import featured_model

ROOM = {"max_loras": 3, "max_lora_rank": 8, **native.PLAIN_GRAPHS}


def mixed(model_dir, **fields):
    return native.load(model_dir, **{"lora_adapters": three_adapters(model_dir), **ROOM, **fields})


@pytest.fixture(scope="module")
def model_dir():
    return featured_model("llama")


@pytest.fixture(scope="module", params=[1, 2])
def backend(model_dir, request):
    return mixed(model_dir, num_cores=request.param)


class TestAdapters(AdapterContract):
    pass


@pytest.mark.parametrize(
    ("name", "fields", "tolerance"),
    [
        ("phi3", {"num_cores": 2, "max_loras": 4, "max_lora_rank": 11}, 5e-4),
        ("gemma2", {"num_cores": 3}, 5e-4),
        ("qwen3", {"num_cores": 4}, 5e-4),
        ("arcee", {"num_cores": 2}, 5e-4),
        ("llama", {"num_cores": 2, "dtype": "float16"}, 0.06),
    ],
)
def test_other_families_cores_and_types(name, fields, tolerance):
    folder = featured_model(name)
    run_mixed_batch(AdapterDriver(mixed(folder, **fields), folder, tolerance))


def test_a_mixture_of_experts_takes_adapters_of_its_attention(tiny_model, tmp_path):
    folder = tiny_model("mixtral")
    adapter = write_adapter(tmp_path, folder, r=2, target_modules=["q_proj", "o_proj"])
    driver = Driver(native.load(folder, lora_adapters=(("a", str(adapter)),), num_cores=2, **ROOM), folder)
    driver.oracle = adapter_oracle(folder, adapter)
    driver.forward(driver.piece(0, 9)._replace(adapter=1))
    driver.verify()


def test_an_export_serves_any_adapters_within_its_room(model_dir, tmp_path, monkeypatch):
    compile_graphs(*native.settings(model_dir, **ROOM), tmp_path, 1, lambda *_: None)
    monkeypatch.setattr(compiling, "open_compiler", None)
    run_mixed_batch(AdapterDriver(mixed(model_dir, compiled_dir=str(tmp_path)), model_dir))
    native.exercise(Driver(mixed(model_dir, compiled_dir=str(tmp_path), lora_adapters=()), model_dir))
    with pytest.raises(NeffMismatch, match="--max-loras 3, not 4; --max-lora-rank 8, not 9"):
        mixed(model_dir, compiled_dir=str(tmp_path), max_loras=4, max_lora_rank=9)


@pytest.mark.parametrize(
    ("room", "words"),
    [
        ({"max_loras": 2}, "none for 'uneven'.*--max-loras 3"),
        ({"max_loras": 0, "max_lora_rank": 0}, "none for 'everywhere', 'attention'"),
        ({"max_lora_rank": 7}, "'everywhere' has rank 8.*--max-lora-rank 8"),
    ],
)
def test_more_or_larger_adapters_are_refused_before_compiling(model_dir, monkeypatch, room, words):
    monkeypatch.setattr(compiling, "written", None)
    with pytest.raises(SetupError, match=words):
        mixed(model_dir, **room)


def test_the_profile_counts_what_the_room_takes(model_dir, monkeypatch):
    upload, sizes = TorchNeuronx.upload, []
    monkeypatch.setattr(
        TorchNeuronx,
        "upload",
        lambda own, shards: sizes.append(sum(s.nbytes for s in shards)) or upload(own, shards),
    )
    uploaded, needs = [], []
    for room in (native.PLAIN_GRAPHS, ROOM):
        native.load(model_dir, num_cores=2, **room)
        uploaded.append(sum(sizes))
        sizes.clear()
        needs.append(PROFILE.memory(*reversed(native.settings(model_dir, num_cores=2, **room))))
    assert needs[1].weights - needs[0].weights == pytest.approx(uploaded[1] - uploaded[0], rel=0.01)
    assert needs[1].weights > needs[0].weights and needs[1].host > needs[0].host
