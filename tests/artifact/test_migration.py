"""An artifact whose graphs this release cannot feed serves its weights with new ones."""

import json
import os
import re
import shlex
import shutil
import signal
from dataclasses import replace

import pytest

from launcher.commands.export import export
from launcher.commands.recommend import recommend
from launcher.plan.preparation import prepare
from launcher.process.children import ChildFailed
from shard.artifact.manifest import MANIFEST, Manifest
from shard.backends.load import load_backend
from shard.backends.neuron.failures import NeffMismatch
from shard.text import Vocabulary
from shard.types import SetupError
from tests.artifact.pin_exports import EXPORTS, OUTDATED
from tests.support.checkpoints import (
    assert_says,
    assert_serves_like,
    options,
    plan,
    planner,
    refusal,
    snapshot,
)
from tests.support.models import assert_greedy
from tests.support.servers import serving
from tests.support.settings import settings_of

LLAMA, GEMMA, MIXTRAL = (EXPORTS / name for name in OUTDATED[:3])
CARRIED = ("max_batch_size", "max_input_tokens", "max_total_tokens", "dtype", "num_cores", "quantize")


@pytest.fixture(autouse=True)
def elsewhere(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command_in(message):
    return re.search(r"`([^`]*neuron-shard export [^`]* --output [^`]*)`", message)[1]


def follow(message, tmp_path):
    """Runs the command that a message names, and returns its artifact."""
    program, command, model, *flags = shlex.split(command_in(message))
    output = flags.pop(flags.index("--output") + 1)
    flags.remove("--output")
    assert (
        program,
        command,
        export(settings_of("--model-id", model, *flags).options(), tmp_path / output),
    ) == (
        "neuron-shard",
        "export",
        0,
    )
    return tmp_path / output


def edited(tmp_path, **graphs):
    artifact = shutil.copytree(LLAMA, tmp_path / "artifact")
    for path in artifact.rglob(MANIFEST):
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps(manifest | {"graphs": manifest["graphs"] | graphs}))
    return artifact


@pytest.mark.parametrize(
    "artifact",
    [pytest.param(EXPORTS / name, marks=[pytest.mark.slow] * (at > 0)) for at, name in enumerate(OUTDATED)],
    ids=OUTDATED,
)
def test_it_is_compiled_once_with_its_settings_and_left_whole(artifact, machine, jobs, logs, tmp_path):
    before, stored = snapshot(artifact), Manifest.read(artifact / MANIFEST).graphs
    config = plan(artifact, emulate=True).config
    [said] = [line for line in logs if line.startswith("Migration: ")]

    assert_says(said, "graphs of an earlier release", "its folder is left as it is")
    assert config.compiled_dir.startswith(str(machine.cache))
    assert all(getattr(config, name) == stored.setting(name) for name in (*CARRIED, *stored.settings))
    assert_serves_like(config, artifact)
    assert plan(artifact, emulate=True).config == config

    new = follow(said, tmp_path)
    assert {each.status for each in planner(new, "serve", emulate=True).findings.values()} == {"ok"}
    current = plan(new, emulate=True).config
    assert current.compiled_dir == str(new / "compiled")
    assert all(getattr(current, name) == getattr(config, name) for name in (*CARRIED, *stored.settings))
    assert (jobs, snapshot(artifact)) == (["compile"], before)
    with pytest.raises(NeffMismatch, match="revision [12], and this release loads revision 3"):
        load_backend(replace(config, compiled_dir=str(artifact / "compiled")))


def test_a_small_host_names_an_export_that_it_then_serves_with_the_same_settings(machine, jobs, tmp_path):
    def serve(model):
        given = {"MAX_BATCH_TOTAL_TOKENS": "200", "NEURON_SHARD_BLOCK_SIZE": "16", "MAX_BATCH_SIZE": "2"}
        flags = ("--model-id", str(model), "--emulate", "--few-graphs", "--no-shortlist")
        return prepare(settings_of(*flags, **given).options()).config

    machine.set_memory(0.4)
    with pytest.raises(SetupError, match="earlier release.* to compile, and this host has") as refused:
        serve(LLAMA)
    assert jobs == [] and "--max-batch-size" not in refused.value.fix

    machine.set_memory(64)
    new = follow(refused.value.fix, tmp_path)
    shutil.rmtree(machine.cache)
    machine.set_memory(0.4)
    assert_serves_like(serve(new), LLAMA)
    assert jobs == ["compile"]


def test_a_killed_compiler_names_that_export_too(monkeypatch):
    def killed(*_):
        raise ChildFailed("The compiler process was killed", "use more memory.", -signal.SIGKILL)

    monkeypatch.setattr("launcher.plan.compile_cache.run_child", killed)
    usual = command_in(planner(LLAMA, emulate=True).findings["migration"].fix)

    assert command_in(refusal(LLAMA, emulate=True)) == usual


def test_the_new_folder_is_never_inside_the_old_one(monkeypatch):
    monkeypatch.chdir(LLAMA)

    assert f"--output {shlex.quote(f'{LLAMA}-new')} " in planner(".", emulate=True).findings["migration"].fix


def test_for_a_device_it_keeps_its_compiler_flags_and_gets_a_pool_that_fills_the_memory(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("NEURON_CC_FLAGS", "")
    artifact = edited(tmp_path, emulated=False, compiler_flags="-O1 --verbose=35")
    made = planner(artifact, instance_type="inf2.xlarge")

    assert (made.failures, made.config.max_batch_size) == ([], 2)
    assert made.config.max_batch_total_tokens > 2 * 160 * 100
    assert os.environ["NEURON_CC_FLAGS"] == "-O1 --verbose=35"
    assert command_in(made.findings["migration"].fix).startswith("NEURON_CC_FLAGS='-O1 --verbose=35' neuron")


def test_recommend_offers_no_instance_that_is_too_small_to_compile(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("launcher.plan.migration.worker_bytes", lambda *_: 20 << 30)
    recommend(options(edited(tmp_path, emulated=False)), as_json=True)
    rows = json.loads(capsys.readouterr().out)["layouts"]

    assert rows[0]["instance_type"] == "trn1.2xlarge" and "an earlier release" in str(rows[0]["warnings"])


@pytest.mark.slow
def test_the_command_migrates_and_serves_with_no_peers(tmp_path):
    prompt = "Once upon a time there was a little model that wanted to tell the truth"
    env = {"NEURON_SHARD_PEERS": tmp_path, "MAX_BATCH_TOTAL_TOKENS": 2 * 64}
    with serving("--model-id", GEMMA, "--emulate", env=env) as server:
        tokens = server.generate(prompt, max_new_tokens=12).json()["details"]["tokens"]
        warnings = [line for line in server.output().splitlines() if "WARNING" in line]
        assert server.get("/info").json()["max_batch_total_tokens"] == 2 * 64

    assert_greedy(GEMMA, Vocabulary.load(GEMMA).encode(prompt), [(t["id"], t["logprob"]) for t in tokens])
    assert ["Migration" in line for line in warnings if "Emulating Neuron" not in line] == [True]
