import sys
from collections import namedtuple
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models

from shard.artifact import cache
from shard.types import SetupError
from tests.support.checkpoints import assert_says, refusal, to_pickle
from tests.support.servers import launched

# Builds an entry that holds its argument, and is done once the file `go` appears.
BUILDER = """
import pathlib, sys, time
from shard.artifact import cache
def build(folder):
    (folder / sys.argv[1]).touch()
    print("building", flush=True)
    while not (cache.cache_root() / "go").exists():
        time.sleep(0.01)
print("got", *(path.name for path in cache.entry("kind", "key", build).glob("[!.]*")))
"""


def builder(name):
    return launched(sys.executable, "-c", BUILDER, name)


def fill(folder):
    (folder / "file").write_text("whole")


def test_a_second_process_waits_for_the_first_and_builds_nothing(machine):
    with builder("first") as first:
        first.wait_for_log("building")
        with builder("second") as second:
            second.wait_for_log("Waiting for another process")
            assert not (machine.cache / "kind/key").exists()
            (machine.cache / "go").touch()

            assert (first.wait(), second.wait()) == (0, 0)
            assert first.last_line() == second.last_line() == "got first"


def test_a_waiting_process_takes_over_from_one_that_is_killed(machine):
    with builder("first") as first:
        first.wait_for_log("building")
        with builder("second") as second:
            second.wait_for_log("Waiting for another process")
            first.process.kill()
            second.wait_for_log("building\n$")
            (machine.cache / "go").touch()

            assert (second.wait(), second.last_line()) == (0, "got second")


def test_a_build_that_fails_leaves_nothing(machine):
    def fail(folder):
        fill(folder)
        raise OSError(28, "No space left on device")

    with pytest.raises(SetupError, match="No space left on device. Fix: .*NEURON_SHARD_CACHE"):
        cache.entry("kind", "key", fail)
    assert [path.name for path in (machine.cache / "kind").iterdir()] == ["key.lock"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")], ids=["lost", "cut"])
def test_a_damaged_entry_is_built_again(damage, machine, logs):
    damage(cache.entry("kind", "key", fill) / "file")

    assert (cache.entry("kind", "key", fill) / "file").read_text() == "whole"
    assert any("is damaged and will be built again" in line for line in logs)


def test_a_cache_that_cannot_be_written_gives_way_to_a_private_temporary_one(tmp_path, monkeypatch, logs):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NEURON_SHARD_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    root = cache.entry("kind", "key", fill).parents[1]

    assert (root.parent, root.stat().st_mode & 0o777) == (tmp_path, 0o700)
    assert any("file/cache cannot be written" in line for line in logs)


@pytest.mark.parametrize("writer", ["python", "tokenizers", "a child"])
def test_a_full_disk_is_named_whoever_meets_it(writer, machine):
    def build(folder):
        if writer == "python":
            Path("/dev/full").write_text("x")
        if writer == "tokenizers":
            Tokenizer(models.BPE()).save("/dev/full")
        raise SetupError(
            "The converter failed: I/O error: No space left on device (os error 28)", "see its log."
        )

    with pytest.raises(SetupError) as caught:
        cache.entry("kind", "key", build)
    assert_says(str(caught.value), f"{machine.cache}/kind/key: No space left", "NEURON_SHARD_CACHE")


def test_weights_are_not_converted_onto_a_disk_without_room(copy_of, jobs, monkeypatch):
    to_pickle(model := copy_of())
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(1000))

    assert_says(refusal(model), "Converting the weights needs more than", "NEURON_SHARD_CACHE")
    assert jobs == []
