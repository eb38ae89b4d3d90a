"""`export`, and `serve` on what it writes."""

import errno
import json
import os
import shutil
import signal
import sysconfig
from collections import namedtuple

import pytest

from launcher.commands.export import export
from shard.artifact.integrity import UNFINISHED
from shard.artifact.manifest import MANIFEST
from shard.system.files import sha256
from shard.types import SetupError
from shard.wire.client import ShardClient
from tests.support.checkpoints import (
    assert_says,
    assert_serves_like,
    greedy_tokens,
    make_read_only,
    options,
    plan,
    refusal,
    snapshot,
    to_pickle,
)
from tests.support.hosts import SDK_2_25
from tests.support.neuron import COMPILE_LINE, LIBRARIES, library_env, using
from tests.support.peers import PEERS, TRANSFORMERS_NEURONX
from tests.support.servers import NEURON_SHARD, is_gone, launched, run_command, serving, wait_for

pytestmark = pytest.mark.slow

BEST_LIBRARY = "emulated" if (PEERS / TRANSFORMERS_NEURONX).exists() else "double"
SHAPE = {"max_batch_size": 2, "max_total_tokens": 64, "dtype": "float32", "num_cores": 2}


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_a_moved_read_only_artifact_serves_offline_and_compiles_nothing(
    family, copy_of, tiny_model, tmp_path, machine, jobs
):
    with using(BEST_LIBRARY):
        export(options(copy_of(family), emulate=True, **SHAPE), tmp_path / "artifact")
    moved = shutil.copytree(tmp_path / "artifact", tmp_path / "else where/moved", symlinks=True)
    for folder in (tmp_path / "artifact", tmp_path / "model", machine.cache):
        shutil.rmtree(folder)
    make_read_only(moved)
    before = snapshot(moved)
    env = {"HF_HUB_OFFLINE": 1, "LOG_LEVEL": "debug", **library_env(BEST_LIBRARY)}

    with (
        serving("--model-id", moved, "--emulate", "--router", "none", env=env) as server,
        ShardClient(server.socket_path) as client,
    ):
        ours, expected = greedy_tokens(client, tiny_model(family))
        log = server.output()

    assert ours == expected
    assert COMPILE_LINE not in log and "Compiling" not in log
    assert snapshot(moved) == before and not machine.cache.exists()


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_an_artifact_supplies_every_setting_and_a_shorter_prompt_limit_is_free(
    family, library, tiny_model, tmp_path, machine, jobs
):
    shape = {**SHAPE, "max_total_tokens": 256, "enable_prefill_logprobs": True}
    with using(library):
        export(options(tiny_model(family), emulate=True, **shape), tmp_path / "artifact")
        config = plan(tmp_path / "artifact", emulate=True, max_input_tokens=20).config

        assert {name: getattr(config, name) for name in shape} == shape
        assert_serves_like(config, tiny_model(family))
    assert jobs == ["compile"]


def test_the_manifest_records_the_build_and_every_file(hub, exported, tiny_model, monkeypatch):
    sha = hub.publish("team/tiny", tiny_model())
    monkeypatch.setenv("NEURON_CC_FLAGS", " -O1 ")
    artifact = exported("team/tiny", max_batch_size=3, max_input_tokens=100, quantize="int8")

    manifest = json.loads((artifact / MANIFEST).read_text())
    packages = manifest["graphs"].pop("packages")
    assert (manifest["model_id"], manifest["model_sha"]) == ("team/tiny", sha)
    assert manifest["graphs"] == {
        "max_batch_size": 3,
        "max_input_tokens": 100,
        "max_total_tokens": 256,
        "prompt_buckets": [128, 256],
        "decode_buckets": [128, 256],
        "dtype": "bfloat16",
        "num_cores": 2,
        "quantize": "int8",
        "enable_prefill_logprobs": False,
        "emulated": False,
        "compiler_flags": "-O1",
    }
    assert all(SDK_2_25[name].partition("+")[0] == packages[name] for name in SDK_2_25)
    files = [path for path in artifact.rglob("*") if path.is_file() and path.name != MANIFEST]
    assert manifest["files"] == {
        str(path.relative_to(artifact)): {"size": path.stat().st_size, "sha256": sha256(path)}
        for path in files
    }
    assert not any(path.is_symlink() or path.name.startswith(".") for path in files)


def test_an_artifact_serves_from_the_hub(hub, exported, tiny_model, jobs):
    hub.publish("team/compiled", exported(**SHAPE))

    assert_serves_like(plan("team/compiled").config, tiny_model())
    assert jobs == ["compile"]


def test_an_artifact_is_exported_again_in_another_shape(exported, copy_of, tiny_model, monkeypatch):
    monkeypatch.setattr("shard.jobs.convert.SHARD_BYTES", 100_000)
    to_pickle(model := copy_of())
    again = exported(exported(model, **SHAPE), "again", max_batch_size=3)
    config = plan(again).config

    assert (config.max_batch_size, config.max_total_tokens) == (3, 64)
    assert_serves_like(config, tiny_model())


@pytest.mark.parametrize(("chosen", "expected"), [(None, 127), (20, 20)])
def test_a_longer_total_lifts_the_prompt_limit_unless_one_was_chosen(chosen, expected, exported):
    again = exported(exported(**SHAPE, max_input_tokens=chosen), "again", max_total_tokens=128)

    assert plan(again).config.max_input_tokens == expected


def test_the_cpu_serves_an_artifacts_weights(exported, tiny_model):
    config = plan(exported(**SHAPE), backend="cpu", dtype="float32").config

    assert (config.max_batch_size, config.compiled_dir) == (2, None)
    assert_serves_like(config, tiny_model())


def test_a_killed_export_leaves_nothing_that_loads_and_can_be_run_again(tiny_model, tmp_path, machine, jobs):
    output = tmp_path / "out/artifact"
    argv = ("export", "--model-id", tiny_model(), "--emulate", "--output", output)
    env = {**library_env("double"), "NEURON_DOUBLE_COMPILE": "hang"}
    with launched(*NEURON_SHARD, *argv, env=env) as command:
        command.wait_for_log(COMPILE_LINE)
        assert_says(run_command(*argv, env=env).stderr, "Another export is writing")
        children = command.descendants()
        command.process.send_signal(signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, children)), "the compilers to end")

    assert not output.exists()
    (left,) = output.parent.iterdir()
    assert_says(refusal(left, emulate=True), "an export that was interrupted")
    with using("double"):
        export(options(tiny_model(), emulate=True, dtype="float32"), output)
        assert_serves_like(plan(output, emulate=True).config, tiny_model())
    assert list(output.parent.iterdir()) == [output]


def test_a_folder_that_cannot_be_removed_does_not_hide_why_the_export_failed(exported, tmp_path, monkeypatch):
    def fail(*_):
        raise SetupError("The real cause", "its fix.")

    def busy(path, **_):  # as on NFS, which renames a removed file that is still open
        raise OSError(errno.ENOTEMPTY, "Directory not empty", path)

    source = exported()
    monkeypatch.setattr("launcher.commands.export.check_space", fail)
    monkeypatch.setattr(os, "rmdir", busy)
    with pytest.raises(SetupError, match="The real cause"):
        export(options(source, emulate=True), tmp_path / "again")


def test_a_folder_with_files_is_never_overwritten(exported, tmp_path, jobs):
    (tmp_path / "artifact").mkdir()
    (tmp_path / "artifact/config.json").write_text("mine")
    (tmp_path / "file").write_text("mine")

    with pytest.raises(SetupError, match=r"is not empty \(config.json\), and export overwrites nothing"):
        exported()
    with pytest.raises(SetupError, match="Cannot write .*file: .*Not a directory"):
        exported(name="file")
    assert (tmp_path / "artifact/config.json").read_text() == (tmp_path / "file").read_text() == "mine"
    assert jobs == []


def test_a_full_disk_is_found_before_compiling(exported, tmp_path, jobs, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    (tmp_path / "artifact").mkdir()

    with pytest.raises(SetupError, match="The artifact needs more than 0.3 MiB.* has 0.0 MiB free"):
        exported()
    assert jobs == [] and not (tmp_path / "artifact" / UNFINISHED).exists()


@pytest.mark.parametrize("command", ["export", "serve"])
def test_children_find_this_environment_s_compiler_without_activating_it(
    command, exported, tiny_model, tmp_path, monkeypatch
):
    for name in ("ours", "another"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "neuronx-cc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "another"))
    get_path = sysconfig.get_path
    monkeypatch.setattr(
        sysconfig, "get_path", lambda name: str(tmp_path / "ours") if name == "scripts" else get_path(name)
    )

    (exported if command == "export" else plan)(tiny_model())

    assert os.get_exec_path() == [str(tmp_path / "ours"), str(tmp_path / "another")]
