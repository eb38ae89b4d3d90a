"""Whatever disagrees with an artifact's manifest is named by the plan, before any shard reads a weight."""

import json

import pytest

from launcher.commands.export import export
from shard.artifact.integrity import SEAL
from shard.artifact.manifest import MANIFEST, Manifest
from shard.backends.load import load_backend
from shard.types import SetupError
from tests.support.checkpoints import (
    LFS_POINTER,
    assert_says,
    assert_serves_like,
    edit_json,
    finding,
    options,
    plan,
    planner,
    refusal,
    served_dir,
)
from tests.support.hosts import Machine

pytestmark = pytest.mark.slow

EDITS = {
    "format": "other",
    "version": 3,
    "model_id": "team/other",
    "model_sha": "0123",
    "created_by": "0.0.1",
    "graphs.max_batch_size": 8,
    "graphs.max_input_tokens": 100,
    "graphs.max_total_tokens": 128,
    "graphs.prompt_buckets": [256],
    "graphs.decode_buckets": [256],
    "graphs.dtype": "float16",
    "graphs.num_cores": 1,
    "graphs.quantize": "int8",
    "graphs.enable_prefill_logprobs": True,
    "graphs.emulated": True,
    "graphs.compiler_flags": "-O1",
    "graphs.packages.neuronx-cc": "2.16.372.0",
    "files.config.json.size": 1,
    "files.config.json.sha256": "0" * 64,
}
SDK_2_24 = {
    "transformers-neuronx": "0.13.985",
    "torch-neuronx": "2.7.0.2.8.6734",
    "neuronx-cc": "2.19.8089.0",
    "libneuronxla": "2.2.4410.0",
}


def edited(content, field, value):
    key = next(key for key in content if f"{field}.".startswith(f"{key}."))
    return content | {key: value if key == field else edited(content[key], field[len(key) + 1 :], value)}


def test_changing_any_one_field_of_the_manifest_names_that_field(exported):
    artifact = exported()
    original = json.loads((artifact / MANIFEST).read_text())
    covered = {part for field in EDITS for part in field.split(".")}
    assert {*original, *original["graphs"]} <= covered

    for field, value in EDITS.items():
        edit_json(artifact / MANIFEST, **edited(original, field, value))
        message = refusal(artifact)

        assert [name for name in EDITS if f" {name} " in message] == [field], message


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("max_batch_size", 8, "8 (from A_VARIABLE) and 4 in"),
        ("max_batch_size", 2, "2 (from A_VARIABLE) and 4 in"),
        ("max_total_tokens", 128, "128 (from A_VARIABLE) and 256 in"),
        ("max_input_tokens", 200, "200 (from A_VARIABLE) and 100 in"),
        ("dtype", "float16", "float16 (from A_VARIABLE) and bfloat16 in"),
        ("num_cores", 1, "1 (from A_VARIABLE) and 2 in"),
        ("quantize", "int8", "int8 (from A_VARIABLE) and unset in"),
        ("enable_prefill_logprobs", True, "true (from A_VARIABLE) and false in"),
    ],
)
def test_a_setting_that_disagrees_is_named_with_both_values_and_origins(name, value, words, exported):
    message = refusal(exported(max_input_tokens=100), origins={name: "A_VARIABLE"}, **{name: value})

    assert_says(message, f"{name} is {words} {MANIFEST}", "leave those settings unset")


def test_limits_are_derived_from_the_artifact_and_may_be_repeated(exported, tiny_model):
    artifact = exported(tiny_model(max_position_embeddings=4096), max_batch_size=4, max_total_tokens=2048)
    made = plan(artifact)
    limits = {"max_batch_size": 4, "max_input_tokens": 2047, "max_total_tokens": 2048}

    assert {name: getattr(made.config, name) for name in limits} == limits
    assert {made.origins[name] for name in limits} == {f"the artifact's {MANIFEST}"}
    assert plan(artifact, **limits, max_batch_total_tokens=16384).config == made.config


def test_another_sdk_is_reported_package_by_package_with_the_settings(exported, inf2):
    artifact = exported()
    inf2.install(SDK_2_24)

    assert_says(
        refusal(artifact, dtype="float16"),
        "dtype is float16 (from --dtype)",
        f"packages.transformers-neuronx is 0.13.985 here and 0.13.1216 in {MANIFEST}",
        "packages.neuronx-cc is 2.19.8089.0 here and 2.20.9961.0",
        "packages.torch-neuronx is",
        "packages.libneuronxla is",
        "--extra-index-url https://pip.repos.neuron.amazonaws.com 'transformers-neuronx==0.13.1216'",
    )


def test_a_laptop_without_the_sdk_can_check_an_artifact_for_an_instance(exported, tmp_path, monkeypatch):
    artifact = exported()
    Machine(tmp_path / "laptop", monkeypatch)

    assert finding("packages", artifact, instance_type="inf2.xlarge").startswith("skip")
    assert planner(artifact, instance_type="inf2.xlarge").failures == []
    assert_says(refusal(artifact), "The Neuron SDK is not installed", "there is no /dev/neuron device")


def test_another_transformers_is_a_warning_and_another_release_of_ours_is_not(exported, inf2):
    artifact = exported()
    for name in (MANIFEST, SEAL):
        edit_json(artifact / name, created_by="0.0.1")
    assert finding("graphs", artifact).startswith("ok")

    inf2.install({"transformers": "4.45.2"})
    assert_says(finding("graphs", artifact), "warn: packages.transformers is 4.45.2 here")
    assert plan(artifact).config.compiled_dir == str(artifact / "compiled")


def test_neffs_that_fail_to_match_for_an_unrecorded_reason_are_explained(exported, monkeypatch):
    config = plan(exported()).config
    monkeypatch.setattr("transformers_neuronx.base.hash_hlo", lambda graph: "from-a-patched-library.neff")

    with pytest.raises(SetupError) as caught:
        load_backend(config)
    assert_says(str(caught.value), f"The NEFFs in {config.compiled_dir} are not", "neuron-shard export")


def test_compiler_flags_need_not_be_repeated_but_may_not_differ(exported, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O1")
    artifact = exported()
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O2")
    assert_says(refusal(artifact), "compiler_flags is -O2 (from NEURON_CC_FLAGS) and -O1")

    monkeypatch.delenv("NEURON_CC_FLAGS")
    assert finding("graphs", artifact).startswith("ok")


def test_a_device_refuses_emulated_neffs_and_the_emulator_real_ones(exported, tiny_model, tmp_path):
    export(options(tiny_model(), emulate=True), tmp_path / "emulated")

    assert_says(refusal(tmp_path / "emulated"), "emulated is true", "a Neuron device cannot run its NEFFs")
    assert_says(refusal(exported(), emulate=True), "emulated is false", "leave --emulate out")


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("pattern", "spoil", "words"),
    [
        ("compiled/*.neff", lambda path: path.unlink(), "is missing"),
        ("compiled/*.neff", flip_last_byte, "has sha256"),
        ("compiled/*.neff", lambda path: path.write_text(LFS_POINTER), "is a Git LFS pointer"),
        ("model.safetensors", flip_last_byte, "has sha256"),
        ("model.safetensors", lambda path: path.write_bytes(b"cut"), "has size 3, not"),
        ("config.json", lambda path: edit_json(path, rope_theta=2.0), "has size"),
        (SEAL, lambda path: path.unlink(), "copy the artifact again"),
    ],
)
def test_a_file_that_is_lost_or_changed_is_named(pattern, spoil, words, exported):
    artifact = exported()
    spoil(path := next(artifact.glob(pattern)))

    assert_says(refusal(artifact), str(path.relative_to(artifact)), words)


def test_added_files_are_ignored_unless_a_loader_would_read_them(exported):
    artifact = exported()
    (artifact / "README.md").touch()
    assert served_dir(artifact) == artifact

    names = (
        *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
        *("special_tokens_map.json", "added_tokens.json"),
    )
    (artifact / "additional_chat_templates").mkdir()
    for name in names:
        (artifact / name).touch()
    assert_says(refusal(artifact), *(f"{name} was added" for name in names))


def test_a_chat_template_is_replaced_without_touching_the_artifact(exported, tmp_path, jobs):
    artifact = exported()
    edit_json(tmp_path / "mine.json", chat_template="mine")
    made = plan(artifact, tokenizer_config_path=str(tmp_path / "mine.json"))

    assert (
        json.loads((tmp_path / made.config.model_dir / "tokenizer_config.json").read_text())["chat_template"]
        == "mine"
    )
    assert (made.config.compiled_dir, jobs) == (str(artifact / "compiled"), ["compile"])


def test_an_artifact_keeps_its_buckets_when_the_ladder_changes(exported, tiny_model, jobs, monkeypatch):
    artifact = exported(dtype="float32")
    monkeypatch.setattr("shard.backends.neuron.library.layout._SMALLEST_BUCKET", 32)
    config = plan(artifact, max_input_tokens=20).config

    assert (config.prompt_buckets, config.decode_buckets) == ((128, 256), (128, 256))
    assert_serves_like(config, tiny_model())
    assert jobs == ["compile"]
    assert Manifest.read(exported(artifact, "again") / MANIFEST).graphs.prompt_buckets == [32, 64, 128, 256]
