"""An adapter must meet the weights and the tokens that it was trained with."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from launcher.commands.export import export
from launcher.plan.planner import Planner
from tests.support.adapters import three_adapters
from tests.support.checkpoints import assert_says, edit_json
from tests.support.models import Oracle
from tests.support.settings import settings_of

EMULATED = "--emulate", "--max-total-tokens", "32", "--max-batch-size", "1"
ROOM = "--max-loras", "1", "--max-lora-rank", "4"


@pytest.fixture
def adapter(machine, jobs, tiny_model, tmp_path):
    def make(name="mine", **settings):
        folder = shutil.copytree(dict(three_adapters(tiny_model()))["attention"], tmp_path / name)
        edit_json(folder / "adapter_config.json", **settings)
        return folder

    return make


def options_for(model, *flags):
    return settings_of("--model-id", str(model), *map(str, flags)).options()


def verdict(model, folder, *flags):
    found = Planner(options_for(model, "--lora-adapters", f"mine={folder}", *flags), "doctor")
    return found.findings["adapters"].status, str(found.findings["adapters"])


@pytest.mark.parametrize("exported", [False, True], ids=["merged at load", "exported, twice"])
def test_an_adapter_is_not_stacked_on_a_merged_one(adapter, tiny_model, tmp_path, exported):
    merged = model = adapter("merged")
    for name in ("first", "second") if exported else ():
        export(options_for(model, *EMULATED, *ROOM), model := tmp_path / name)
    flags = EMULATED if exported else ()

    for folder in (adapter(), merged):
        status, text = verdict(model, folder, *flags)
        assert status == "fail"
        assert_says(text, "'mine'", f"on top of {merged}", f"pass {tiny_model()} as --model-id")
    assert verdict(model, adapter("later", base_model_name_or_path=str(merged)), *flags)[0] == "ok"


@pytest.mark.parametrize(
    ("change", "dtype", "status"),
    [(0, torch.float32, "ok"), (0.01, torch.float32, "fail"), (0, torch.half, "warn")],
)
def test_a_local_base_is_compared_however_it_is_split(adapter, tiny_model, tmp_path, change, dtype, status):
    trained_on = Oracle(tiny_model()).model.to(dtype)
    trained_on.model.layers[-1].mlp.down_proj.weight.data += change  # the rest was frozen
    trained_on.save_pretrained(tmp_path / "split", max_shard_size="50KB")
    assert len(list((tmp_path / "split").glob("*.safetensors"))) > 1
    assert verdict(tiny_model(), adapter(base_model_name_or_path=str(tmp_path / "split")))[0] == status


def test_tensors_that_match_do_not_vouch_for_those_in_another_dtype(adapter, tiny_model, tmp_path):
    trained_on = Oracle(tiny_model()).model
    trained_on.model.layers[-1].mlp.half().down_proj.weight.data += 0.01
    trained_on.save_pretrained(tmp_path / "mixed")
    assert verdict(tiny_model(), adapter(base_model_name_or_path=str(tmp_path / "mixed")))[0] == "warn"


@pytest.mark.parametrize(
    ("named", "status"),
    [("org/Small-1B", "ok"), ("org/other", "warn"), ("/scratch/base", "warn"), ("", "warn")],
)
def test_a_base_that_cannot_be_confirmed_is_warned_of(adapter, copy_of, named, status):
    found, text = verdict(copy_of(name="small-1b"), adapter(base_model_name_or_path=named))
    assert (found, f"'mine' was made for {named!r}" in text) == (status, status == "warn")


def test_a_revision_that_is_not_the_served_one_is_warned_of(adapter, hub, tiny_model, copy_of):
    hub.publish("org/base", tiny_model())
    commit = hub.publish("org/base", copy_of(), revision="v2")
    tagged, pinned = (
        adapter(name, base_model_name_or_path="org/base", revision=name) for name in ("v2", commit[:8])
    )
    for folder in (tagged, pinned):
        status, text = verdict("org/base", folder)
        assert status == "warn" and f"revision '{folder.name}' of its base" in text
        assert verdict("org/base", folder, "--revision", "v2")[0] == "ok"


def test_no_revision_can_be_chosen_in_a_folder(adapter, tiny_model):
    status, text = verdict(tiny_model(), adapter(revision="v2"), "--revision", "v2")
    assert status == "warn" and "'v2' of its base, which may not be the one that is served" in text


def pad_with_the_end_token_after_all(tokenizer):
    tokenizer.add_special_tokens({"pad_token": "[PAD]", "unk_token": "<unknown>", "mask_token": "<hidden>"})
    tokenizer.pad_token = tokenizer.eos_token


@pytest.mark.parametrize(
    ("change", "status", "said"),
    [
        (lambda tokenizer: None, "ok", "mine (rank 4)"),
        (lambda tokenizer: tokenizer.add_special_tokens({"pad_token": "[PAD]"}), "ok", "mine (rank 4)"),
        (pad_with_the_end_token_after_all, "ok", "mine (rank 4)"),
        (lambda tokenizer: tokenizer.add_tokens(["<sql>"]), "fail", "Its tokenizer adds '<sql>'"),
        (lambda tokenizer: setattr(tokenizer, "chat_template", "Q:"), "warn", "its own chat template"),
        (lambda tokenizer: setattr(tokenizer, "eos_token", "<|eot|>"), "warn", "answers with '<|eot|>'"),
    ],
    ids=["the same", "padding", "unused", "new token", "template", "end"],
)
def test_a_tokenizer_that_was_saved_with_it_is_compared(adapter, tiny_model, change, status, said):
    tokenizer, folder = AutoTokenizer.from_pretrained(tiny_model()), adapter()
    change(tokenizer)
    tokenizer.save_pretrained(folder)
    found, text = verdict(tiny_model(), folder)
    assert found == status and said in text, text


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda ids: {"a": ids["b"], "b": ids["a"]}, "differ in the ids of 'a', 'b'"),
        (lambda ids: {"SELECT": len(ids)}, "adds 'SELECT'"),
    ],
    ids=["swapped", "grown"],
)
def test_another_vocabulary_is_refused(adapter, tiny_model, change, said):
    folder, content = adapter(), json.loads((tiny_model() / "tokenizer.json").read_text())
    content["model"]["vocab"] |= change(content["model"]["vocab"])
    (folder / "tokenizer.json").write_text(json.dumps(content))
    status, text = verdict(tiny_model(), folder)
    assert status == "fail" and said in text, text


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_room_is_refused_for_a_family_that_takes_no_adapter(machine, tiny_model, family):
    found = Planner(options_for(tiny_model(family), *EMULATED, *ROOM), "doctor").findings["adapters"]
    assert found.status == "fail" and f"cannot be honoured for this {family} model" in found.detail
