import os
import sys
from collections import namedtuple
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models

from shard.artifact import cache
from shard.artifact.provenance import Maker
from shard.backends.neuron.compiler_failures import compiler_failed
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
            assert {path.suffix for path in (machine.cache / "kind").iterdir()} == {".lock", ".partial"}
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
    assert [path.suffix for path in (machine.cache / "kind").iterdir()] == [".lock"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")], ids=["lost", "cut"])
def test_a_damaged_entry_is_built_again(damage, machine, logs):
    damage(cache.entry("kind", "key", fill) / "file")

    assert (cache.entry("kind", "key", fill) / "file").read_text() == "whole"
    assert any("is damaged and will be built again" in line for line in logs)


@pytest.mark.parametrize("name", ["file", "notes.txt", "runs/best.safetensors"])
@pytest.mark.parametrize("lost", ["other", ".contents", None])
def test_a_repair_keeps_what_someone_saved_in_the_entry(name, lost, machine):
    def build(folder):
        fill(folder)
        (folder / "other").write_text("whole")

    folder = cache.entry("kind", "key", build)
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("my own")
    if lost:
        (folder / lost).unlink()

    assert [path.read_text() for path in cache.entry("kind", "key", build).glob("[!.]*")] == ["whole"] * 2
    assert "my own" in [path.read_text() for path in machine.cache.rglob(name)]


def test_a_repair_leaves_no_copy_of_what_we_built_and_keeps_what_a_link_leads_to(machine, tmp_path):
    def build(folder):
        fill(folder)
        (folder / "other").write_text("whole")
        (folder / "link").symlink_to(tmp_path / "file")

    fill(tmp_path)
    (tmp_path / "file").chmod(0o644)
    (cache.entry("kind", "key", build) / "other").unlink()
    folder = cache.entry("kind", "key", build)

    assert list(machine.cache.rglob("file")) == [folder / "file"]
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize("is_public", [False, True])
def test_users_of_one_cache_share_only_its_public_entries(is_public, machine, monkeypatch):
    first = cache.entry("kind", "key", fill, is_public=is_public)
    monkeypatch.setattr(os, "getuid", lambda: 54321)

    assert (cache.entry("kind", "key", fill, is_public=is_public) == first) == is_public


def test_another_users_damaged_entry_is_left_to_them(machine, monkeypatch):
    theirs = cache.entry("kind", "key", fill, is_public=True)
    (theirs / "file").write_text("cut")
    monkeypatch.setattr(os, "getuid", lambda: 54321)

    assert (cache.entry("kind", "key", fill, is_public=True) / "file").read_text() == "whole"
    assert (theirs / "file").read_text() == "cut"


def test_a_folder_for_a_librarys_copies_is_private(machine):
    assert cache.private_folder("modules").stat().st_mode & 0o777 == 0o700


def test_what_was_built_during_an_upgrade_is_not_kept(machine, monkeypatch):
    def build(folder):
        fill(folder)
        monkeypatch.setattr(Maker, "state", lambda _: {"torch": "99"})

    with pytest.raises(SetupError, match="was changed while"):
        cache.entry("kind", "key", build)
    assert not any(machine.cache.rglob("file"))


def test_a_cache_that_cannot_be_written_gives_way_to_a_private_temporary_one(tmp_path, monkeypatch, logs):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NEURON_SHARD_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    root = cache.entry("kind", "key", fill).parents[1]

    assert (root.parent, root.stat().st_mode & 0o777) == (tmp_path, 0o700)
    assert any("file/cache cannot be written" in line for line in logs)


def test_a_shared_cache_serves_a_user_who_may_not_write_the_folders_that_another_made(
    machine, tmp_path, monkeypatch
):
    shared = cache.entry("kind", "shared", fill, is_public=True)
    cache.private_folder("modules")
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    monkeypatch.setattr(cache, "is_writable", lambda folder: folder == machine.cache)  # no mode stops root

    own = cache.entry("kind", "own", fill)

    assert temporary in own.parents and temporary in cache.private_folder("modules").parents
    assert cache.entry("kind", "own", lambda _: pytest.fail("built again")) == own
    assert cache.entry("kind", "shared", fill, is_public=True) == shared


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
    assert_says(str(caught.value), f"{machine.cache}/kind/key", ": No space left", "NEURON_SHARD_CACHE")


def test_a_compilers_full_disk_keeps_its_graph_and_names_both_folders(machine):
    def build(folder):
        raise compiler_failed("trunk-4x1-2", "OSError: [Errno 28] No space left on device", 1)

    with pytest.raises(SetupError) as caught:
        cache.entry("kind", "key", build)
    assert_says(str(caught.value), "on the graph trunk-4x1-2", "TMPDIR", "NEURON_SHARD_CACHE")


def test_weights_are_not_converted_onto_a_disk_without_room(copy_of, jobs, monkeypatch):
    to_pickle(model := copy_of())
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(1000))

    assert_says(refusal(model), "Converting the weights needs more than", "NEURON_SHARD_CACHE")
    assert jobs == []
