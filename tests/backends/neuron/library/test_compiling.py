"""Compiling without a device, and loading what was compiled."""

import multiprocessing
import os
import subprocess
import time
from pathlib import Path

import pytest

from shard.backends.neuron.library import compiling
from shard.backends.neuron.library.compiling import compile_graphs, missing_neffs
from shard.backends.neuron.library.support import FAMILIES, NeffMismatch
from shard.types import SetupError
from tests.backends.contract import TOLERANCE
from tests.support import neuron

FOUR_GRAPHS = {"max_total_tokens": 200}


def compile_into(folder, library, model_dir, workers=2, **fields):
    reports = []
    with neuron.using(library):
        config, spec = neuron.settings(library, model_dir, **fields)
        compile_graphs(config, spec, folder, workers, lambda *counts: reports.append(counts))
    return reports


@pytest.fixture
def neffs(library, tiny_model, tmp_path):
    compile_into(tmp_path / "neffs", library, tiny_model("llama"))
    return tmp_path / "neffs"


@pytest.mark.parametrize("family", FAMILIES)
def test_what_was_compiled_loads_without_the_compiler(library, tiny_model, tmp_path, monkeypatch, family):
    reports = compile_into(tmp_path, library, tiny_model(family), num_cores=2)
    total = len(list(tmp_path.glob("*.neff")))
    assert reports == [(done, total) for done in range(total + 1)]
    assert len(os.listdir(tmp_path)) == total >= 2
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("a compile worker was started"))
    backend = neuron.load(library, tiny_model(family), num_cores=2, compiled_dir=str(tmp_path))
    assert neuron.worst_error(backend, tiny_model(family)) < TOLERANCE


def test_compiling_never_touches_the_runtime(tiny_model, tmp_path, monkeypatch):
    from shard.emulator import sdk

    for name in sdk._OPERATORS:
        monkeypatch.setitem(sdk._OPERATORS, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
    for family in FAMILIES:
        assert compile_into(tmp_path / family, "emulated", tiny_model(family))[-1][0] >= 2


@pytest.mark.parametrize(
    ("change", "missing"),
    [
        ({}, 0),
        ({"max_input_tokens": 40}, 0),
        ({"enable_prefill_logprobs": True}, 1),
        ({"max_batch_size": 2}, 2),
        ({"max_total_tokens": 65}, 2),
        ({"num_cores": 2}, 2),
        ({"dtype": "bfloat16"}, 2),
        ({"quantize": "int8"}, 2),
        ({"optimum_graphs": True}, 2),
    ],
    ids=str,
)
def test_which_settings_change_the_graphs(library, tiny_model, neffs, change, missing):
    settings = neuron.settings(library, tiny_model("llama"), compiled_dir=str(neffs), **change)
    assert len(missing_neffs(*settings)) == missing


def test_theta_changes_the_graphs_and_the_weights_do_not(library, tiny_model, neffs):
    def missing(**options):
        return missing_neffs(*neuron.settings(library, tiny_model(**options), compiled_dir=str(neffs)))

    assert missing(initializer_range=0.1) == []
    assert len(missing(rope_theta=10000.0)) == 2


def test_no_matching_neff_comes_with_the_shape_and_the_fix(library, tiny_model, neffs):
    with pytest.raises(NeffMismatch) as failure:
        neuron.load(library, tiny_model("llama"), compiled_dir=str(neffs), max_batch_size=2)
    assert failure.value.cause.startswith(
        f"The NEFFs in {neffs} are not those of the graphs built here (batch size 2"
    )
    assert "Could not find a matching NEFF" in failure.value.cause
    assert "reserialize" not in failure.value.cause
    assert "neuron-shard export" in failure.value.fix


def test_a_damaged_neff_is_called_damaged(library, tiny_model, neffs):
    victim = min(neffs.iterdir())
    victim.write_bytes(victim.read_bytes()[:-9])
    with pytest.raises(NeffMismatch, match="cannot load a NEFF: it is damaged"):
        neuron.load(library, tiny_model("llama"), compiled_dir=str(neffs))


def test_a_folder_without_neffs_is_refused_before_the_weights_are_read(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(NeffMismatch, match="There is no NEFF in"):
        neuron.load("double", tmp_path, compiled_dir=str(tmp_path))


@pytest.mark.parametrize(
    ("fault", "workers", "words"),
    [
        ("kill", 3, "ran out of memory.*SIGKILL.*fewer than 3 compile workers"),
        ("kill", 1, "ran out of memory.*Fix: lower --max-total-tokens"),
        ("Command 'neuronx-cc compile' returned non-zero exit status 137.", 1, "ran out of memory"),
        ("[F137] neuronx-cc was forcibly killed", 1, "ran out of memory"),
        ("Too many instructions", 1, "compiler failed.*Too many instructions.*NEURON_CC_FLAGS"),
    ],
)
def test_a_failed_compile_is_explained(tiny_model, tmp_path, monkeypatch, fault, workers, words):
    monkeypatch.setenv("NEURON_DOUBLE_COMPILE", fault)
    with pytest.raises(SetupError, match=words):
        compile_into(tmp_path, "double", tiny_model("llama"), workers, **FOUR_GRAPHS)
    assert not os.listdir(tmp_path)


class Graph:
    num_exec_repetition = 1

    def __init__(self, work):
        self.compile = lambda repetitions: work()


def test_one_failure_ends_the_other_workers():
    graphs = {"slow": Graph(lambda: time.sleep(600)), "bad": Graph(lambda: os._exit(3))}
    before = set(multiprocessing.active_children())
    with pytest.raises(SetupError, match="a compile worker ended with exit status 3"):
        list(compiling._compile_all(graphs, workers=2))
    assert set(multiprocessing.active_children()) <= before


def test_as_many_graphs_compile_at_once_as_there_are_workers_and_no_more():
    pair, running = multiprocessing.Barrier(2), multiprocessing.Semaphore(2)

    def work():
        assert running.acquire(block=False), "a third worker is running"
        pair.wait(timeout=60)
        time.sleep(0.05)
        running.release()
        return b"neff" * 100_000  # more than a pipe holds

    compiled = dict(compiling._compile_all({name: Graph(work) for name in "abcdef"}, workers=2))
    assert compiled == dict.fromkeys("abcdef", b"neff" * 100_000)


def test_a_compile_leaves_nothing_behind_and_inherits_no_failure(tmp_path, monkeypatch):
    monkeypatch.delenv("NEURON_COMPILE_CACHE_URL", raising=False)
    monkeypatch.chdir(tmp_path)

    def work():
        Path("log-neuron-cc.txt").touch()
        cache = Path(os.environ["NEURON_COMPILE_CACHE_URL"])
        cache.mkdir()  # fails if an earlier compile had the same
        return bytes(cache)

    for _ in range(2):
        ((_, cache),) = compiling._compile_all({"graph": Graph(work)}, workers=1)
        assert not os.path.exists(cache) and not os.listdir(tmp_path)


@pytest.mark.parametrize("words", ["Too many instructions", "forcibly killed"])
@pytest.mark.parametrize("cache", ["relative", "s3://bucket/cache"])
def test_a_cache_that_the_user_chose_is_used_and_named_in_a_failure(cache, words, monkeypatch):
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", cache)

    def work():
        raise RuntimeError(f"{words} in {os.environ['NEURON_COMPILE_CACHE_URL']}")

    with pytest.raises(SetupError) as failure:
        list(compiling._compile_all({"graph": Graph(work)}, workers=1))
    assert f"in {os.path.abspath(cache) if cache == 'relative' else cache}]" in failure.value.cause
    assert f"{cache} remembers failures" in failure.value.fix


@pytest.mark.parametrize(
    ("status", "stderr", "words"),
    [
        (
            70,
            "[F137] neuronx-cc was forcibly killed",
            r"ran out of memory \[neuronx-cc returned 70: \[F137\]",
        ),
        (-9, "", "ran out of memory"),
        (70, "[NLA001] Bad\n graph", r"compiler failed \[neuronx-cc returned 70: \[NLA001\] Bad graph\]"),
    ],
)
def test_the_cause_is_taken_from_the_compiler_s_stderr(status, stderr, words):
    def work():  # as libneuronxla fails
        command = ["neuronx-cc", "compile"]
        raise subprocess.CalledProcessError(
            status, command, stderr=f"Failed compilation with {command}:\n{stderr}"
        )

    with pytest.raises(SetupError, match=words):
        list(compiling._compile_all({"graph": Graph(work)}, workers=1))


def test_an_empty_neff_is_a_failure():
    with pytest.raises(SetupError, match="compiler failed.*empty NEFF"):
        list(compiling._compile_all({"graph": Graph(lambda: b"")}, workers=1))
