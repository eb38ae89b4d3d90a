"""encoder-v1.json is from an export of the tiny BERT at revision 1. Later releases must feed such graphs."""

import json
import shutil
from pathlib import Path

import pytest

from shard.backends.load import load_encoder
from shard.backends.neuron.native.record import ENCODER_FORMAT, EncoderRecord
from shard.types import SetupError
from tests.answering.models import load, settings, traced
from tests.artifact.pin_exports import EXPORTS


def test_the_graphs_of_revision_1_take_what_the_host_gives(tiny_encoder, tmp_path):
    shutil.copy(Path(__file__).with_name("encoder-v1.json"), tmp_path / ENCODER_FORMAT.file)
    (stored,) = EncoderRecord.read(tmp_path).graphs
    graph = traced(settings(tiny_encoder(), "neuron", 64, max_batch_size=1))[stored.shape]
    assert (stored.file, stored.inputs, stored.outputs) == (
        "prompt-1x64-64.neff",
        graph.inputs,
        graph.outputs,
    )


def test_a_damaged_record_is_named(tmp_path):
    (tmp_path / ENCODER_FORMAT.file).write_text('{"graphs": [{')
    with pytest.raises(SetupError, match="encoder.json is damaged"):
        EncoderRecord.read(tmp_path)


def test_inputs_that_changed_places_fail_the_checksum(tiny_encoder, tmp_path):
    load(tiny_encoder(), "neuron", tmp_path, length=64, max_batch_size=1)
    stored = json.loads((tmp_path / ENCODER_FORMAT.file).read_text())
    inputs = stored["graphs"][0]["inputs"]
    inputs[2], inputs[3] = inputs[3], inputs[2]
    (tmp_path / ENCODER_FORMAT.file).write_text(json.dumps(stored))

    with pytest.raises(SetupError, match="does not match its checksum"):
        EncoderRecord.read(tmp_path)


def test_another_models_neff_is_not_loaded(tiny_encoder, tmp_path):
    shape = {"length": 64, "max_batch_size": 1}
    for name, model in (("ours", tiny_encoder()), ("other", tiny_encoder(hidden_act="relu"))):
        load(model, "neuron", tmp_path / name, **shape)
    shutil.copy(tmp_path / "other/prompt-1x64-64.neff", tmp_path / "ours")

    with pytest.raises(SetupError, match="comes from another export"):
        load_encoder(settings(tiny_encoder(), "neuron", compiled_dir=str(tmp_path / "ours"), **shape))


@pytest.mark.parametrize(
    ("fields", "words"), [({"dtype": "bfloat16"}, "not 384 in bf16"), ({"length": 400}, "not 400 in f32")]
)
def test_settings_that_the_graphs_were_not_compiled_for_are_refused(fields, words):
    artifact = EXPORTS / "807a4c4/encoder-bert"

    with pytest.raises(SetupError, match=f"up to 384 tokens in f32, {words}"):
        load_encoder(settings(artifact, "neuron", compiled_dir=str(artifact / "compiled"), **fields))
