"""Hub ids, against a mock of the hub."""

import os
import shutil
import threading
from pathlib import Path

import pytest

from launcher.plan.preparation import download
from shard.types import SetupError
from tests.support.checkpoints import (
    all_tensors,
    assert_says,
    edit_json,
    finding,
    options,
    plan,
    planner,
    refusal,
    served_dir,
    to_pickle,
)
from tests.support.hub import TOKEN
from tests.support.servers import NEURON_SHARD, is_gone, launched, wait_for

NAME = "team/tiny"


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_a_revision_is_served_and_its_commit_is_reported(hub, tiny_model):
    hub.publish(NAME, tiny_model())
    sha = hub.publish(NAME, tiny_model("gpt2"), revision="v2")

    for revision in ("v2", sha):
        made = plan(NAME, revision=revision)
        assert (made.config.model_id, made.model_sha) == (NAME, sha)
        assert all_tensors(made.config.model_dir) == all_tensors(tiny_model("gpt2"))
    assert all_tensors(served_dir(NAME)) == all_tensors(tiny_model())


def test_one_format_is_downloaded_and_only_once(hub, copy_of, tiny_model):
    folder = copy_of()
    to_pickle(folder)
    shutil.copy(tiny_model() / "model.safetensors", folder)
    hub.publish(NAME, folder)

    assert served_dir(NAME) == served_dir(NAME)
    assert sorted(hub.downloads) == sorted(path.name for path in tiny_model().iterdir())


def test_neither_doctor_nor_a_refusal_downloads_weights(hub, tiny_model):
    hub.publish(NAME, tiny_model())

    assert planner(NAME).failures == []
    assert_says(refusal(NAME, max_total_tokens=4096), "256 positions")
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(("access", "words"), [("gated", "is gated"), ("private", "shows no such model")])
def test_a_closed_model_needs_a_token(access, words, hub, tiny_model):
    hub.publish(NAME, tiny_model(), access=access)

    assert_says(refusal(NAME), words, "with no token", "HF_TOKEN")
    wrong = refusal(NAME, token="hf_wrong")
    assert_says(wrong, words, "the token given")
    assert "hf_wrong" not in wrong
    assert all_tensors(served_dir(NAME, token=TOKEN)) == all_tensors(tiny_model())


def test_an_unknown_model_or_revision_is_named(hub, tiny_model):
    hub.publish(NAME, tiny_model())

    assert_says(refusal("team/tinny"), "team/tinny is not a folder", "check the spelling")
    assert_says(refusal(NAME, revision="v9"), "team/tiny has no revision v9")


@pytest.mark.parametrize("outage", ["HF_HUB_OFFLINE is set", "the hub did not answer"])
def test_without_the_hub_only_an_earlier_download_serves(outage, hub, tiny_model, monkeypatch, logs):
    hub.publish("team/other", tiny_model())
    sha = hub.publish(NAME, tiny_model())
    download(options(NAME))
    hub.is_down = True
    if "OFFLINE" in outage:
        go_offline(monkeypatch)

    assert plan(NAME).model_sha == sha
    assert any(outage in line for line in logs)
    assert_says(refusal("team/other"), outage, "exported artifact")


def test_doctor_on_a_new_commit_leaves_the_old_one_for_offline_use(hub, tiny_model, monkeypatch):
    old = hub.publish(NAME, tiny_model())
    plan(NAME)
    new = hub.publish(NAME, tiny_model("gpt2"))
    assert new[:12] in finding("model", NAME)
    go_offline(monkeypatch)

    assert plan(NAME).model_sha == old


def test_a_stale_hub_cache_that_cannot_be_written_does_not_win_offline(
    hub, tiny_model, tmp_path, monkeypatch
):
    hub.publish(NAME, tiny_model())
    plan(NAME)
    new, replace = hub.publish(NAME, tiny_model("gpt2")), Path.replace

    def read_only(draft, target):  # no mode stops root
        if Path(target).is_relative_to(tmp_path / "hub") and Path(target).parent.name == "refs":
            raise PermissionError(13, "Permission denied")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", read_only)
    plan(NAME)
    go_offline(monkeypatch)

    assert plan(NAME).model_sha == new


def test_a_download_includes_the_code_that_is_trusted(hub, copy_of, monkeypatch):
    folder = copy_of()
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoModelForCausalLM": "own.Model"})
    (folder / "own.py").write_text("Model = None")
    hub.publish(NAME, folder)
    download(options(NAME, trust_remote_code=True))
    go_offline(monkeypatch)

    assert (served_dir(NAME, trust_remote_code=True) / "own.py").exists()


def test_a_hub_cache_that_cannot_be_written_gives_way_to_ours(hub, tiny_model, tmp_path, machine):
    hub.publish(NAME, tiny_model())
    (tmp_path / "file").touch()

    served = served_dir(NAME, hub_cache=str(tmp_path / "file/hub"))

    assert (served / "model.safetensors").resolve().is_relative_to(machine.cache / "hub")


def test_a_model_in_a_repositorys_only_subfolder_is_found(hub, copy_of, tiny_model):
    hub.publish(NAME, copy_of(name="repository/merged").parent)

    assert all_tensors(served_dir(NAME)) == all_tensors(tiny_model())


def test_xets_cache_leaves_the_home_folder_with_the_downloads(
    hub, tiny_model, tmp_path, machine, monkeypatch
):
    hub.publish(NAME, tiny_model())
    monkeypatch.delenv("HF_XET_CACHE")
    monkeypatch.delenv("HF_HOME", raising=False)
    plan(NAME, hub_cache=str(tmp_path / "elsewhere"))

    chunks = Path(os.environ["HF_XET_CACHE"])  # some builds keep copies of the weights there
    assert (chunks.parent, chunks.stat().st_mode & 0o777) == (machine.cache / "xet", 0o700)


def test_a_hub_that_fails_after_its_listing_is_not_taken_for_a_download(hub, tiny_model):
    hub.publish(NAME, tiny_model())
    source = planner(NAME).checkpoint.source
    hub.access.clear()

    with pytest.raises(SetupError, match=NAME):
        source.fetch(["model.safetensors"])


def test_what_a_killed_download_left_is_not_counted_as_progress(hub, tiny_model):
    hub.publish(NAME, tiny_model())
    snapshot = planner(NAME).checkpoint.source.snapshot
    for name, size, written_at in (("old", 500, 10), ("new", 70, 30)):
        (part := snapshot.folder.parents[1] / f"blobs/{name}.incomplete").write_bytes(bytes(size))
        os.utime(part, (written_at, written_at))
    whole = (tiny_model() / "config.json").stat().st_size
    assert snapshot.bytes_here(["config.json", "model.safetensors"], since=20) == whole + 70


def test_a_signal_ends_a_download_in_the_middle_of_a_file(hub, tiny_model, tmp_path):
    hub.publish(NAME, tiny_model(), access="private")
    hub.stalled["model.safetensors"] = threading.Event()
    env = {name: os.environ[name] for name in ("HF_ENDPOINT", "no_proxy", "HF_XET_CACHE")}
    env |= {"HF_API_TOKEN": TOKEN, "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_DOWNLOAD_TIMEOUT": 600}
    flags = ("--model-id", NAME, "--router", "none", "--shard-uds-path", "unused")
    with launched(*NEURON_SHARD, *flags, env=env | {"HF_HUB_OFFLINE": 0}) as server:
        wait_for(lambda: "model.safetensors" in hub.downloads, "the download")
        children = server.descendants()
        server.process.terminate()

        assert server.wait() == 0 and children
        wait_for(lambda: all(map(is_gone, children)), "the download to end")
