"""encoder-v1.json is from an export of the tiny BERT at revision 1. Later releases must feed such graphs."""

import shutil
from pathlib import Path

import pytest

from shard.answering.graphs import trace_graphs
from shard.answering.shapes import RECORD_FILE, EncoderRecord
from shard.types import SetupError
from tests.answering.models import settings


def test_the_graphs_of_revision_1_take_what_the_host_gives(tiny_encoder, tmp_path):
    shutil.copy(Path(__file__).with_name("encoder-v1.json"), tmp_path / RECORD_FILE)
    (stored,) = EncoderRecord.read(tmp_path).graphs
    traced = trace_graphs(settings(tiny_encoder(), "neuron", 64, max_batch_size=1))[stored.shape]
    assert (stored.file, stored.inputs, stored.outputs) == (
        "prompt-1x64-64.neff",
        traced.inputs,
        traced.outputs,
    )


def test_a_damaged_record_is_named(tmp_path):
    (tmp_path / RECORD_FILE).write_text('{"graphs": [{')
    with pytest.raises(SetupError, match="encoder.json is damaged"):
        EncoderRecord.read(tmp_path)
