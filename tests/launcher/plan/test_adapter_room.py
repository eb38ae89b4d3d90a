"""--adapter-root, from the flag to the room that is kept."""

import pytest

from launcher.adapters.opening import open_store
from launcher.adapters.store import Store
from launcher.commands.export import export
from launcher.plan.planner import Planner
from launcher.plan.preparation import prepare
from launcher.settings.front import settle_front
from shard.backends.cpu.profile import PROFILE
from shard.lora.adapter import open_adapters
from tests.support.adapters import three_adapters
from tests.support.checkpoints import assert_says
from tests.support.settings import settings_of

EMULATED = "--emulate --max-total-tokens 32 --max-batch-size 1 --few-graphs"


@pytest.fixture
def planned(machine, jobs, tiny_model, tmp_path):
    def plan(flags, model=None):
        settings = settings_of("--model-id", str(model or tiny_model()), *flags.format(tmp_path).split())
        settle_front(settings)
        return Planner(settings.options(), "doctor")

    return plan


def room(planner):
    assert planner.failures == []
    return planner.config.engine, planner.config.max_loras, planner.config.max_lora_rank


def test_the_root_alone_keeps_room_and_picks_an_engine_that_has_some(planned, tiny_model):
    assert room(planned("--adapter-root {}")) == ("cpu", 4, 32)
    assert room(planned(f"--adapter-root {{}} {EMULATED}")) == ("native", 4, 32)
    listed = ",".join(map("=".join, three_adapters(tiny_model())))
    assert room(planned(f"--adapter-root {{}} --lora-adapters {listed} --max-lora-rank 8")) == ("cpu", 7, 8)


def test_doctor_counts_the_cpus_room_at_what_the_widest_adapters_take(planned, tiny_model):
    without, roomy = planned(""), planned("--adapter-root {} --max-loras 3 --max-lora-rank 8")
    spec = roomy.checkpoint.spec
    widest = open_adapters(three_adapters(tiny_model())[:1], spec.outline)[0]
    added = PROFILE.memory(spec, roomy.config).weights - PROFILE.memory(spec, without.config).weights
    assert added == 3 * 4 * widest.parameter_count
    assert_says(str(roomy.findings["adapters"]), "room for 3 of rank 8, which takes up to")
    assert planned("--max-loras 2").findings["adapters"].status == "warn"


@pytest.mark.parametrize(
    ("flags", "family", "words"),
    [
        (f"--adapter-root {{}} {EMULATED} --neuron-engine library", "llama", "needs the native engine"),
        ("--adapter-root {} --router tgi", "llama", "needs the built-in front"),
        ("--adapter-root {} --router none", "llama", "needs the built-in front"),
        ("--adapter-root {} --task question-answering", "llama", "only text generation has"),
        ("--adapter-root {}", "gpt2", "cannot be honoured for this gpt2"),
        ("--adapter-root {}/absent", "llama", "there is no such folder"),
        ("--adapter-root {} --max-loras 0", "llama", "room for no adapter"),
        ("--adapter-record {}/record", "llama", "has nothing to record"),
    ],
)
def test_what_cannot_load_adapters_refuses_the_root(planned, tiny_model, flags, family, words):
    assert_says(" ".join(map(str, planned(flags, tiny_model(family)).failures)), "--adapter-root", words)


@pytest.mark.slow
def test_an_artifact_brings_its_room_and_one_without_is_refused(planned, tmp_path):
    for name, flags in (("roomy", "--adapter-root {} --max-loras 2"), ("bare", "--neuron-engine native")):
        export(planned(f"{flags} {EMULATED}").options, tmp_path / name)
    assert room(planned("--adapter-root {} --emulate", tmp_path / "roomy")) == ("native", 2, 32)
    assert room(planned("--adapter-root {} --backend cpu", tmp_path / "roomy")) == ("cpu", 2, 32)
    [failure] = planned("--adapter-root {} --emulate", tmp_path / "bare").failures
    assert_says(str(failure), "room for no adapter", "neuron-shard export")

    records = set()  # the model and all its artifacts keep the same adapters
    for number, model in enumerate([None, tmp_path / "roomy", tmp_path / "bare"]):
        plan = prepare(options := planned("--adapter-root {} --backend cpu", model).options)
        (folder := tmp_path / str(number)).mkdir()
        records.add(Store(open_store(folder, options, plan, plan.config)).setup().record)
    assert len(records) == 1
