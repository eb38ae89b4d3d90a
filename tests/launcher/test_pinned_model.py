import os
import shutil
import signal
import stat
import sys
import tempfile
from pathlib import Path

import pytest

from launcher.process.pinned_model import PinnedModel
from launcher.process.private_folder import private_folder
from shard.checkpoint.pooled import Pooled
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.replicas.held_files import OverwrittenError, verified
from shard.types import SetupError
from tests.support.servers import launched, wait_for
from tests.vectors.models import planned, write_pinned_embedder

SMALL = (
    *("model/config.json", "model/tokenizer.json", "model/modeling_own.py", "compiled/graphs.json"),
    *("adapter/adapter_model.safetensors", "own/tokenizer_config.json"),
)
LARGE = ("model/model.safetensors", "compiled/decode.neff")


@pytest.fixture
def source(tmp_path):
    for name in (*SMALL, *LARGE, "adapter/optimizer.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"first {name}")
    (tmp_path / "adapter/adapter_config.json").write_text('{"r": 4}')
    return tmp_path


@pytest.fixture
def pin(source):
    config = ShardConfig(
        str(source / "model"),
        compiled_dir=str(source / "compiled"),
        lora_adapters=(("x", str(source / "adapter")),),
        adapter_tokenizers=(("x", str(source / "own")),),
    )
    with private_folder() as folder:
        yield lambda reloads=True: PinnedModel(config, folder, reloads)


def pinned_path(pinned, name):
    config = pinned.config
    folders = {
        "model": config.model_dir,
        "compiled": config.compiled_dir,
        "adapter": dict(config.lora_adapters)["x"],
        "own": dict(config.adapter_tokenizers)["x"],
    }
    return Path(folders[Path(name).parent.name], Path(name).name)


def test_the_front_can_read_an_embedder_with_a_dense_layer(tmp_path):
    config = planned(write_pinned_embedder(tmp_path))
    with private_folder() as folder, PinnedModel(config, folder, reloads=False) as pinned:
        assert Pooled.of_folder(pinned.config.model_dir, ModelSpec.of(config)).width == 8


def overwrite(path):
    before = path.stat()
    path.write_text(path.read_text().replace("first", "other"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    wait_for(lambda: path.chmod(0o644) or path.stat().st_ctime_ns != before.st_ctime_ns, "the clock's tick")


def replace(path):
    path.with_name("new").write_text("other")
    path.with_name("new").replace(path)


@pytest.mark.parametrize(
    ("change", "names"),
    [(overwrite, SMALL), (replace, SMALL + LARGE), (Path.unlink, SMALL + LARGE), (Path.touch, LARGE)],
)
def test_the_first_content_outlasts_a_change(pin, source, change, names):
    with pin() as pinned:
        pinned.confirm()
        for name in names:
            change(source / name)
        with verified(pinned.held):
            assert [pinned_path(pinned, name).read_text() for name in names] == [f"first {n}" for n in names]


@pytest.mark.parametrize("name", LARGE)
def test_an_overwritten_large_file_is_refused_before_or_after_a_reload(pin, source, name):
    with pin() as pinned:
        pinned.confirm()
        with pytest.raises(SetupError, match=f"{name} changed while"), verified(pinned.held):
            overwrite(source / name)
        with pytest.raises(OverwrittenError, match=name), verified(pinned.held):
            pytest.fail("it went on to load")


@pytest.mark.parametrize("change", [overwrite, replace, Path.unlink])
@pytest.mark.parametrize("name", SMALL + LARGE)
def test_a_change_before_the_first_loads_have_ended_is_refused(pin, source, name, change):
    with pin() as pinned:
        change(source / name)
        with pytest.raises(SetupError, match=f"{name} changed while the model was loading"):
            pinned.confirm()


def test_a_trainers_other_files_are_neither_copied_nor_watched(pin, source):
    with pin() as pinned:
        overwrite(source / "adapter/optimizer.pt")
        pinned.confirm()
        assert not pinned_path(pinned, "adapter/optimizer.pt").exists()


@pytest.mark.parametrize("reloads", [True, False])
def test_copies_are_private_and_large_files_are_not_copied(pin, reloads):
    with pin(reloads) as pinned:
        folder = Path(pinned.config.model_dir).parent
        copies = [path for path in (folder, *folder.rglob("*")) if not path.is_symlink()]
        assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in copies)
        names = {path.name for path in copies}
    assert "tokenizer.json" in names and not names & {"model.safetensors", "decode.neff"}
    assert ("adapter_model.safetensors" in names) == reloads


def test_a_full_disk_is_explained(pin, monkeypatch):
    monkeypatch.setattr(shutil, "copyfile", lambda *_: Path("/dev/full").write_text("x"))
    with pytest.raises(SetupError, match=r"No space left.*TMPDIR"):
        pin()


def test_only_the_folders_of_dead_launchers_are_cleared_away(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (users := tmp_path / "served-model-v2").mkdir()
    with private_folder() as live:
        dead = shutil.copytree(live, tmp_path / "served-model-dead")
        with private_folder():
            assert [each.exists() for each in (users, live, dead)] == [True, True, False]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_the_folder_goes_however_its_owner_ends(tmp_path, signum):
    program = """
import signal, time
from launcher.process.private_folder import private_folder
signal.signal(signal.SIGINT, signal.default_int_handler)
with private_folder() as folder:
    (folder / "link").symlink_to(folder.parent / "kept")
    print("made", flush=True)
    time.sleep(600)
"""
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/file").touch()
    with launched(sys.executable, "-c", program, env={"TMPDIR": tmp_path, "PATH": "/nowhere"}) as owner:
        owner.wait_for_log("made")
        owner.process.send_signal(signum)
        wait_for(lambda: os.listdir(tmp_path) == ["kept"], "the folder to go")
    assert (tmp_path / "kept/file").exists()
