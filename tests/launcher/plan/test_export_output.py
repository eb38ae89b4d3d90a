"""An export deletes and overwrites only what an export wrote."""

import os
import shutil
import signal

import pytest

from launcher.plan import model_folder
from launcher.plan.planner import Planner
from launcher.process.signals import Interrupted
from shard.artifact.integrity import UNFINISHED
from shard.artifact.manifest import MANIFEST
from shard.types import SetupError
from tests.support.checkpoints import assert_says, edit_tensors, plan, refusal, to_pickle

pytestmark = pytest.mark.slow

THEIRS = (
    *("model-finetuned-epoch3.safetensors", "model-best.safetensors"),
    *("training_config.json", "adapter_config.json", "compiled/notes.txt"),
)
OUR_NAMES = ("config.json", "model.safetensors", "tokenizer.json", MANIFEST)
in_both_places = pytest.mark.parametrize("mounted", [False, True], ids=["new folder", "empty folder"])


def save(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def out(mounted, tmp_path):
    """The parent of the output. Its one entry is the folder that is being filled."""
    (tmp_path / "out/artifact" if mounted else tmp_path / "out").mkdir(parents=True)
    return tmp_path / "out"


@pytest.fixture
def moments(out, exported, tmp_path, monkeypatch):
    """Copies of `out` as SIGKILL would leave it, at each moment at which something is put on disk."""
    kept = []

    def keep(_):
        kept.append(shutil.copytree(out, tmp_path / f"moment-{len(kept)}"))

    exported(name="earlier")  # fills the cache
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", keep)
        exported(name="out/artifact")
    assert len(kept) > 5
    return kept


@pytest.fixture
def while_compiling(monkeypatch):
    def arrange(action):
        compiled_dir = Planner.compiled_dir
        monkeypatch.setattr(Planner, "compiled_dir", lambda *given: (action(), compiled_dir(*given))[1])

    return arrange


@in_both_places
def test_no_moment_of_the_writing_leaves_a_folder_that_loads_or_stops_the_next_export(moments, out, exported):
    for moment in moments:
        assert_says(refusal(next(moment.iterdir())), "an export that was interrupted")
        again = exported(name=f"{moment.name}/artifact")
        assert contents(moment) == contents(out) and plan(again).config.compiled_dir


@in_both_places
@pytest.mark.parametrize("names", [THEIRS, *([name] for name in OUR_NAMES)], ids=["others", *OUR_NAMES])
def test_files_saved_where_an_export_was_killed_survive_the_next(names, moments, exported):
    for moment in (moments[0], moments[-1]):
        save(next(moment.iterdir()), names)
        before = contents(moment)

        with pytest.raises(SetupError, match=f"is not empty \\({min(names)}.*overwrites nothing"):
            exported(name=f"{moment.name}/artifact")
        assert contents(moment) == before


@pytest.mark.parametrize("mounted", [True])
def test_a_link_in_place_of_our_folder_is_not_followed(moments, exported, tmp_path):
    folder = moments[-1] / "artifact"
    (folder / "compiled").symlink_to(kept := shutil.move(folder / "compiled", tmp_path / "kept"))
    before = contents(kept)

    with pytest.raises(SetupError, match=r"is not empty \(compiled\)"):
        exported(name=f"{moments[-1].name}/artifact")
    assert contents(kept) == before


@in_both_places
@pytest.mark.parametrize("ending", [SetupError("It failed", "retry."), Interrupted(signal.SIGTERM)], ids=repr)
def test_the_clean_up_takes_our_files_and_leaves_the_others(ending, out, exported, monkeypatch):
    def end_once_there_are_neffs(_):
        folder = next(out.iterdir())
        if any(folder.glob("compiled/*.neff")):
            save(folder, (*THEIRS, "config.json"))
            raise ending

    monkeypatch.setattr(os, "fsync", end_once_there_are_neffs)
    with pytest.raises(type(ending)):
        exported(name="out/artifact")

    assert contents(next(out.iterdir())) == dict.fromkeys((*THEIRS, "config.json"), b"mine")


@in_both_places
@pytest.mark.parametrize("name", OUR_NAMES)
def test_a_file_that_appears_during_the_export_is_not_overwritten(name, out, exported, while_compiling):
    while_compiling(lambda: ((out / "artifact").mkdir(exist_ok=True), save(out / "artifact", [name])))

    with pytest.raises(SetupError, match="not empty"):
        exported(name="out/artifact")
    assert contents(out) == {f"artifact/{name}": b"mine"}


def test_a_marker_that_is_a_link_is_not_written_through(exported, tmp_path):
    save(tmp_path, ["notes.txt"])
    (tmp_path / "artifact").mkdir()
    (tmp_path / "artifact" / UNFINISHED).symlink_to(tmp_path / "notes.txt")

    with pytest.raises(SetupError, match=UNFINISHED):
        exported()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_weights_that_are_saved_again_during_the_export_stop_it(copy_of, exported, while_compiling, tmp_path):
    model = copy_of()
    while_compiling(lambda: edit_tensors(model, lambda tensors: {k: -v for k, v in tensors.items()}))

    with pytest.raises(SetupError, match="model.safetensors changed during the export"):
        exported(model, "out/artifact")
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("command", ["export", "serve"])
def test_so_do_weights_that_are_saved_again_while_they_are_converted(command, copy_of, exported, monkeypatch):
    to_pickle(model := copy_of())
    to_pickle(later := copy_of(name="later"), lambda tensors: {k: -v for k, v in tensors.items()})
    convert = model_folder.run_child

    def convert_as_the_trainer_saves(*job):
        convert(*job)
        shutil.copy(later / "pytorch_model.bin", model)

    monkeypatch.setattr(model_folder, "run_child", convert_as_the_trainer_saves)
    with pytest.raises(SetupError, match="pytorch_model.bin changed while the model was being prepared"):
        exported(model) if command == "export" else plan(model, backend="cpu")
