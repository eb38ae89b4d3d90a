"""Five set-ups that, with other tools, fail late and obscurely."""

import shutil

import pytest

from launcher.commands.doctor import doctor
from launcher.commands.export import export
from shard.types import SetupError
from tests.support.checkpoints import (
    LFS_POINTER,
    LLAMA_2_13B,
    assert_says,
    assert_serves_like,
    config_only,
    edit_json,
    options,
    plan,
    refusal,
    to_pickle,
)
from tests.support.hosts import SDK_2_25
from tests.support.neuron import using


def test_llama_2_on_a_small_host_with_neffs_for_another_sdk(hub, exported, inf2, copy_of, tmp_path):
    hub.publish("team/compiled", exported())
    big = config_only(tmp_path / "13b", LLAMA_2_13B)
    (big / "model.safetensors").touch()
    hub.publish("team/13b", big)
    inf2.set_memory(16)

    too_big = refusal("team/13b", quantize="int8")
    assert_says(too_big, "too little host memory to compile", "24.2 GiB of weights", "neuron-shard export")

    to_pickle(offloaded := copy_of(), lambda t: t | {"lm_head.weight": t["lm_head.weight"].to("meta")})
    assert_says(refusal(offloaded), "meta tensors, which have a shape and no data: lm_head.weight")

    inf2.install({"transformers-neuronx": "0.13.985", "torch-neuronx": "2.7.0.2.8.6734"})
    inf2.install({"neuronx-cc": "2.19.8089.0", "libneuronxla": "2.2.4410.0"})
    assert_says(
        refusal("team/compiled"),
        "packages.transformers-neuronx is 0.13.985 here and 0.13.1216",
        "packages.neuronx-cc is 2.19.8089.0 here and 2.20.9961.0",
    )
    assert "model.safetensors" not in hub.downloads


def test_gpt2_with_a_library_newer_than_its_torch_neuronx(inf2, tiny_model, jobs):
    inf2.install({"torch-neuronx": "2.5.1.2.4.0", "torch": "2.5.1"})

    assert_says(
        refusal(tiny_model("gpt2")),
        "not from one SDK release",
        "transformers-neuronx 0.13.1216 is from SDK 2.25.0",
        "torch-neuronx 2.5.1.2.4.0 is from SDK 2.21.0 to 2.21.1",
        "install SDK 2.25.0 as one set: ",
        "'torch-neuronx==2.7.0.2.9.9357'",
    )
    assert jobs == []


def test_compiling_on_a_host_without_a_device_for_sagemaker(
    machine, jobs, tiny_model, tmp_path, logs, capsys
):
    wanted = options(tiny_model(), max_batch_size=3, dtype="float32", instance_type="ml.inf2.xlarge")
    artifact = tmp_path / "artifact"
    with pytest.raises(SetupError, match="The Neuron SDK is not installed.* pip install --extra-index-url"):
        export(wanted, artifact)

    machine.install(SDK_2_25)
    logs.clear()
    with using("double"):
        export(wanted, artifact)
        assert not any("no /dev/neuron" in line or "no Neuron device" in line for line in logs)
        assert f"neuron-shard serve {artifact}" in logs[-3]

        assert doctor(options(artifact, instance_type="ml.inf2.xlarge", sagemaker=True)) == 0
        assert doctor(options(artifact, instance_type="ml.inf2.xlarge", max_batch_size=4)) == 1
        assert "max_batch_size is 4 (from --max-batch-size) and 3 in" in capsys.readouterr().out

        machine.become("inf2.xlarge")
        assert_serves_like(plan(artifact, sagemaker=True).config, tiny_model())
    assert jobs == ["compile"]


def test_a_qlora_fine_tune_of_llama_2_13b_with_only_safetensors(hub, inf2, tiny_model, tmp_path):
    base = config_only(tmp_path / "13b", LLAMA_2_13B)
    for name in ("model.safetensors", "tokenizer.json"):
        shutil.copy(tiny_model() / name, base)
    hub.publish("team/13b", base)
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    edit_json(adapter / "adapter_config.json", peft_type="LORA", base_model_name_or_path="team/13b")
    shutil.copy(tiny_model() / "model.safetensors", adapter / "adapter_model.safetensors")

    message = refusal(adapter, max_batch_size=4, max_total_tokens=4096)

    assert_says(message, "does not fit in device memory", "full at 2", "--quantize int8")
    assert "model.safetensors" not in hub.downloads
    assert not list(tiny_model().glob("*.bin"))
    assert_serves_like(plan(tiny_model(), dtype="float32").config, tiny_model())


def test_zephyr_from_a_clone_without_lfs_and_then_from_its_artifact(exported, inf2, copy_of, tiny_model):
    zephyr = tiny_model("mistral", sliding_window=128)
    clone = copy_of("mistral", sliding_window=128)
    (clone / "model.safetensors").write_text(LFS_POINTER)
    with pytest.raises(SetupError, match="model.safetensors is a Git LFS pointer.* git lfs pull"):
        exported(clone)

    shutil.copy(zephyr / "model.safetensors", clone)
    inf2.become("inf2.24xlarge", devices=6)
    config = plan(exported(clone, num_cores=4, max_batch_size=3, dtype="float32")).config

    assert (config.num_cores, config.max_batch_size, config.max_total_tokens) == (4, 3, 128)
    assert_serves_like(config, zephyr)
