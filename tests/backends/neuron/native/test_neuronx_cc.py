"""What reaches neuronx-cc, and what users read and find afterwards when it fails."""

import os
import re
import subprocess
from unittest import mock

import psutil
import pytest

from shard.backends.neuron.compiler_failures import compiler_failed
from shard.backends.neuron.native.compiling import compile_graphs
from shard.backends.neuron.native.record import GraphRecord
from shard.backends.neuron.native.sdk.neuronx_cc import open_neuronx_cc
from shard.types import SetupError
from shard.verify.comparison import verify
from tests.support import native
from tests.support.peers import NEURON_SDK, peer
from tests.support.servers import run_command

pytestmark = pytest.mark.usefixtures("libnrt")

OURS = "--target=trn1 --model-type=transformer --auto-cast=none --enable-mixed-precision-accumulation"
FEWER, SMALLER, REPORT = "-O1.*--max-batch-size", "--num-cores.*--quantize", "fault of neuron-shard"
ERRORS = [
    *((f"[NCC_{code}] Instructions generated exceed the limit", "limit of instructions", FEWER)
      for code in ("EBVF030", "EVRF007", "EXTP004")),
    ("[NLA001] Too many instructions after unroll", "limit of instructions", FEWER),
    *((f"[{code}] Estimated peak HBM usage exceeds 16GB", "16 GiB", SMALLER)
      for code in ("XCG815", "NCC_EOOM001", "NCC_EOOM002", "NCC_EVRF009", "NCC_EXSP001")),
    *((f"[NCC_{code}] Not supported", "lacks an operation", "install the SDK")
      for code in ("EUOC002", "EVRF001", "EHCA005", "EVRF015")),
    ("[NCC_ESPP004] Data type is not supported", "lacks a data type", "--dtype bfloat16"),
    ("[NCC_EVRF060] Scatter of integers", "narrow an integer", "--implicit-integer-downcast"),
    ("[NCC_EARG001] Illegal argument", "refused its arguments", "NEURON_CC_FLAGS"),
    ("[NCC_EVRF064] HLO verification failed", "found a fault", REPORT),
    ("[NCC_IXCG856] MATCH_REPLACE8", "internal error", "aws-neuron-sdk"),
    ("[TEN404] Internal tensorizer error", "internal error", "aws-neuron-sdk"),
    ("[F137] neuronx-cc was forcibly killed", "host ran out of memory", "fewer than 2 compile workers"),
    ("terminate called after throwing std::bad_alloc", "host ran out of memory", "host with more memory"),
    ("SIGKILL", "host ran out of memory", "host with more memory"),
    ("OSError: [Errno 28] No space left on device", "disk space", "TMPDIR"),
    ("something new", "compiler failed", "read its output"),
]  # fmt: skip


@pytest.fixture
def place(tmp_path, monkeypatch):
    """The working folder, and that for temporary files."""
    (folder := tmp_path / "place").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def compile_to(folder, model, **fields):
    config, spec = native.settings(model, emulate=False, **native.FEWEST_GRAPHS, few_graphs=True, **fields)
    compile_graphs(config, spec, folder, 2, lambda *_: None)


def flags_given(monkeypatch, own):
    monkeypatch.setenv("NEURON_CC_FLAGS", own)
    with mock.patch.object(
        subprocess, "run", return_value=subprocess.CompletedProcess([], 0, b"", b"")
    ) as run:
        open_neuronx_cc()(b"")
    return " ".join(run.call_args.args[0][5:])


@pytest.mark.parametrize(
    ("own", "flags"),
    [
        ("", OURS),
        (" -O1 '--auto-cast' all ", f"-O1 --auto-cast all {OURS.replace(' --auto-cast=none', '')}"),
        ("--target inf2", f"--target inf2 {OURS.partition(' ')[2]}"),
        ("--disable-mixed-precision-accumulation", f"--disable-mixed-precision-accumulation {OURS[:55]}"),
        ("--cache_dir /c -O1 --retry_failed_compilation --no_cache", f"-O1 {OURS}"),
    ],
)
def test_the_users_flags_come_before_ours_and_replace_them(monkeypatch, logs, own, flags):
    assert flags_given(monkeypatch, own) == flags
    assert any("ignores --cache_dir" in line for line in logs) == ("--cache_dir" in own)


@pytest.mark.parametrize(("own", "words"), [("--output=x", "sets itself"), ("-O1 'open", "cannot be split")])
def test_flags_that_cannot_work_are_refused(monkeypatch, own, words):
    with pytest.raises(SetupError, match=words):
        flags_given(monkeypatch, own)


def test_a_flag_that_the_compiler_lacks_is_laid_at_the_variables_door(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--fast")
    with pytest.raises(SetupError, match="refused its arguments.*--fast.*correct NEURON_CC_FLAGS"):
        compile_to(tmp_path, tiny_model())


def test_no_compiler(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match="no neuronx-cc on PATH"):
        compile_to(tmp_path, tiny_model())


@pytest.mark.parametrize(("words", "cause", "fix"), ERRORS)
def test_each_kind_of_error_names_its_graph_and_leaves_no_file(
    tiny_model, tmp_path, place, words, cause, fix
):
    os.environ["STAND_IN_CC_FAILS"] = f"head: {words}"
    with pytest.raises(SetupError) as failure:
        compile_to(tmp_path / "neffs", tiny_model())
    assert "on the graph head-16x1-64" in failure.value.cause and cause in failure.value.cause
    assert words in failure.value.cause or words in ("SIGKILL", "something new")
    assert re.search(fix, failure.value.fix)
    assert not os.listdir(place)


def test_codes_that_aws_documents_alike_get_the_same_advice():
    index = (peer(NEURON_SDK) / "compiler/error-codes/index.rst").read_text()
    documented = dict(re.findall(r":ref:`(NCC_\w+) <.*\n\s+- (.*)", index))
    kinds = {
        "number of instructions": "limit of instructions",
        "high-bandwidth memory": "16 GiB",
        "unsupported operator|not recognized": "lacks an operation",
        "^(Unsupported .*data type|Data type|Complex)": "lacks a data type",
        "integer operands": "narrow an integer",
    }
    for said, kind in kinds.items():
        codes = [code for code, message in documented.items() if re.search(said, message)]
        assert codes and all(kind in compiler_failed("g", f"[{code}]", 1).cause for code in codes), kind


def test_a_host_that_runs_out_is_no_reason_to_leave_the_shortlist_out_for_good(tiny_model, tmp_path):
    os.environ["STAND_IN_CC_FAILS"] = "shortlist: SIGKILL"
    with pytest.raises(SetupError, match="host ran out of memory.*--no-shortlist does without"):
        compile_to(tmp_path, tiny_model())


def test_a_failure_ends_the_other_compilers_and_their_children(tiny_model, tmp_path, place):
    (noted := tmp_path / "pids").mkdir()
    os.environ.update(STAND_IN_CC_FAILS="head: [NCC_EOOM001]", STAND_IN_CC_HANGS=str(noted))
    with pytest.raises(SetupError, match="16 GiB"):
        compile_to(tmp_path / "neffs", tiny_model())
    (pid,) = map(int, os.listdir(noted))
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert not os.listdir(place)


def test_a_failed_export_leaves_no_neff_and_no_artifact(stand_in_sdk, tiny_model, tmp_path, place):
    env = {
        **stand_in_sdk.environment(tmp_path),
        "STAND_IN_CC_FAILS": "clear: [NCC_EBVF030]",
        "TMPDIR": place,
    }
    done = run_command("export", "--model-id", tiny_model(), "--output", place / "artifact", env=env)

    assert done.returncode == 1
    assert re.search("limit of instructions on the graph clear-1x256-1.*-O1", done.stderr.splitlines()[-1])
    assert not list(tmp_path.rglob("*.neff"))
    assert [path for path in place.rglob("*") if "torchinductor" not in path.name] == []


@pytest.mark.parametrize("kind", ["shortlist", "pick", "edit"])
def test_without_any_graph_of_the_shortlist_the_plain_head_serves(tiny_model, tmp_path, logs, kind):
    os.environ["STAND_IN_CC_FAILS"] = f"{kind}: [NCC_IXCG856] MATCH_REPLACE8"
    compile_to(tmp_path, tiny_model())
    graphs = GraphRecord.read(tmp_path).graphs
    assert {path.name for path in tmp_path.glob("*.neff")} == {graph.file for graph in graphs}
    assert not {graph.shape.kind for graph in graphs} & {"shortlist", "pick", "edit"}

    fields = {"emulate": False, "compiled_dir": str(tmp_path), **native.FEWEST_GRAPHS}
    backend = native.load(tiny_model(), **fields)
    report = verify(native.settings(tiny_model(), **fields)[0], backend)

    assert not native.lists(backend)
    assert sum("plain head" in line and f"on the graph {kind}-" in line for line in logs) == 2
    assert report.verdict == "incomplete"
    assert all("NCC_IXCG856" in graph.why for graph in report.graphs if graph.status != "matches")


def test_the_sdks_cache_keeps_what_a_failed_export_had_finished(tiny_model, tmp_path):
    os.environ.update(NEURON_COMPILE_CACHE_URL=str(tmp_path / "kept"), STAND_IN_CC_FAILS="pick: SIGKILL")
    with pytest.raises(SetupError):
        compile_to(tmp_path / "neffs", tiny_model())
    os.environ["STAND_IN_CC_FAILS"] = "trunk: it must not be compiled again"
    compile_to(tmp_path / "neffs", tiny_model())
    os.environ["NEURON_CC_FLAGS"] = "-O1"
    with pytest.raises(SetupError, match="graph trunk"):
        compile_to(tmp_path / "neffs", tiny_model())


def test_a_cache_that_cannot_be_written_costs_no_graph(tiny_model, tmp_path):
    os.environ["NEURON_COMPILE_CACHE_URL"] = "/dev/null/kept"
    compile_to(tmp_path, tiny_model())
    assert GraphRecord.read(tmp_path).graphs
