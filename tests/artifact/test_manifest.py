"""The manifest as a stored format. The samples are never edited: a new version adds one."""

import json
import shutil
from pathlib import Path

import pytest

from shard.artifact.manifest import VERSION, FileRecord, Graphs, Manifest
from shard.backends.neuron.library.support import buckets
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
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


@pytest.mark.parametrize(("family", "more"), [("llama", set()), ("gpt2", {1024})])
def test_the_buckets_of_version_1_are_still_those_that_serve_builds(family, more):
    """serve works them out again, so other buckets would have it refuse every artifact in use."""
    graphs = Manifest.read(SAMPLE).graphs
    config = ShardConfig(
        "", max_input_tokens=graphs.max_input_tokens, max_total_tokens=graphs.max_total_tokens
    )
    prompt, decode = buckets(ModelSpec.from_config({"model_type": family}), config)

    assert (list(prompt), list(decode)) == (sorted({*graphs.prompt_buckets, *more}), graphs.decode_buckets)


def test_what_is_written_is_the_sample_of_the_current_version(tmp_path):
    sample = SAMPLE.with_name(f"manifest-v{VERSION}.json")
    Manifest.read(sample).write(tmp_path / "written")

    assert json.loads((tmp_path / "written").read_text()) == json.loads(sample.read_text())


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
