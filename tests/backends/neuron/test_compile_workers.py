"""The processes that run the compiler, for either engine."""

import multiprocessing
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from shard.backends.neuron import compile_workers
from shard.backends.neuron.compile_workers import Job
from shard.types import SetupError
from tests.support import neuron


def compile_all(graphs, workers):
    jobs = {name: Job(name, work) for name, work in graphs.items()}
    return ((name, outcome.neff) for name, outcome in compile_workers.compile_all(jobs, workers))


def test_one_failure_ends_the_other_workers():
    graphs = {"slow": lambda: time.sleep(600), "bad": lambda: os._exit(3)}
    before = set(multiprocessing.active_children())
    with pytest.raises(SetupError, match="a compile worker ended with exit status 3"):
        list(compile_all(graphs, workers=2))
    assert set(multiprocessing.active_children()) <= before


def test_as_many_graphs_compile_at_once_as_there_are_workers_and_no_more():
    pair, running = multiprocessing.Barrier(2), multiprocessing.Semaphore(2)

    def work():
        assert running.acquire(block=False), "a third worker is running"
        pair.wait(timeout=60)
        time.sleep(0.05)
        running.release()
        return b"neff" * 100_000  # more than a pipe holds

    compiled = dict(compile_all(dict.fromkeys("abcdef", work), workers=2))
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
        ((_, cache),) = compile_all({"graph": work}, workers=1)
        assert not os.path.exists(cache) and not os.listdir(tmp_path)


@pytest.mark.parametrize("cache", ["relative", "s3://bucket/cache"])
def test_a_cache_that_the_user_chose_is_used_and_named_in_a_failure(tiny_model, cache, monkeypatch):
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", cache)
    monkeypatch.setenv("NEURON_DOUBLE_COMPILE", "Too many instructions")

    ((_, used),) = compile_all({"graph": lambda: os.environb[b"NEURON_COMPILE_CACHE_URL"]}, workers=1)
    with pytest.raises(SetupError, match=f"on the graph decode-64.*{cache} remembers failures"):
        neuron.load("double", tiny_model())

    assert used.decode() == (os.path.abspath(cache) if cache == "relative" else cache)


@pytest.mark.parametrize(
    ("status", "stderr", "words"),
    [
        (
            70,
            "[F137] neuronx-cc was forcibly killed",
            r"ran out of memory \[neuronx-cc returned 70: \[F137\]",
        ),
        (-9, "", "ran out of memory"),
        (
            70,
            "[NLA001] Bad\n graph",
            r"compiler failed on the graph graph \[neuronx-cc returned 70: \[NLA001\] Bad graph\]",
        ),
    ],
)
def test_the_cause_is_taken_from_the_compiler_s_stderr(status, stderr, words):
    def work():  # as libneuronxla fails
        command = ["neuronx-cc", "compile"]
        raise subprocess.CalledProcessError(
            status, command, stderr=f"Failed compilation with {command}:\n{stderr}"
        )

    with pytest.raises(SetupError, match=words):
        list(compile_all({"graph": work}, workers=1))


def test_the_librarys_compiler_leaves_nothing_in_its_default_folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("NEURON_DOUBLE_WORK_DIR", str(tmp_path))
    neuron.load("double", tiny_model())
    assert not os.listdir(tmp_path)


def test_an_empty_neff_is_a_failure():
    with pytest.raises(SetupError, match="compiler failed.*empty NEFF"):
        list(compile_all({"graph": lambda: b""}, workers=1))


@pytest.mark.parametrize("chosen", [False, True], ids=["TEMP", "TMPDIR"])
def test_scratch_is_under_tmp_unless_tmpdir_says_otherwise(tmp_path, monkeypatch, chosen):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("TEMP", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path) if chosen else "")
    folders = {
        "working": lambda: os.fsencode(os.path.dirname(os.getcwd())),
        "python's": lambda: os.fsencode(tempfile.gettempdir()),
        "the compiler's": lambda: os.environb[b"TMPDIR"],
    }
    (scratch,) = {Path(os.fsdecode(folder)).resolve() for _, folder in compile_all(folders, workers=1)}
    assert scratch.parent == (tmp_path if chosen else Path("/tmp")).resolve()
