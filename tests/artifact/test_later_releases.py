"""What a later release may change in a stored format, without locking an earlier export out."""

import json
import shutil
from dataclasses import replace

import pytest

from launcher.plan.preparation import prepare
from shard.backends.load import load_encoder
from shard.backends.neuron.failures import NeffMismatch
from shard.backends.neuron.native import record
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.profile import checked_layout
from shard.backends.neuron.native.record import GraphRecord
from shard.checkpoint.spec import ModelSpec
from shard.model.architecture import Head
from shard.text import Vocabulary
from tests.answering.models import ask, tokenizer_of
from tests.answering.oracle import assert_same_answers, recorded
from tests.answering.questions import QUESTIONS
from tests.artifact.pin_exports import EXPORTS, native_exports
from tests.support.checkpoints import assert_says, options, plan, refusal
from tests.support.models import assert_greedy
from tests.support.servers import NEURON_SHARD, ROOT, launched, serving

ENCODER = EXPORTS / "807a4c4/encoder-bert"
NATIVE = "shard/backends/neuron/native"

# A file, a text in it, and what a later release writes after that text.
CHANGES = [
    (f"{NATIVE}/record.py", "class GraphRecord(BaseModel, frozen=True):\n", "    pages: int = 1\n"),
    (f"{NATIVE}/record.py", "class CompiledGraph(BaseModel, frozen=True):\n", '    note: str = ""\n'),
    (
        f"{NATIVE}/bindings.py",
        '"logit_cap": model.head.cap,',
        '"--tile": layout.config.tile, "paged": False,',
    ),
    ("shard/model/blocks/attention.py", "    qkv_bias: bool = False\n", "    alibi: bool = False\n"),
    (f"{NATIVE}/layout.py", "\nREVISION = ", "1 + "),
    (f"{NATIVE}/profile.py", "parameters = {", '"page_tokens": 0, '),
    ("shard/config.py", "    emulate: bool = False\n", '    tile: int = shapes_graphs(8, "A tile")\n'),
    ("shard/artifact/manifest.py", '    neuron_engine: NeuronEngine = "library"\n', "    chips: int = 1\n"),
    (f"{NATIVE}/record.py", "    encoder_revision: int = 1\n", '    head: str = "answer"\n'),
    (f"{NATIVE}/layout.py", "\nENCODER_REVISION, ENCODER_REVISION_KEY = ", "1 + "),
]

pytestmark = pytest.mark.usefixtures("machine")


@pytest.fixture
def llama():
    if not (names := native_exports("llama")):
        pytest.skip("no native export of this revision is pinned, for which test_exports.py fails")
    return EXPORTS / names[0]


@pytest.fixture(scope="module")
def later_release(tmp_path_factory):
    code = tmp_path_factory.mktemp("later")
    for package in ("shard", "launcher"):
        shutil.copytree(ROOT / package, code / package)
    for name, anchor, addition in CHANGES:
        source = (code / name).read_text()
        assert source.count(anchor) == 1, (name, anchor)
        (code / name).write_text(source.replace(anchor, anchor + addition))
    return {"cwd": code, "env": {"PYTHONPATH": code}}


@pytest.mark.slow
def test_new_fields_settings_and_a_new_revision_leave_a_native_export_serving(llama, later_release):
    prompt = "The capital of France is"
    with serving("--model-id", llama, "--emulate", **later_release) as server:
        tokens = server.generate(prompt, max_new_tokens=8).json()["details"]["tokens"]
        assert "Compil" not in server.output()

    assert_greedy(llama, Vocabulary.load(llama).encode(prompt), [(t["id"], t["logprob"]) for t in tokens])


@pytest.mark.slow
def test_they_leave_an_encoder_export_serving_too(later_release):
    question, context, _ = QUESTIONS[0]
    command = (*NEURON_SHARD, "serve", "--model-id", ENCODER, "--emulate", "--port", 0)
    with launched(*command, **later_release) as server:
        server.url = server.wait_for_log(r"(http://\S+)/invocations")[1]
        reply = server.post("/invocations", {"question": question, "context": context})
        assert "Compil" not in server.output()

    assert_same_answers(reply.json(), recorded("bert")[0])


def test_migrations_run_in_order_from_the_stored_revision(llama):
    class Renamed(GraphRecord, frozen=True):
        widest: int

    stored = GraphRecord.read(llama / "compiled").layout_revision
    steps = {
        stored - 1: lambda content: pytest.fail("the record is newer than this step"),
        stored: lambda content: content | {"width": content["pool_tokens"]},
        stored + 2: lambda content: content | {"widest": content["width"]},
    }
    later = record.GRAPHS_FORMAT._replace(newest=stored + 3, migrations=steps)

    assert later.read(Renamed, llama / "compiled").widest == 512


@pytest.mark.parametrize(
    ("entry", "flags", "model", "words"),
    [
        ("--max-loras", {"max_loras": 2}, {}, "--max-loras 0, not 2"),
        ("--quantize", {"quantize": "int8"}, {}, "--quantize None, not int8"),
        ("logit_cap", {}, {"head": Head(None, cap=30.0)}, "logit_cap None, not 30.0"),
        ("residual_scale", {}, {"residual_scale": 0.5}, "residual_scale 1.0, not 0.5"),
    ],
)
def test_an_absent_setting_means_the_value_from_before_it_existed(entry, flags, model, words, llama):
    layout = checked_layout(ModelSpec.read(llama), plan(llama, emulate=True).config)
    older = GraphRecord.read(llama / "compiled")
    del older.settings[entry]

    older.check_suits(layout)
    with pytest.raises(NeffMismatch) as caught:
        older.check_suits(Layout(replace(layout.model, **model), replace(layout.config, **flags)))
    assert words in str(caught.value)


def test_an_encoders_outdated_graphs_are_compiled_anew_too(jobs, monkeypatch):
    monkeypatch.setattr(record, "ENCODER_FORMAT", record.ENCODER_FORMAT._replace(oldest=2, newest=2))
    for module in ("profile", "compiling"):
        monkeypatch.setattr(f"shard.backends.neuron.native.{module}.ENCODER_REVISION", 2)

    config = prepare(options(ENCODER, emulate=True)).config

    assert jobs == ["compile"]
    answer = ask(load_encoder(config), tokenizer_of(ENCODER), *QUESTIONS[0][:2])
    assert_same_answers(answer, recorded("bert")[0])


def test_a_later_releases_revision_is_refused_before_anything_loads(llama, tmp_path):
    artifact = shutil.copytree(llama, tmp_path / "artifact")
    for path in artifact.rglob("neuron-shard.json"):
        manifest = json.loads(path.read_text())
        manifest["graphs"]["parameters"]["layout_revision"] = 99
        path.write_text(json.dumps(manifest))

    assert_says(refusal(artifact, emulate=True), "layout_revision is", "99 in", "release that exported it")
