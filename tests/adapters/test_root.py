"""Nothing leads outside --adapter-root."""

import os

import pytest

from launcher.adapters import root as copying
from launcher.adapters.root import copy_adapter
from launcher.adapters.store import NoAdapterError
from shard.types import SetupError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def root(tmp_path):
    """Its adapter `a` has a twin outside it."""
    for folder, content in (("root/a", "inside"), ("root-2/a", "outside")):
        (tmp_path / folder).mkdir(parents=True)
        for name in (CONFIG, WEIGHTS, "model.py"):
            (tmp_path / folder / name).write_text(content)
    return tmp_path / "root"


def copied(root, path):
    copy_adapter(str(root), str(path), target := root.parent / "copy", 100)
    return {str(each.relative_to(target)): each.read_text() for each in target.rglob("*") if each.is_file()}


def refusal(root, path):
    with pytest.raises(SetupError) as caught:
        copied(root, path)
    return str(caught.value)


@pytest.mark.parametrize("path", ["a", "./a/", "a/../a", "{root}/a", "{root}//a/.", "near", "far", "hub"])
def test_paths_and_links_that_stay_inside_give_the_files_that_we_read(root, path):
    (root / "near").symlink_to("a")
    (root / "far").symlink_to(root / "a")
    (root / "hub").mkdir()  # as the hub's cache lays a snapshot out
    for name in (CONFIG, WEIGHTS):
        (root / "hub" / name).symlink_to(f"../a/{name}")
    assert copied(root, path.format(root=root)) == {CONFIG: "inside", WEIGHTS: "inside"}


def test_a_root_that_is_a_link_takes_both_of_its_spellings(root):
    (link := root.with_name("link")).symlink_to(root)
    assert copied(link, link / "a") == copied(link, root / "a") == {CONFIG: "inside", WEIGHTS: "inside"}


def test_every_way_out_gets_the_same_words_whatever_is_there(root):
    outside, said = root.with_name("root-2"), set()
    for number, target in enumerate([outside / "a", outside / "absent", "../root-2/a", "../root/a"]):
        (root / f"link{number}").symlink_to(target)
        said |= {refusal(root, target), refusal(root, f"link{number}")}
    said.add(refusal(root, f"{root}/a/../../root-2/a"))
    (root / "a/additional_chat_templates").mkdir()
    for name in (WEIGHTS, "tokenizer.json", "additional_chat_templates/tools.jinja"):
        for target in (outside / "a" / CONFIG, outside / "absent"):
            (root / "a" / name).unlink(missing_ok=True)
            (root / "a" / name).symlink_to(target)
            said.add(refusal(root, "a"))
        (root / "a" / name).unlink()
    assert len(said) == 1 and "leads outside --adapter-root" in said.pop()
    assert not (root.parent / "copy").exists()


@pytest.mark.parametrize("swapped", ["a", f"a/{WEIGHTS}"])
def test_a_link_that_is_swapped_in_after_the_look_is_not_followed(root, monkeypatch, swapped):
    def look_and_swap(name, lstat=os.lstat, **options):
        status = lstat(name, **options)
        if options and name == os.path.basename(swapped):
            (root / swapped).rename(root / "aside")
            (root / swapped).symlink_to(root.with_name("root-2") / swapped)
        return status

    monkeypatch.setattr(os, "lstat", look_and_swap)
    assert "cannot be read" in refusal(root, "a")


@pytest.mark.parametrize("path", ["owner/name", f"a/{CONFIG}", ".", "s3://bucket/a"])
def test_what_is_no_adapters_folder_is_not_found(root, path):
    with pytest.raises(NoAdapterError, match="Nothing is downloaded"):
        copied(root, path)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (os.mkfifo, "not a plain file"),
        (lambda path: path.write_text("x" * 101), "the limit is"),
        (lambda path: path.symlink_to(path.name), "Too many levels"),
        (lambda path: path.symlink_to("gone"), "a link to nothing"),
    ],
)
def test_a_file_that_cannot_be_copied_is_refused_at_once(root, spoil, words):
    (root / "a" / WEIGHTS).unlink()
    spoil(root / "a" / WEIGHTS)
    assert words in refusal(root, "a")


def test_a_file_that_is_being_written_is_refused(root, monkeypatch):
    def copy_and_write(*arguments, copy=copying._copy):
        copy(*arguments)
        (root / "a" / CONFIG).write_text("the next version")

    monkeypatch.setattr(copying, "_copy", copy_and_write)
    assert f"{CONFIG} changed while it was read" in refusal(root, "a")
