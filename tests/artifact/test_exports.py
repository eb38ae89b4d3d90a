"""Artifacts as earlier commits wrote them must go on serving. None is ever edited: a new format adds one."""

import base64
import hashlib
import json
from dataclasses import replace

import pytest

from launcher.plan.planner import Planner
from launcher.plan.preparation import prepare
from shard.artifact.manifest import MANIFEST, VERSION, Manifest
from shard.backends.load import load_backend, load_encoder
from shard.backends.neuron.native.bindings import bindings, implied
from shard.backends.neuron.native.profile import checked_layout
from shard.backends.neuron.native.record import ENCODER_FORMAT, GRAPHS_FORMAT, GraphRecord
from shard.backends.neuron.native.residents import idle_feeds
from shard.checkpoint.spec import ModelSpec
from shard.emulator.compiler import read_neff
from shard.emulator.scribe import HloScribe, HloShape
from shard.verify.comparison import verify
from tests.answering.models import ask, tokenizer_of
from tests.answering.oracle import assert_same_answers, recorded
from tests.answering.questions import QUESTIONS
from tests.artifact.pin_exports import EXPORTS, OUTDATED, native_exports
from tests.support.adapters import write_adapter
from tests.support.checkpoints import assert_serves_like, options, plan
from tests.support.library_calls import PINNED_GRAPHS, library_calls
from tests.support.neuron import using

LIBRARY = [f"{commit}/library-{family}" for commit in ("eda1a6b", "807a4c4") for family in ("llama", "gpt2")]
NATIVE = native_exports()
ENCODER = ["807a4c4/encoder-bert"]
POOLING = ["e0cdfe4/embedder-bert", "e0cdfe4/ranker-gemma2"]  # served in tests/vectors

pytestmark = pytest.mark.usefixtures("machine", "nothing_is_compiled")


@pytest.fixture
def nothing_is_compiled(jobs):
    yield
    assert jobs == []


@pytest.fixture
def artifact(request):
    return EXPORTS / request.param


def each(names):
    return pytest.mark.parametrize("artifact", names, indirect=True)


def test_every_export_is_tried_and_every_stored_format_has_one():
    manifests = {path.parent: json.loads(path.read_text()) for path in EXPORTS.glob(f"*/*/{MANIFEST}")}
    assert set(manifests) == {EXPORTS / name for name in (*LIBRARY, *OUTDATED, *NATIVE, *ENCODER, *POOLING)}

    assert {manifest["version"] for manifest in manifests.values()} == set(range(1, VERSION + 1))
    parameters = [manifest["graphs"].get("parameters", {}) for manifest in manifests.values()]
    for record in (GRAPHS_FORMAT, ENCODER_FORMAT):
        pinned = {each.get(record.revision_key) for each in parameters} - {None}
        assert pinned == set(range(1, record.newest + 1)), "pin an export with tests.artifact.pin_exports"


@each([*NATIVE, *ENCODER, *POOLING])
def test_an_earlier_release_is_no_cause_for_a_warning(artifact, monkeypatch, machine):
    monkeypatch.setattr("launcher.plan.sdk._emulated_packages", lambda engine: {"emulator": "9.0.0"})
    machine.install({"torch": "9.0.0"})

    findings = Planner(options(artifact, emulate=True), "serve").findings

    assert "graphs" in findings
    assert {name: str(each) for name, each in findings.items() if each.status != "ok"}.keys() <= {"precedent"}


@each(OUTDATED[:1])
def test_on_sagemaker_its_lack_of_reference_answers_is_one(artifact):
    findings = Planner(options(artifact, emulate=True, sagemaker=True), "serve").findings
    assert "export it again" in str(findings["reference answers"])


@each(NATIVE)
def test_a_native_export_gives_transformers_tokens(artifact):
    pytest.importorskip(
        f"transformers.models.{ModelSpec.read(artifact).model_type}", reason="it is no oracle"
    )
    assert_serves_like(plan(artifact, emulate=True).config, artifact)


@each(NATIVE)
def test_every_stored_graph_is_still_fed_rightly(artifact, tmp_path):
    config = plan(artifact, emulate=True).config
    if config.max_loras:
        adapter = write_adapter(tmp_path / "adapter", artifact, r=4, target_modules="all-linear")
        config = replace(config, lora_adapters=(("tuned", str(adapter)),))
    config = replace(config, max_input_tokens=config.max_total_tokens)

    report = verify(config, load_backend(config))

    assert report.verdict == "match"
    assert {graph.name for graph in report.graphs} == {path.stem for path in artifact.glob("*/*.neff")}
    assert max(graph.error for graph in report.graphs) < 1e-3  # the int8 weights are exact too


@each(NATIVE)
def test_the_first_run_on_a_device_gives_no_nan_in_any_stored_graph(artifact):
    device = load_backend(plan(artifact, emulate=True).config).calls.device
    for graph in GraphRecord.read(artifact / "compiled").graphs:
        assert not any(output.isnan().any() for output in device._runs[graph.shape](idle_feeds(graph), 1))


@each(NATIVE)
def test_a_setting_that_an_export_lacks_has_an_implied_value(artifact):
    layout = checked_layout(ModelSpec.read(artifact), plan(artifact, emulate=True).config)
    stored = GraphRecord.read(artifact / "compiled").settings

    assert bindings(layout).keys() <= stored.keys() | implied(layout).keys()


@each(ENCODER)
def test_an_encoder_export_gives_the_pipelines_answers_in_every_graph(artifact):
    config = prepare(options(artifact, emulate=True)).config
    encoder, tokenizer = load_encoder(config), tokenizer_of(config.model_dir)

    for (question, context, more), expected in zip(QUESTIONS[:16], recorded("bert"), strict=False):
        assert_same_answers(ask(encoder, tokenizer, question, context, **more), expected)
    assert verify(config, encoder).verdict == "match"


@pytest.mark.slow
@each(LIBRARY)
def test_a_library_export_gives_transformers_tokens(artifact, monkeypatch):
    monkeypatch.setattr("shard.backends.neuron.library.layout._SMALLEST_BUCKET", 32)
    with using("emulated"):
        assert_serves_like(plan(artifact, emulate=True).config, artifact)


@each(LIBRARY)
def test_without_the_library_its_export_has_the_graphs_that_it_would_be_asked_for(artifact, monkeypatch):
    packages = Manifest.read(artifact / MANIFEST).graphs.packages
    monkeypatch.setattr("launcher.plan.sdk._emulated_packages", lambda engine: dict(packages))
    monkeypatch.setattr("shard.backends.neuron.library.layout._SMALLEST_BUCKET", 32)

    with using("double"):
        config = plan(artifact, emulate=True).config
        assert_serves_like(replace(config, compiled_dir=None), artifact)  # the double reads no real NEFF

    calls = library_calls(config)
    assert config.compiled_dir == str(artifact / "compiled")
    assert [case["neffs"] for case in PINNED_GRAPHS if case["calls"] == calls] == [
        sorted(path.stem for path in artifact.glob("compiled/*.neff"))
    ]


@each(LIBRARY)
def test_the_emulator_gives_the_librarys_graphs_their_names_again(artifact):
    neffs = list(artifact.glob("compiled/*.neff"))
    graphs = [written_again(read_neff(path.read_bytes())).SerializeToString() for path in neffs]

    assert neffs and [hashlib.sha256(graph).hexdigest()[:20] for graph in graphs] == [p.stem for p in neffs]


def written_again(module):
    """Through the emulator's builder, as the library writes it."""

    def write(scribe):
        values = []
        for opcode, shape, operands, stored in module.instructions:
            attributes = dict(stored)
            if "to_apply" in stored:
                attributes["to_apply"] = combiner(HloShape(shape).dtype, stored["to_apply"])
            if "literal" in stored:
                attributes["literal"] = {"data": base64.b64decode(stored["literal"])}
            if "backend_config" in stored:
                attributes["backend_config"] = stored["backend_config"].encode()
            values.append(getattr(HloShape(shape), opcode)(*(values[at] for at in operands), **attributes))
        return values[module.root]

    write.__name__, write.__module__ = module.name, "transformers_neuronx.decoder"
    return HloScribe(serializer=object())(write).module_proto


def combiner(dtype, opcode):
    def write(scribe):
        old, new = (dtype.Parameter(parameter_number=number) for number in (0, 1))
        return new if opcode == "Assign" else getattr(dtype, opcode)(old, new)

    return write
