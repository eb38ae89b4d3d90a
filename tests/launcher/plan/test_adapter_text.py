"""An adapter's ids must be the model's. Its template and its end are its own."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from launcher.plan.preparation import download_if_adapter, prepare
from shard.text import Vocabulary
from shard.types import SetupError
from tests.support.adapters import options_for, verdict
from tests.support.checkpoints import config_only, edit_json, served_dir
from tests.support.models import END_OF_TURN, EOS

SETTINGS = "tokenizer_config.json"


def saved(change):
    def save(folder, base):
        tokenizer = AutoTokenizer.from_pretrained(base)
        change(tokenizer)
        tokenizer.save_pretrained(folder)

    return save


def pad_with_the_end_token_after_all(tokenizer):
    tokenizer.add_special_tokens({"pad_token": "[PAD]", "unk_token": "<unknown>", "mask_token": "<hidden>"})
    tokenizer.pad_token = tokenizer.eos_token


def without_bos(folder, base):
    edit_json(folder / "tokenizer.json", **json.loads((base / "tokenizer.json").read_text()))
    edit_json(folder / "tokenizer.json", post_processor=None)


ALIKE = {
    "nothing": lambda folder, base: None,
    "the same": saved(lambda tokenizer: None),
    "padding": saved(lambda tokenizer: tokenizer.add_special_tokens({"pad_token": "[PAD]"})),
    "unused": saved(pad_with_the_end_token_after_all),
    "no template": saved(lambda tokenizer: setattr(tokenizer, "chat_template", None)),
}
OWN = {
    "template": saved(lambda tokenizer: setattr(tokenizer, "chat_template", "Q:")),
    "template file": lambda folder, base: (folder / "chat_template.jinja").write_text("Q:"),
    "token in the template": saved(lambda tokenizer: setattr(tokenizer, "bos_token", "<|eot|>")),
    "end": saved(lambda tokenizer: setattr(tokenizer, "eos_token", "<|eot|>")),
    "end in the older file": lambda f, base: edit_json(f / "special_tokens_map.json", eos_token="<|eot|>"),
    "end by id": lambda folder, base: edit_json(folder / "generation_config.json", eos_token_id=END_OF_TURN),
    "opening": without_bos,
}


def own_folders(model, *folders, flags=(), **fields):
    listed = ",".join(f"{folder.name}={folder}" for folder in folders)
    options = replace(options_for(model, "--lora-adapters", listed, *flags), **fields)
    return {name: Path(folder) for name, folder in prepare(options).config.adapter_tokenizers}


@pytest.mark.parametrize("kind", ALIKE)
def test_an_adapter_that_reads_as_the_model_does_shares_its_tokenizer(adapter, tiny_model, kind):
    ALIKE[kind](folder := adapter(), tiny_model())
    assert own_folders(tiny_model(), folder, tgi_router=True) == {}


@pytest.mark.parametrize("kind", OWN)
def test_an_adapter_keeps_what_it_would_have_as_the_model(adapter, tiny_model, kind):
    def texts(folder):
        return {path.name: path.read_text() for path in folder.glob("*.json")}

    OWN[kind](folder := adapter(), tiny_model())

    own = own_folders(tiny_model(), folder)["mine"]

    assert texts(own) == texts(served_dir(folder)) != texts(served_dir(tiny_model()))
    assert Vocabulary.load(own).eos_ids == ({EOS, END_OF_TURN} if kind.startswith("end") else {EOS})


@pytest.mark.parametrize("kind", ["template", "template file", "end by id", "opening"])
def test_an_adapter_that_was_downloaded_alone_keeps_its_own_offline(
    adapter, hub, tiny_model, monkeypatch, kind
):
    OWN[kind](folder := adapter(), tiny_model())
    hub.publish("team/tuned", folder)

    assert download_if_adapter(options_for("team/tuned"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    config = prepare(options_for(tiny_model(), "--lora-adapters", "mine=team/tuned")).config
    assert config.adapter_tokenizers == (("mine", str(own_folders(tiny_model(), folder)["mine"])),)


def test_adapters_are_sized_beside_a_config_alone(adapter, tiny_model, tmp_path):
    model = config_only(tmp_path / "sizing", json.loads((tiny_model() / "config.json").read_text()))
    status, text = verdict(model, adapter(base_model_name_or_path=str(model)))
    assert status == "ok" and "mine (rank 4)" in text, text


def test_adapters_that_were_trained_alike_share_a_folder(adapter, tiny_model):
    folders = [adapter(name) for name in ("one", "two", "other")]
    for folder, kind in zip(folders, ("end", "end", "template"), strict=True):
        OWN[kind](folder, tiny_model())
    own = own_folders(tiny_model(), *folders)
    assert own["one"] == own["two"] != own["other"]


@pytest.mark.parametrize("kind", ["template", "template file", "token in the template"])
def test_tgis_router_cannot_have_a_second_template(adapter, tiny_model, tmp_path, kind):
    OWN[kind](folder := adapter(), tiny_model())
    with pytest.raises(SetupError, match="'mine'.*own chat template.*--tokenizer-config-path"):
        own_folders(tiny_model(), folder, tgi_router=True)

    edit_json(named := tmp_path / "named.json", chat_template="for all")
    own = own_folders(tiny_model(), folder, flags=("--tokenizer-config-path", named), tgi_router=True)
    assert all(
        json.loads((each / SETTINGS).read_text())["chat_template"] == "for all" for each in own.values()
    )


def test_an_adapters_end_needs_nothing_of_the_router(adapter, tiny_model):
    OWN["end"](folder := adapter(), tiny_model())
    assert END_OF_TURN in Vocabulary.load(own_folders(tiny_model(), folder, tgi_router=True)["mine"]).eos_ids


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["<sql>"]),
        lambda tokenizer: tokenizer.add_special_tokens({"eos_token": "<sql>", "pad_token": "<sql>"}),
    ],
    ids=["plain", "an end that also pads"],
)
def test_a_new_token_is_refused(adapter, tiny_model, change):
    saved(change)(folder := adapter(), tiny_model())
    status, text = verdict(tiny_model(), folder)
    assert status == "fail" and "Its tokenizer adds '<sql>'" in text, text


def test_tokens_are_compared_with_a_tokenizer_that_has_to_be_converted(adapter, copy_of):
    model, folder = copy_of(), adapter()
    Tokenizer.from_file(str(model / "tokenizer.json")).model.save(str(model))
    (model / "tokenizer.json").unlink()
    edit_json(model / SETTINGS, tokenizer_class="GPT2Tokenizer")
    edit_json(folder / SETTINGS, **json.loads((model / SETTINGS).read_text()) | {"eos_token": "<|eot|>"})
    assert END_OF_TURN in Vocabulary.load(own_folders(model, folder)["mine"]).eos_ids

    edit_json(folder / SETTINGS, eos_token="<|im_end|>")
    assert "once the tokenizers are converted" in verdict(model, folder)[1]
    with pytest.raises(SetupError, match=r"adds '<\|im_end\|>'"):
        own_folders(model, folder)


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
