"""Each form that a checkpoint comes in leads to the same tensors and the same config."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shard.checkpoint.spec import ModelSpec
from tests.support.checkpoints import (
    LFS_POINTER,
    all_tensors,
    assert_says,
    edit_json,
    edit_tensors,
    finding,
    make_read_only,
    plan,
    refusal,
    served_dir,
    snapshot,
    take_tensors,
    to_pickle,
)
from tests.support.models import FAMILIES, Oracle, oracle

PROMPT = [1, 40, 41, 42, 43, 44]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def save_split(tensors, path):
    """The layout of transformers-neuronx's save_pretrained_split."""
    path.mkdir()
    names = {name: f"p{number}.{name}" for number, name in enumerate(tensors)}
    for name, file in names.items():
        torch.save(tensors[name], path / file)
    (path / "key_to_filename.json").write_text(json.dumps(names))


def sharded(pattern, save, index):
    def rewrite(folder):
        tensors, weight_map = list(take_tensors(folder).items()), {}
        for number in (1, 2):
            part = dict(tensors[number - 1 :: 2])
            save(part, folder / pattern.format(number))
            weight_map |= dict.fromkeys(part, pattern.format(number))
        if index:
            (folder / index).write_text(json.dumps({"weight_map": weight_map}))

    return rewrite


def named_in_the_config(folder):
    (folder / "model.safetensors").rename(folder / "model.v2.safetensors")
    save_file({"stale": torch.zeros(1)}, folder / "model.safetensors")
    edit_json(folder / "config.json", transformers_weights="model.v2.safetensors")


SAFETENSORS_SHARD, PICKLE_SHARD = "model-0000{}-of-00002.safetensors", "pytorch_model-0000{}-of-00002.bin"
FORMS = {
    "safetensors": lambda folder: None,
    "sharded safetensors": sharded(SAFETENSORS_SHARD, save_file, "model.safetensors.index.json"),
    "shards without their index": sharded(SAFETENSORS_SHARD, save_file, None),
    "safetensors under another name": lambda f: (f / "model.safetensors").rename(f / "tuned.safetensors"),
    "safetensors without metadata": lambda f: save_file(take_tensors(f), f / "model.safetensors"),
    "pickle": to_pickle,
    "pickled parameters": lambda f: to_pickle(f, lambda t: {k: torch.nn.Parameter(t[k]) for k in t}),
    "sharded pickle": sharded(PICKLE_SHARD, torch.save, "pytorch_model.bin.index.json"),
    "named in the config": named_in_the_config,
    "split": lambda folder: save_split(take_tensors(folder), folder / "pytorch_model.bin"),
    "sharded split": sharded(PICKLE_SHARD, save_split, "pytorch_model.bin.index.json"),
    "saved from torch.compile": lambda f: edit_tensors(f, lambda t: {f"_orig_mod.{k}": t[k] for k in t}),
}


def assert_same_model(folder, original):
    np.testing.assert_array_equal(Oracle(folder).logits(PROMPT), oracle(original).logits(PROMPT))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_weights_serves_from_a_folder_that_is_never_written(form, copy_of, tiny_model, jobs):
    folder = copy_of()
    FORMS[form](folder)
    make_read_only(folder)
    before = snapshot(folder)

    served = served_dir(folder)

    assert all_tensors(served) == all_tensors(tiny_model())
    assert_same_model(served, tiny_model())
    assert snapshot(folder) == before


def without_a_shard(folder):
    FORMS["sharded safetensors"](folder)
    (folder / SAFETENSORS_SHARD.format(2)).unlink()


def dangling(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to("gone")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (without_a_shard, SAFETENSORS_SHARD.format(2)),
        (lambda folder: (folder / "model.safetensors").write_text(LFS_POINTER), "Git LFS pointer"),
        (dangling, "which does not exist"),
        (lambda f: (f / "model.safetensors").rename(f / "model.safetensors.index.json"), "index.json"),
        (FORMS["shards without their index"], "2 sets of weights"),
        (lambda folder: edit_json(folder / "config.json", transformers_weights="v2.safetensors"), "v2.safe"),
    ],
    ids=["shard", "pointer", "link", "index", "no index", "named"],
)
def test_an_older_pickle_never_stands_in_for_the_weights(spoil, words, copy_of, jobs):
    folder = copy_of()
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    spoil(folder)

    assert_says(refusal(folder), words)


def test_no_choice_is_made_between_shards_of_two_saves(copy_of):
    FORMS["shards without their index"](folder := copy_of())
    (folder / "model-00003-of-00003.safetensors").touch()

    assert_says(refusal(folder), "2 sets of weights", "of-00002", "of-00003")


@pytest.mark.parametrize(
    ("family", "name", "is_trained"),
    [
        ("llama", "model.layers.0.self_attn.q_proj.bias", True),
        ("llama", "model.layers.1.self_attn.q_norm.weight", True),
        ("llama", "model.layers.5.mlp.up_proj.weight", True),
        ("llama", "lm_head.bias", True),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("llama", "v_head.summary.weight", False),
        ("gpt2", "transformer.h.0.attn.bias", False),
    ],
)
def test_a_trained_tensor_is_not_left_out(family, name, is_trained, copy_of):
    edit_tensors(folder := copy_of(family), lambda tensors: tensors | {name: np.ones(48, np.float32)})

    found = finding("weights", folder)
    assert (found.startswith("fail"), name in found) == (is_trained, is_trained)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tensors_that_we_expect_of_a_family_are_those_that_transformers_saves(family, copy_of):
    folder = copy_of(family)
    count = sum(parameter.numel() for parameter in oracle(folder).model.parameters())

    assert finding("weights", folder).startswith(f"ok: {len(all_tensors(folder))} tensors")
    assert f"{count / 1e6:.3g} M parameters" in finding("model", folder)


def test_a_pickle_is_converted_once_and_again_when_it_changes(copy_of, jobs):
    folder = copy_of()
    to_pickle(folder)
    first = served_dir(folder)
    assert (served_dir(folder), jobs) == (first, ["convert"])

    tensors = torch.load(folder / "pytorch_model.bin")
    tensors["model.norm.weight"].zero_()
    torch.save(tensors, folder / "pytorch_model.bin")

    assert not any(all_tensors(served_dir(folder))["model.norm.weight"][1])


def test_a_pickle_from_before_torch_1_6_serves_where_torch_loads_it_safely(copy_of, tiny_model, jobs):
    folder = copy_of()
    to_pickle(folder, _use_new_zipfile_serialization=False)
    try:
        torch.load(folder / "pytorch_model.bin", weights_only=True)
    except Exception:
        assert_says(refusal(folder), "format from before torch 1.6", "safetensors")
    else:
        assert all_tensors(served_dir(folder)) == all_tensors(tiny_model())


def test_a_conversion_that_lost_a_part_is_done_again(copy_of, tiny_model, jobs, machine, monkeypatch):
    monkeypatch.setattr("shard.jobs.convert.SHARD_BYTES", 100_000)
    folder = copy_of()
    to_pickle(folder)
    served_dir(folder)
    next(machine.cache.glob("weights/*/part-00002.safetensors")).unlink()

    assert all_tensors(served_dir(folder)) == all_tensors(tiny_model())


def test_a_pickle_whose_head_shares_memory_with_the_embedding_converts(copy_of, tiny_model, jobs):
    folder = copy_of("gpt2")
    to_pickle(folder, lambda tensors: tensors | {"lm_head.weight": tensors["transformer.wte.weight"]})

    assert_same_model(served_dir(folder), tiny_model("gpt2"))


def test_a_tied_pair_that_was_saved_as_the_head_alone_serves(copy_of, tiny_model, jobs):
    folder = copy_of(tie_word_embeddings=True)
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))

    assert_same_model(served_dir(folder), tiny_model(tie_word_embeddings=True))


@pytest.mark.parametrize("inner", ["merged", "snapshots/0123abc"])
def test_a_model_one_folder_down_is_found(inner, copy_of, tiny_model, tmp_path):
    copy_of(name=f"outer/{inner}")
    (tmp_path / "outer/code").mkdir()

    assert all_tensors(served_dir(tmp_path / "outer")) == all_tensors(tiny_model())


def test_an_earlier_checkpoint_does_not_stand_in_for_weights_that_lost_their_config(copy_of):
    ((folder := copy_of()) / "config.json").unlink()
    copy_of(name="model/checkpoint-500")

    assert_says(refusal(folder), "has no config.json", "for its weights")


def test_the_plan_keeps_the_name_that_clients_know_the_model_by(copy_of):
    folder = copy_of()
    made = plan(folder)

    assert made.config.model_id == str(folder) != made.config.model_dir


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_files_saved_on_windows_are_read_alike(encoding, copy_of, tmp_path):
    folder = copy_of()
    edit_json(folder / "tokenizer_config.json", chat_template="Réponse – {{ messages[0].content }}")
    windows = shutil.copytree(folder, tmp_path / "windows")
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=2, ensure_ascii=False)
        (windows / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))

    def texts(served):
        return {path.name: path.read_bytes() for path in served.glob("*.json")}

    assert texts(served_dir(windows)) == texts(served_dir(folder))


@pytest.mark.parametrize(
    "written",
    [
        {"rope_theta": 500000.0, "rope_scaling": LLAMA3_ROPE, "torch_dtype": "float32"},
        {"rope_parameters": {**LLAMA3_ROPE, "rope_theta": 500000.0}, "dtype": "float32"},
    ],
    ids=["by transformers 4", "by transformers 5"],
)
def test_a_config_keeps_its_rope_whichever_transformers_wrote_it(written, copy_of, tiny_model):
    folder = copy_of(rope_scaling=dict(LLAMA3_ROPE))
    keys = {"rope_theta", "rope_scaling", "rope_parameters", "dtype", "torch_dtype"}
    edit_json(folder / "config.json", drop=keys - set(written), **written)

    served = served_dir(folder)

    assert (ModelSpec.read(served).rope_theta, ModelSpec.read(served).rope_scaling) == (500000, LLAMA3_ROPE)
    assert_same_model(served, tiny_model(rope_scaling=dict(LLAMA3_ROPE)))


def test_loose_neffs_are_not_passed_over_in_silence(copy_of):
    folder = copy_of()
    (folder / "neuron_artifacts").mkdir()
    (folder / "neuron_artifacts/0123.neff").touch()

    assert_says(finding("model", folder), "warn: ", "it has NEFFs but no record of the SDK")


def test_a_folder_serves_only_for_a_revision_that_it_is_known_to_hold(copy_of):
    folder, cached = copy_of(), copy_of(name="models--team--tiny/snapshots/0123abcdef")

    assert_says(refusal(folder, revision="v2"), "--revision asks for 'v2'", "has no revisions")
    assert_says(refusal(cached, revision="456789a"), "holds the commit 0123abcdef")
    assert finding("model", folder, revision="main").startswith("ok")
    assert finding("model", cached.parents[1], revision="0123abc").startswith("ok")


def test_bloom_keeps_the_biases_that_transformers_drops_under_slow_but_exact(copy_of, tiny_model):
    edit_json((folder := copy_of("bloom")) / "config.json", slow_but_exact=True, pretraining_tp=2)
    expected = oracle(tiny_model("bloom")).logits(PROMPT)

    assert np.abs(Oracle(served_dir(folder)).logits(PROMPT) - expected).max() < 1e-4
