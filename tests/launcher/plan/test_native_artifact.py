"""Exporting for the native engine, on the emulator and with no other project's code."""

import json
import shutil
import subprocess
import sys

import httpx
import pytest

from launcher.commands.export import export
from shard.artifact.manifest import MANIFEST
from shard.text import Vocabulary
from tests.support.checkpoints import (
    assert_says,
    assert_serves_like,
    edit_json,
    options,
    plan,
    refusal,
)
from tests.support.models import oracle
from tests.support.servers import ROOT, clean_environment, run_command, serving

SHAPE = {"max_batch_size": 2, "max_total_tokens": 64, "dtype": "float32", "num_cores": 2}
NATIVE = {"emulate": True, "neuron_engine": "native"}


@pytest.fixture
def artifact(machine, jobs, tiny_model, tmp_path):
    export(options(tiny_model(), given={"speculate": 2}, **NATIVE, **SHAPE), tmp_path / "artifact")
    return tmp_path / "artifact"


def test_the_artifact_supplies_its_engine_and_settings_and_compiles_nothing(artifact, tiny_model, jobs):
    manifest = json.loads((artifact / MANIFEST).read_text())
    config = plan(artifact, emulate=True).config

    settings = {"speculate": 2, "max_batch_total_tokens": 256, "block_size": 128}
    assert (manifest["version"], manifest["graphs"]["settings"]) == (2, settings)
    assert "compiled/graphs.json" in manifest["files"]
    assert (config.neuron_engine, config.speculate, config.num_cores) == ("native", 2, 2)
    assert_serves_like(config, tiny_model())
    less = plan(artifact, emulate=True, given={"speculate": 0}, max_batch_total_tokens=128).config
    assert_serves_like(less, tiny_model())
    assert jobs == ["compile"]


def test_a_mismatch_is_refused_by_name(artifact):
    def refused(**fields):
        return refusal(artifact, emulate=True, **fields)

    assert_says(refused(given={"speculate": 3}), "speculate is 3 (from --speculate) and 2 in")
    assert_says(
        refused(neuron_engine="library"), "neuron_engine is library (from --neuron-engine) and native"
    )
    assert_says(refused(max_total_tokens=32), "max_total_tokens is 32")


def test_damage_is_refused_by_name(artifact, tmp_path):
    def refused(name, spoil):
        copy = shutil.copytree(artifact, tmp_path / f"copy-{len(list(tmp_path.iterdir()))}")
        spoil(copy / name)
        return refusal(copy, emulate=True)

    neff = str(next(artifact.glob("compiled/*.neff")).relative_to(artifact))
    assert_says(refused(neff, lambda path: path.unlink()), f"{neff} is missing")
    assert_says(refused("compiled/graphs.json", lambda path: path.write_text("{}")), "graphs.json has size 2")
    assert_says(
        refused(MANIFEST, lambda path: edit_json(path, version=1)), "graphs.neuron_engine is library in"
    )


@pytest.mark.slow
def test_each_engine_has_its_own_cache_entry_and_host_settings_share_one(machine, jobs, tiny_model):
    first = plan(tiny_model(), **NATIVE, **SHAPE).config.compiled_dir
    unrelated = {"prefill_chunk_tokens": 8, "prefix_caching": False, "enable_prefill_logprobs": True}

    assert plan(tiny_model(), **NATIVE, **SHAPE, **unrelated).config.compiled_dir == first
    assert plan(tiny_model(), given={"speculate": 1}, **NATIVE, **SHAPE).config.compiled_dir != first
    assert jobs == ["compile", "compile"]


@pytest.mark.slow
def test_with_no_peers_a_model_serves_and_so_does_its_export_without_compiling(machine, tiny_model, tmp_path):
    model, prompt = tiny_model("qwen3"), "The capital of France is"
    env = {"NEURON_SHARD_PEERS": tmp_path / "none", "NEURON_SHARD_ROUTER": "builtin", "LOG_LEVEL": "debug"}
    shape = ("--dtype", "float32", "--max-total-tokens", 64)

    def answer(*flags):
        with serving("--backend", "neuron", "--emulate", *flags, env=env) as server:
            body = {"inputs": prompt, "parameters": {"max_new_tokens": 4, "details": True}}
            reply = httpx.post(f"{server.url}/generate", json=body, timeout=60).json()
            return [token["id"] for token in reply["details"]["tokens"]], server.output()

    tokens, log = answer("--model-id", model, *shape)
    assert tokens == oracle(model).greedy(Vocabulary.load(model).encode(prompt), 4)
    assert_says(log, "Engine: native", "Compiling")

    done = run_command(
        "export", "--model-id", model, "--emulate", *shape, "--output", tmp_path / "out", env=env
    )
    assert done.returncode == 0 and "Compiling" not in done.stderr, done.stderr
    shutil.rmtree(machine.cache)
    again, log = answer("--model-id", tmp_path / "out")
    assert again == tokens and "Compil" not in log and not machine.cache.exists()


@pytest.mark.slow
def test_a_setting_that_shapes_graphs_takes_one_declaration(machine, tiny_model, tmp_path):
    for package in ("shard", "launcher"):
        shutil.copytree(ROOT / package, tmp_path / "code" / package)
    source, anchor = tmp_path / "code/shard/config.py", "\n    @property\n    def engine("
    declaration = '    tile: int = shapes_graphs(8, "The width of a tile", most=64, engines=("native",))\n'
    source.write_text(source.read_text().replace(anchor, declaration + anchor))

    def run(*argv, **env):
        command = [sys.executable, "-m", "launcher", *map(str, argv), "--emulate"]
        return subprocess.run(
            command, cwd=tmp_path / "code", env=clean_environment(**env), capture_output=True, text=True
        )

    artifact = tmp_path / "out"
    run("export", "--model-id", tiny_model(), "--max-total-tokens", 32, "--tile", 16, "--output", artifact)
    graphs = json.loads((artifact / MANIFEST).read_text())["graphs"]
    assert (graphs["neuron_engine"], graphs["settings"]["tile"]) == ("native", 16)
    report = json.loads(run("doctor", "--model-id", artifact, "--json").stdout)
    assert report["plan"]["tile"] == {"value": 16, "origin": f"the artifact's {MANIFEST}"}
    mismatch = run("doctor", "--model-id", artifact, NEURON_SHARD_TILE=32).stdout
    assert_says(mismatch, "tile is 32 (from NEURON_SHARD_TILE) and 16 in")
    missed = run("doctor", "--model-id", tiny_model(), "--max-total-tokens", 32, "--tile", 32).stdout
    assert_says(missed, "not in the compile cache", "tile is 32 here and 16 there")
    assert_says(refusal(artifact, emulate=True), "tile is unset here and 16")  # by a release that lacks it
