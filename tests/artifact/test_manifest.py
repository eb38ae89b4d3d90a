"""The manifest as a stored format. The samples are never edited: a new version adds one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from shard.artifact.manifest import VERSION, FileRecord, Graphs, Manifest
from shard.types import SetupError
from tests.support.checkpoints import assert_says, edit_json

SAMPLE = Path(__file__).with_name("manifest-v1.json")


def complaint(tmp_path, **changes):
    path = Path(shutil.copy(SAMPLE, tmp_path))
    edit_json(path, **changes)
    with pytest.raises(SetupError) as caught:
        Manifest.read(path)
    return str(caught.value)


def test_version_1_opens_whole():
    assert Manifest.read(SAMPLE) == Manifest(
        model_id="example/tuned-llama",
        model_sha="0123456789abcdef0123456789abcdef01234567",
        graphs=Graphs(
            max_batch_size=4,
            max_input_tokens=500,
            max_total_tokens=2048,
            prompt_buckets=[128, 256, 512, 2048],
            decode_buckets=[128, 512, 2048],
            dtype="float16",
            num_cores=2,
            quantize="int8",
            enable_prefill_logprobs=True,
            emulated=False,
            compiler_flags="-O1",
            packages={
                "transformers-neuronx": "0.13.1216",
                "neuronx-cc": "2.20.9961.0",
                "libneuronxla": "2.2.8201.0",
                "torch-neuronx": "2.7.0.2.9.9357",
                "torch": "2.7.0",
                "transformers": "4.48.3",
            },
        ),
        files={
            "config.json": FileRecord(689, "c" * 64),
            "model.safetensors": FileRecord(13_476_839_424, "e" * 64),
            "compiled/1b83220d4f6f5af2b9b6.neff": FileRecord(2664, "f" * 64),
        },
        created_by="0.1.0",
    )


def test_version_2_opens_whole():
    manifest, older = Manifest.read(SAMPLE.with_name("manifest-v2.json")), Manifest.read(SAMPLE).graphs

    assert manifest.graphs == replace(
        older,
        prompt_buckets=[128, 256],
        packages={name: version for name, version in older.packages.items() if "transformers" not in name},
        neuron_engine="native",
        settings={"speculate": 4},
        parameters={"layout_revision": 1, "drafts": 4},
    )
    assert manifest.files["compiled/graphs.json"] == FileRecord(80213, "d" * 64)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_what_is_written_is_the_sample_of_its_version(version, tmp_path):
    sample = SAMPLE.with_name(f"manifest-v{version}.json")
    Manifest.read(sample).write(tmp_path / "written")

    assert json.loads((tmp_path / "written").read_text()) == json.loads(sample.read_text())


def test_version_1_always_means_the_library_engine(tmp_path):
    path = Path(shutil.copy(SAMPLE, tmp_path))
    edit_json(path, graphs=json.loads(SAMPLE.read_text())["graphs"] | {"neuron_engine": "native"})

    assert Manifest.read(path) == Manifest.read(SAMPLE)
    assert_says(complaint(tmp_path, version=2), "graphs.neuron_engine is missing")


@pytest.mark.parametrize(("name", "value"), [("num_cores", "2"), ("num_cores", True), ("emulated", "false")])
def test_no_value_is_converted(name, value, tmp_path):
    graphs = json.loads(SAMPLE.read_text())["graphs"] | {name: value}

    assert_says(complaint(tmp_path, graphs=graphs), f"graphs.{name} is {json.dumps(value)}; it must be")


def test_a_newer_version_is_refused_before_its_fields_are_read(tmp_path):
    message = complaint(tmp_path, version=VERSION + 1, created_by="9.0.0", drop=["graphs", "files"])

    assert_says(message, f"version {VERSION + 1}, written by neuron-shard 9.0.0", "upgrade neuron-shard")


def test_an_unknown_field_is_passed_over(tmp_path):
    path = Path(shutil.copy(SAMPLE, tmp_path))
    edit_json(path, remark="added by a later release")

    assert Manifest.read(path) == Manifest.read(SAMPLE)


@pytest.mark.parametrize("name", json.loads(SAMPLE.read_text()))
def test_a_missing_field_is_named(name, tmp_path):
    assert_says(complaint(tmp_path, drop=[name]), f"{name} is missing")


@pytest.mark.parametrize("name", json.loads(SAMPLE.read_text())["graphs"])
def test_a_field_of_the_wrong_kind_is_named(name, tmp_path):
    graphs = json.loads(SAMPLE.read_text())["graphs"] | {name: [1.5]}

    assert_says(complaint(tmp_path, graphs=graphs), f"graphs.{name} is [1.5]; it must be")


@pytest.mark.parametrize("name", ["../secret", "/etc/hosts"])
def test_a_file_outside_the_artifact_is_refused(name, tmp_path):
    assert_says(complaint(tmp_path, files={name: {"size": 1, "sha256": ""}}), name, "inside the artifact")
