"""The ways from a quantised checkpoint to a server."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from launcher.commands.export import export
from shard.backends.cpu.plain import PlainBackend
from shard.checkpoint.spec import ModelSpec
from tests.backends.contract import Driver
from tests.support import native
from tests.support.adapters import ADAPTERS, adapter_oracle, verdict, write_adapter
from tests.support.checkpoints import (
    assert_serves_like,
    edit_json,
    options,
    plan,
    served_dir,
    to_pickle,
)
from tests.support.cpu import cpu_backend, rewrite
from tests.support.models import oracle, write_featured_model
from tests.support.quantised import quantise

SMALL = {"max_batch_size": 2, "max_input_tokens": 32, "max_total_tokens": 64}
FLOAT32 = {"dtype": "float32", **SMALL}


def settings_taken_from(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", drop=["quantization_config"])
    return settings


def with_idle_tensors(tensors):
    """AutoGPTQ's biases, and the scales of a quantised KV cache."""
    biases = {k.replace("scales", "bias"): 0 * each[0].abs() for k, each in tensors.items() if "scales" in k}
    return tensors | biases | {f"model.layers.0.self_attn.{x}_scale": torch.ones(()) for x in "kv"}


def test_the_files_are_served_in_place_and_in_16_bits(machine, jobs, twins):
    folder = twins("awq").quantised
    config = plan(folder, **SMALL).config

    assert (config.dtype, jobs) == ("bfloat16", [])
    assert (served_dir(folder) / "model.safetensors").resolve() == folder / "model.safetensors"


def test_tensors_that_play_no_part_are_left_out(machine, twins):
    pair = twins("gptq")

    assert_serves_like(plan(rewrite(pair.quantised, with_idle_tensors), **FLOAT32).config, pair.expanded)


@pytest.mark.parametrize("scheme", ["gptq-act-order", "fp8"])
def test_a_pickle_is_converted_as_it_is_stored(machine, jobs, twins, scheme):
    pair = twins(scheme)
    to_pickle(pair.quantised, lambda tensors: {f"module.{name}": each for name, each in tensors.items()})

    assert_serves_like(plan(pair.quantised, **FLOAT32).config, pair.expanded)
    assert jobs == ["convert"]


def test_modelopt_s_own_file_is_enough_even_on_the_hub(hub, twins):
    pair = twins("modelopt-nvfp4")
    settings_taken_from(pair.quantised)
    stated = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": []}
    edit_json(pair.quantised / "hf_quant_config.json", producer={"name": "modelopt"}, quantization=stated)
    hub.publish("maker/tiny-nvfp4", pair.quantised)

    assert_serves_like(plan("maker/tiny-nvfp4", **FLOAT32).config, pair.expanded)


def test_auto_gptq_s_own_file_is_enough(machine, twins):
    pair = twins("gptq-3-bit")
    settings_taken_from(pair.quantised)
    edit_json(pair.quantised / "quantize_config.json", bits=3, group_size=16, desc_act=False)

    assert_serves_like(plan(pair.quantised, **FLOAT32).config, pair.expanded)


def test_the_settings_may_be_the_text_model_s(machine, tmp_path):
    pair = quantise(write_featured_model(tmp_path / "llava", "llava"), tmp_path, "fp8")
    text = json.loads((pair.quantised / "config.json").read_text())["text_config"]
    text["quantization_config"] = settings_taken_from(pair.quantised)
    edit_json(pair.quantised / "config.json", text_config=text)

    assert_serves_like(plan(pair.quantised, **FLOAT32).config, pair.expanded)


@pytest.mark.parametrize("family", ["phi3", "mixtral", "olmo"])
def test_fused_projections_experts_and_transformers_own_families(tiny_model, tmp_path, family):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    pair = quantise(tiny_model(family, **sizes if family == "olmo" else {}), tmp_path, "fp8")

    Driver(cpu_backend(pair.quantised), pair.expanded).score(0, 12)


def test_transformers_is_not_given_the_idle_tensors(machine, twins):
    pair = twins("gptq")
    config = plan(rewrite(pair.quantised, with_idle_tensors), **FLOAT32).config

    Driver(PlainBackend(config, ModelSpec.of(config)), pair.expanded).score(0, 12)


@pytest.mark.slow
def test_our_int8_is_made_from_the_expanded_weights(twins):
    fields = {"quantize": "int8", "speculate": 0, **native.PLAIN_GRAPHS}
    pair = twins("awq")
    ours, expected = (Driver(native.load(each, **fields), pair.expanded, 1).score(0, 12) for each in pair)

    assert ours[0].tolist() == expected[0].tolist()


@pytest.fixture
def qlora(twins, tmp_path):
    """An adapter that names a base in NF4, and that base's twins."""
    pair = twins("nf4-double")
    adapter = write_adapter(tmp_path / "adapter", pair.expanded, **ADAPTERS["everywhere"])
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(pair.quantised))
    return adapter, pair


def assert_adapted(folder, adapter, pair):
    tokens = range(5, 17)
    expected = adapter_oracle(pair.expanded, adapter).logits(tokens)
    assert abs(oracle(folder).logits(tokens) - expected).max() < 1e-3


@pytest.mark.slow
def test_a_qlora_adapter_is_merged_onto_its_expanded_base(machine, jobs, qlora):
    adapter, pair = qlora
    exact, usual = plan(adapter, **FLOAT32), served_dir(adapter)

    assert not exact.spec.is_quantised
    assert_adapted(exact.config.model_dir, adapter, pair)
    stored = load_file(usual / "model.safetensors")
    assert {each.dtype for name, each in stored.items() if "_proj." in name} == {torch.bfloat16}


@pytest.mark.slow
def test_the_merged_model_keeps_nothing_that_only_a_quantised_one_may_hold(machine, jobs, twins, tmp_path):
    pair = twins("gptq")
    adapter = write_adapter(tmp_path / "adapter", pair.expanded, **ADAPTERS["everywhere"])
    base = rewrite(pair.quantised, with_idle_tensors)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    merged = served_dir(adapter, **FLOAT32)

    assert (
        load_file(merged / "model.safetensors").keys()
        == load_file(pair.expanded / "model.safetensors").keys()
    )
    assert_adapted(merged, adapter, pair)


@pytest.mark.slow
def test_one_that_needs_peft_is_merged_too(machine, jobs, twins, tmp_path):
    pair = twins("nf4-double")
    adapter = write_adapter(tmp_path / "adapter", pair.expanded, target_modules=["q_proj"], use_dora=True)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(pair.quantised))

    assert_adapted(plan(adapter, **FLOAT32).config.model_dir, adapter, pair)


@pytest.mark.slow
def test_it_serves_beside_a_copy_of_its_base(machine, qlora, tmp_path):
    adapter, pair = qlora
    copy = shutil.copytree(pair.quantised, tmp_path / "elsewhere")
    driver = Driver(cpu_backend(copy, lora_adapters=(("mine", str(adapter)),)), pair.expanded)
    driver.oracle = adapter_oracle(pair.expanded, adapter)

    assert verdict(copy, adapter)[0] == "ok"
    driver.forward(driver.piece(0, 12)._replace(adapter=1))
    driver.verify()


@pytest.mark.slow
def test_an_artifact_keeps_the_weights_as_they_are_stored(machine, jobs, twins, tmp_path):
    pair, artifact = twins("awq"), tmp_path / "artifact"

    export(options(pair.quantised, emulate=True, **FLOAT32), artifact)

    assert (artifact / "model.safetensors").read_bytes() == (
        pair.quantised / "model.safetensors"
    ).read_bytes()
    assert_serves_like(plan(artifact, emulate=True).config, pair.expanded)
