"""`export --update`: an artifact is reused only if the same weights, settings and code made it."""

import fcntl
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.commands.export import export
from shard.artifact.output import Output
from shard.artifact.provenance import Maker
from shard.types import SetupError
from tests.support.checkpoints import assert_serves_like, edit_json, edit_tensors, options, plan, snapshot

pytestmark = pytest.mark.slow


@pytest.fixture
def updated(inf2, tmp_path):
    """Gives the folder that the link leads to."""

    def update(model, **fields):
        export(options(model, dtype="float32", **fields), tmp_path / "out/current", update=True)
        return (tmp_path / "out/current").resolve()

    return update


def retrain(model):
    edit_tensors(model, lambda tensors: {name: array[::-1].copy() for name, array in tensors.items()})


def test_the_same_content_is_not_exported_again(updated, copy_of, jobs):
    first = updated(model := copy_of())
    before = snapshot(first)
    (model / "model.safetensors").touch()

    assert (updated(model), snapshot(first), jobs) == (first, before, ["compile"])


def test_other_weights_get_another_artifact_and_the_old_one_stays(updated, copy_of, tmp_path, jobs):
    first = updated(model := copy_of())
    before = snapshot(first)
    retrain(model)

    assert updated(model) != first and snapshot(first) == before
    assert_serves_like(plan(tmp_path / "out/current").config, model)
    assert jobs == ["compile"]


def test_a_branch_that_moves_is_followed(updated, hub, copy_of, tiny_model):
    hub.publish("team/tiny", tiny_model())
    updated("team/tiny")
    retrain(model := copy_of())
    hub.publish("team/tiny", model)

    assert_serves_like(plan(updated("team/tiny")).config, model)


def test_settings_templates_readers_and_code_count_too(updated, copy_of, monkeypatch):
    model = copy_of()
    for path in (model, *model.iterdir()):
        path.chmod(0o755)
    found = [updated(model), updated(model, max_batch_size=2)]
    edit_json(model / "tokenizer_config.json", model_max_length=77)
    found.append(updated(model))
    model.chmod(0o700)
    found.append(updated(model))
    monkeypatch.setattr(Maker, "state", lambda _: {"shard/system/files.py": "changed"})
    found.append(updated(model))

    assert len(set(found)) == len(found)


def test_an_artifact_that_was_changed_is_neither_used_nor_deleted(updated, copy_of):
    retrain(first := updated(model := copy_of()))
    before = snapshot(first)
    second = updated(model)

    assert second == updated(model) != first and snapshot(first) == before
    assert_serves_like(plan(second).config, model)


def test_an_artifact_that_was_deleted_is_written_again(updated, tiny_model):
    shutil.rmtree(updated(tiny_model()))

    assert_serves_like(plan(updated(tiny_model())).config, tiny_model())


def test_a_second_link_waits_for_the_artifact_that_another_export_is_writing(
    updated, tiny_model, tmp_path, monkeypatch
):
    same, other = options(tiny_model(), dtype="float32"), tmp_path / "out/other"
    copy, flock, started, has_come = Output.copy, fcntl.flock, [], threading.Event()

    def flock_and_tell(file, operation):
        try:
            flock(file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            has_come.set()
            flock(file, operation)

    def copy_once_the_second_has_come(*given):
        if not started:
            started.append(pool.submit(export, same, other, update=True))
            assert has_come.wait(60)
        return copy(*given)

    monkeypatch.setattr(fcntl, "flock", flock_and_tell)
    monkeypatch.setattr(Output, "copy", copy_once_the_second_has_come)
    with ThreadPoolExecutor(1) as pool:
        first = updated(tiny_model())

    assert (started[0].result(), other.resolve()) == (0, first)


@pytest.mark.parametrize("kind", ["file", "folder", "link"])
def test_only_a_link_of_its_own_is_replaced(kind, updated, tiny_model, tmp_path, jobs):
    (tmp_path / "out").mkdir()
    path = tmp_path / "out/current"
    {"file": path.touch, "folder": path.mkdir, "link": lambda: path.symlink_to(tiny_model())}[kind]()
    before = snapshot(tmp_path / "out")

    with pytest.raises(SetupError, match="is no link that --update made"):
        updated(tiny_model())
    assert snapshot(tmp_path / "out") == before and jobs == []
