"""The graphs of the tasks that generate nothing, against stock graphs and on real XLA."""

import tempfile
from pathlib import Path

import pytest

from launcher.front.answers.spans import Passage
from shard.emulator.hlo import read_hlo
from tests.answering import models
from tests.answering.questions import CAFE
from tests.audit import test_xla
from tests.audit.ours import SUBJECTS, Subject
from tests.audit.test_against_stock import new_facts
from tests.audit.test_xla import xla  # noqa: F401
from tests.support.models import featured_model

_TRACED_BERT = "torch-neuronx writes it for every exact GELU, so each BERT that AWS traces has it"
NEW_IN_GRAPHS = {
    "form root tuple of one": "as a decoder's head has it: packed texts have only their states to give",
    "opcode AwsNeuronGelu": _TRACED_BERT,
    "form AwsNeuronGelu ranks 3": _TRACED_BERT,
    **{f"types AwsNeuronGelu {dtype} -> {dtype}": _TRACED_BERT for dtype in ("f32", "bf16", "f16")},
}
ENCODERS = [
    ("distilbert", {}, "float32"),
    ("bert", {"hidden_act": "relu"}, "float16"),
    ("roberta", {"hidden_act": "gelu_new"}, "bfloat16"),
]
PACKED, DECODERS = {"task": "feature-extraction"}, ["llama", "gemma2"]


def trace_encoder(folder, **settings):
    return [
        read_hlo(traced.module)
        for traced in models.traced(models.settings(folder, "neuron", **settings)).values()
    ]


def run_encoder(folder, **settings):
    """One window, and three of different lengths, which leave one row to spare."""
    tokenizer = models.tokenizer_of(folder)
    windows = [Passage(tokenizer, "a", context, 48, 0).window(0) for context in (CAFE, "b", CAFE[:20])]
    with tempfile.TemporaryDirectory() as scratch:
        encoder = models.load(folder, "neuron", Path(scratch), length=48, **settings)
    encoder.encode(windows[:1])
    encoder.encode(windows)


def test_only_the_listed_forms_are_in_no_stock_graph(tmp_path):
    modules = []
    for family, config, _ in ENCODERS:
        folder = models.write_encoder(tmp_path / family, family, **config)
        for dtype in ("float32", "bfloat16", "float16"):
            modules += trace_encoder(folder, dtype=dtype)
        modules += trace_encoder(folder, **PACKED)
    for name in DECODERS:
        modules += trace_encoder(featured_model(name), dtype="bfloat16", length=48, **PACKED)
    assert new_facts(modules) == set(NEW_IN_GRAPHS)


@pytest.mark.parametrize(
    ("family", "config", "dtype"), [pytest.param(*each, marks=test_xla.pytestmark) for each in ENCODERS]
)
def test_xla_computes_what_the_emulator_does(xla, monkeypatch, tmp_path, family, config, dtype):  # noqa: F811
    folder = models.write_encoder(tmp_path, family, **config)
    monkeypatch.setitem(
        SUBJECTS, "encoder", Subject(lambda: folder, {"dtype": dtype}, trace_encoder, run_encoder)
    )
    test_xla.test_xla_computes_what_the_emulator_does(xla, monkeypatch, "encoder")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=test_xla.pytestmark) for name in ("qwen3", "gemma2")]
)
def test_xla_computes_packed_texts_as_the_emulator_does(xla, monkeypatch, name):  # noqa: F811
    subject = Subject(lambda: featured_model(name), PACKED, trace_encoder, run_encoder)
    monkeypatch.setitem(SUBJECTS, "encoder", subject)
    test_xla.test_xla_computes_what_the_emulator_does(xla, monkeypatch, "encoder")
