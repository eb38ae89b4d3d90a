import json
from typing import get_args
from unittest import mock

import pytest

from launcher.commands import verify
from launcher.commands.verify_report import _public
from launcher.plan.host import Memory
from launcher.plan.memory import reference_shortfall
from launcher.settings.resolve import resolve
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.verify.report import GraphResult, Report, Verdict
from tests.artifact.pin_exports import EXPORTS
from tests.support.checkpoints import options
from tests.support.servers import run_command

SHAPE = "--emulate --neuron-engine native --max-batch-size 2 --max-input-tokens 8 --max-total-tokens 32"
# Python imports this as it starts. It gives the engine, and not the reference, a wrong embedding.
FAULT = """
import sys
if "shard.jobs.verify" in sys.orig_argv:
    sys.path.insert(0, "")
    from shard.backends.neuron.native.weights import Splitter
    tables = Splitter.tables
    Splitter.tables = lambda weights: {"embeddings": tables(weights)["embeddings"].roll(1, 0)}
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
    assert "The first graph that differs is trunk-34x1-2" in done.stdout, done.stderr
    assert "the emulator" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Verdict: mismatch.")


@pytest.mark.slow
def test_slots_one_token_longer_than_a_graph_are_verified_whole(tiny_model):
    shape = "--emulate --neuron-engine native --max-batch-size 2 --max-total-tokens 129"
    done = run_command("verify", "--model-id", tiny_model(), *shape.split())

    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Verdict: match."), done.stdout


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("verdict", get_args(Verdict))
@pytest.mark.parametrize("export", ["native-llama", "encoder-bert"])
def test_the_status_is_0_for_a_match_alone(export, verdict, as_json, monkeypatch, capsys):
    graph = GraphResult(name="prompt", status="not run", calls=0, median_ms=None, error=None)
    nothing = {"rows_compared": 0, "first_difference": None, "failure": None}
    report = Report(verdict=verdict, reference="streamed", tolerance=0.1, graphs=[graph], **nothing)
    monkeypatch.setattr(verify, "_compare", lambda config: report)
    settings = resolve([], {"MODEL_ID": str(EXPORTS / "807a4c4" / export), "NEURON_SHARD_EMULATE": "1"})

    assert verify.verify(settings, as_json) == (0 if verdict == "match" else 1)
    assert (f'"verdict": "{verdict}"' if as_json else f"Verdict: {verdict}.") in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "cause"), [(["--backend", "cpu"], "chooses the CPU"), ([], "Neuron")])
def test_the_cpu_never_stands_in_for_a_device(tiny_model, flags, cause):
    done = run_command("verify", "--model-id", tiny_model(), *flags)
    assert (bool(done.returncode), done.stdout) == (True, "")
    assert cause in done.stderr.splitlines()[-1]


def test_only_a_reference_that_streams_needs_no_room_for_the_whole_model(tiny_model):
    memory = Memory(1000, 1000, "this host")
    assert reference_shortfall(ModelSpec.read(tiny_model()), memory) is None
    assert "transformers in float32" in reference_shortfall(ModelSpec.read(tiny_model("gpt2")), memory)


@pytest.mark.parametrize(
    "words",
    [
        "--logfile=acme/secret-project/log.txt -O1",
        "-I/opt/acme/x -O1",
        "--logfile=/data/My acme Project/x.log -O1",
        "cannot open '/data/My acme Project/x.log' with -O1",
        "at [/opt/acme/y.py], from s3://acme/z with -O1",
    ],
)
def test_a_report_shows_no_path_of_any_form(words):
    public = _public(words, ShardConfig("/m"), mock.Mock(options=options()))
    assert "acme" not in public and "<path>" in public and public.endswith("-O1")


@pytest.mark.parametrize(
    "kept",
    [
        "%scatter.3 = bf16[128,8] [NCC_EVRF001], see ",
        "pid=4242 [NCC_IXCG856] at ",
        "--model-type=transformer -O1 --auto-cast none --logfile ",
    ],
)
def test_a_report_keeps_what_is_no_path(kept):
    assert _public(f"{kept}/tmp/x.log", ShardConfig("/m"), mock.Mock(options=options())) == f"{kept}<path>"
