"""No copy of a checkpoint, in an artifact or in the cache, is more readable than its source."""

import os
import shutil
import struct

import pytest

from launcher.commands.export import export
from tests.support.checkpoints import options, plan, to_pickle
from tests.support.hub import TOKEN

pytestmark = pytest.mark.slow

GROUP, OTHERS = 3, 0  # where their bits are in a mode
TEAM = 4321


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def model(copy_of):
    return with_modes(copy_of(name="models/tuned"), 0o755, 0o644)


def with_modes(folder, folder_mode, file_mode):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(folder_mode if path.is_dir() else file_mode)
    return folder


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in [folder, *folder.rglob("*")]}


def readable(folder, whose):
    """The files that such a user can reach from the folder and read."""
    if not folder.stat().st_mode >> whose & 1:
        return []
    paths = [path for path in folder.iterdir() if not path.is_symlink()]
    files = [p for p in paths if p.is_file() and p.stat().st_mode >> whose & 4]
    return files + [file for path in paths if path.is_dir() for file in readable(path, whose)]


def give_to_team(*paths):
    try:
        for path in paths:
            os.chown(path, -1, TEAM)
    except OSError:
        pytest.skip("needs the right to give files to another group")


def set_access_list(path, kind, named_user, group, mask, others):
    anyone = 0xFFFFFFFF
    entries = [
        (1, 7, anyone),
        (2, named_user, 0),
        (4, group, anyone),
        (16, mask, anyone),
        (32, others, anyone),
    ]
    content = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(path, f"system.posix_acl_{kind}", content)
    except (OSError, AttributeError):
        pytest.skip("needs a file system with access lists")


PRIVATE = {
    "all of it": lambda model: with_modes(model, 0o700, 0o600),
    "its folder": lambda model: model.chmod(0o700),
    "a folder above": lambda model: model.parent.chmod(0o700),
    "its weights": lambda model: (model / "model.safetensors").chmod(0o600),
    "its tokenizer": lambda model: (model / "tokenizer.json").chmod(0o600),
    "its config": lambda model: (model / "config.json").chmod(0o600),
    "to its own group": lambda model: (model / "model.safetensors").chmod(0o604),
    "pickled": lambda model: (to_pickle(model), model.chmod(0o700)),
    "but for one user": lambda model: set_access_list(model / "model.safetensors", "access", 4, 0, 4, 0),
    "to one user": lambda model: set_access_list(model / "model.safetensors", "access", 0, 4, 4, 4),
}


@pytest.mark.parametrize("way", PRIVATE)
def test_the_copies_of_a_private_checkpoint_are_private(way, model, exported, inf2):
    PRIVATE[way](model)

    assert modes(exported(model)) == {0o700, 0o600}
    assert readable(inf2.cache, GROUP) == readable(inf2.cache, OTHERS) == []


def test_weights_are_as_private_as_the_folder_that_their_link_leads_to(model, exported, tmp_path):
    (tmp_path / "vault").mkdir(0o700)
    (model / "model.safetensors").symlink_to(shutil.move(model / "model.safetensors", tmp_path / "vault"))

    assert modes(exported(model)) == {0o700, 0o600}


def test_a_private_chat_template_makes_the_artifact_private(model, exported, tmp_path):
    (template := tmp_path / "template.json").write_text('{"chat_template": "Our own prompt"}')
    template.chmod(0o600)

    assert modes(exported(model, tokenizer_config_path=str(template))) == {0o700, 0o600}


@pytest.mark.parametrize("private", ["adapter", "base"])
def test_a_merge_is_as_private_as_either_of_its_parts(private, model, exported, inf2, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    lora = LoraConfig(r=4, target_modules=["q_proj"])
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).save_pretrained(tmp_path / "adapter")
    adapter = with_modes(tmp_path / "adapter", 0o755, 0o644)
    (adapter if private == "adapter" else model).chmod(0o700)

    assert modes(exported(adapter)) == {0o700, 0o600}
    assert readable(inf2.cache, OTHERS) == [] != list(inf2.cache.glob("weights/*/*.safetensors"))


@pytest.mark.parametrize("mounted", [False, True], ids=["new folder", "empty folder"])
def test_nothing_is_readable_while_it_is_being_written(mounted, model, exported, inf2, tmp_path, monkeypatch):
    to_pickle(model)
    model.chmod(0o700)
    (tmp_path / "out/artifact" if mounted else tmp_path / "out").mkdir(parents=True)
    seen = []
    monkeypatch.setattr(
        os, "fsync", lambda _: seen.append(readable(tmp_path / "out", OTHERS) + readable(inf2.cache, OTHERS))
    )

    exported(model, "out/artifact")

    assert len(seen) > 5 and not any(seen)


@pytest.mark.parametrize("form", [lambda model: None, to_pickle], ids=["safetensors", "pickled"])
def test_a_public_checkpoint_gives_an_artifact_that_all_can_read(form, model, exported):
    form(model)
    (model / "optimizer.pt").touch(0o600)

    assert modes(exported(model)) == {0o755, 0o644}


def test_the_graphs_of_a_public_checkpoint_are_there_for_all_who_share_the_cache(model, exported, inf2):
    exported(model)

    assert set() < set(inf2.cache.glob("compiled/*/*.neff")) < set(readable(inf2.cache, OTHERS))


def test_the_copies_that_transformers_makes_of_a_models_code_are_private(model, inf2, monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "HF_MODULES_CACHE"})
    plan(model, backend="cpu", trust_remote_code=True)

    assert os.stat(os.environ["HF_MODULES_CACHE"]).st_mode & 0o777 == 0o700


def test_an_earlier_export_does_not_decide_who_reads_the_next(model, exported):
    exported(model)
    model.chmod(0o700)
    private = exported(model, "private")
    assert modes(private) == modes(exported(private, "again")) == {0o700, 0o600}

    model.chmod(0o755)
    assert modes(exported(model, "public")) == {0o755, 0o644}


def test_the_umask_applies_too(model, exported):
    os.umask(0o027)
    assert modes(exported(model)) == {0o750, 0o640}


def test_a_checkpoint_of_one_group_is_copied_for_that_group_alone(model, exported, inf2):
    give_to_team(model)
    model.chmod(0o750)
    artifact = exported(model)

    assert modes(artifact) == {0o750, 0o640}
    assert {path.stat().st_gid for path in [artifact, *artifact.rglob("*")]} == {TEAM}
    assert readable(inf2.cache, GROUP) == []

    (model / "tokenizer.json").chmod(0o640)
    assert modes(exported(model, "of two groups")) == {0o700, 0o600}


def test_a_group_that_we_cannot_give_the_copy_to_is_shut_out(model, exported, monkeypatch):
    def refuse(*_):
        raise PermissionError

    with_modes(model, 0o750, 0o640)
    monkeypatch.setattr(os, "chown", refuse)

    assert modes(exported(model)) == {0o700, 0o600}


def test_the_access_list_of_the_output_folder_lets_nobody_else_in(model, exported, tmp_path):
    with_modes(model, 0o750, 0o640)
    (tmp_path / "out").mkdir()
    set_access_list(tmp_path / "out", "default", 5, 5, 5, 0)

    assert "system.posix_acl_access" not in os.listxattr(
        exported(model, "out/artifact") / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("access", "expected"),
    [("public", {0o755, 0o644}), ("private", {0o700, 0o600})],
    ids=["public", "private"],
)
def test_a_download_in_a_private_home_is_as_public_as_its_repository(
    access, expected, hub, inf2, tiny_model, tmp_path
):
    hub.publish("team/tiny", tiny_model(), access=access)
    (tmp_path / "hub").mkdir(0o700)
    export(options("team/tiny", token=TOKEN), tmp_path / "artifact")

    assert modes(tmp_path / "artifact") == expected
