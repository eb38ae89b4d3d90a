import json
from dataclasses import replace

import pytest

from launcher.commands import verify
from launcher.preflight.host import Host, Memory
from shard.config import ShardConfig
from shard.types import SetupError
from tests.support.servers import run_command

SHAPE = "--emulate --neuron-engine native --max-batch-size 2 --max-input-tokens 8 --max-total-tokens 32"
# Python imports this as it starts. It gives the engine, and not the reference, a wrong embedding.
FAULT = """
import sys
if "shard.jobs.verify" in sys.orig_argv:
    sys.path.insert(0, "")
    from shard.backends.neuron.native.weights import Weights
    embedding = Weights.embedding
    Weights.embedding = lambda weights: embedding(weights).roll(1, 0)
"""


@pytest.mark.slow
def test_an_artifact_passes_and_fails_once_a_fault_is_planted(tiny_model, tmp_path):
    env = {"NEURON_SHARD_CACHE": tmp_path / "cache", "HF_TOKEN": "hf_sesame", "API_KEY": "open-sesame"}
    artifact = tmp_path / "artifact"
    done = run_command("export", "--model-id", tiny_model(), *SHAPE.split(), "--output", artifact, env=env)
    assert done.returncode == 0, done.stderr

    done = run_command("verify", "--model-id", artifact, "--emulate", "--json", env=env)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["verdict"], report["settings"]["neuron_engine"]) == ("match", "native")
    assert {f"{graph['name']}.neff" for graph in report["graphs"]} == {
        path.name for path in artifact.glob("*/*.neff")
    }
    assert report["versions"]["torch"]
    for private in ("sesame", str(tmp_path), str(tiny_model().parent)):
        assert private not in done.stdout

    (tmp_path / "sitecustomize.py").write_text(FAULT)
    done = run_command("verify", "--model-id", artifact, "--emulate", env={**env, "PYTHONPATH": tmp_path})
    assert done.returncode == 1
    assert "The first graph that differs is prompt-1x32-32" in done.stdout, done.stderr
    assert "the emulator" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Verdict: mismatch.")


@pytest.mark.parametrize(("flags", "cause"), [(["--backend", "cpu"], "chooses the CPU"), ([], "Neuron")])
def test_the_cpu_never_stands_in_for_a_device(tiny_model, flags, cause):
    done = run_command("verify", "--model-id", tiny_model(), *flags)
    assert (bool(done.returncode), done.stdout) == (True, "")
    assert cause in done.stderr.splitlines()[-1]


def test_only_a_reference_that_streams_needs_no_room_for_the_whole_model(tiny_model):
    host = replace(Host.read(), memory=Memory(1000, 1000, "this host"))
    verify._check_reference_fits(ShardConfig(str(tiny_model())), host)
    with pytest.raises(SetupError, match=r"transformers in float32.*Nothing was verified"):
        verify._check_reference_fits(ShardConfig(str(tiny_model("gpt2"))), host)
