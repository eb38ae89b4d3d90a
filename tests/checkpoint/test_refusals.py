"""A checkpoint that cannot serve is refused with its fault and the fix, before any job has run."""

import json
import os

import numpy as np
import pytest
import torch

from tests.support.checkpoints import (
    LFS_POINTER,
    assert_says,
    config_only,
    edit_json,
    edit_tensors,
    finding,
    planner,
    refusal,
    served_dir,
    to_pickle,
)

WEIGHTS, PICKLE = "model.safetensors", "pytorch_model.bin"
GENERATION = "generation_config.json"
QUERY = "model.layers.1.self_attn.q_proj.weight"


def write(name, content):
    return lambda folder: (folder / name).write_text(content)


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def rename(old, new):
    return lambda folder: (folder / old).rename(folder / new)


def cut(name, keep):
    return lambda folder: os.truncate(folder / name, keep)


def configure(name="config.json", **changes):
    return lambda folder: edit_json(folder / name, **changes)


def tensors(change):
    return lambda folder: edit_tensors(folder, change)


def steps(*all_steps):
    return lambda folder: [step(folder) for step in all_steps]


def index(*files):
    return write(f"{WEIGHTS}.index.json", json.dumps({"weight_map": dict(enumerate(files))}))


SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
FAULTS = {
    "LFS pointer for weights": (
        write(WEIGHTS, LFS_POINTER),
        f"{WEIGHTS} is a Git LFS pointer",
        "git lfs pull",
    ),
    "LFS pointer for the tokenizer": (write("tokenizer.json", LFS_POINTER), "tokenizer.json is a Git LFS"),
    "truncated data": (
        cut(WEIGHTS, 100_000),
        f"{WEIGHTS} is truncated or damaged: it has 100,000 bytes",
        "copy it again",
    ),
    "truncated header": (cut(WEIGHTS, 50), "is truncated: it ends within its header"),
    "empty weights": (cut(WEIGHTS, 0), "is truncated"),
    "truncated pickle": (steps(to_pickle, cut(PICKLE, 100_000)), f"{PICKLE} is truncated"),
    "an error page for weights": (write(WEIGHTS, "<!DOCTYPE html>"), "not a safetensors file", "<!DOCTYPE"),
    "dangling link": (
        steps(remove(WEIGHTS), lambda folder: (folder / WEIGHTS).symlink_to("../../blobs/abc")),
        "is a link to ../../blobs/abc, which does not exist",
        "cp -rL",
    ),
    "missing shard": (steps(rename(WEIGHTS, SHARDS[0]), index(*SHARDS)), f"2 weight files: {SHARDS[1]}"),
    "missing shard and index": (rename(WEIGHTS, SHARDS[1]), f"lacks 1 of its 2 weight files: {SHARDS[0]}"),
    "index that leaves the folder": (steps(remove(WEIGHTS), index(f"../{WEIGHTS}")), "files in its folder"),
    "missing tensor": (tensors(lambda t: t.pop(QUERY)), f"lack 1 tensor(s): {QUERY}", "save_pretrained()"),
    "missing head": (tensors(lambda t: t.pop("lm_head.weight")), "lack lm_head.weight", "does not tie it"),
    "meta tensor": (
        lambda folder: to_pickle(folder, lambda t: t | {QUERY: t[QUERY].to("meta")}),
        f"meta tensors, which have a shape and no data: {QUERY}",
        "without device_map",
    ),
    "tensors emptied by sharded training": (
        tensors(lambda t: t | {QUERY: np.zeros(0, np.float32)}),
        f"{QUERY} has no data",
        "gather",
    ),
    "adapter saved inside its base": (
        tensors(lambda t: t | {"model.layers.0.self_attn.q_proj.lora_A.default.weight": t[QUERY]}),
        "merge_and_unload()",
    ),
    "stale vocabulary": (configure(vocab_size=300), "[331, 48] and config.json implies [300, 48]", "added"),
    "too few layers": (configure(num_hidden_layers=1), "has 1 layers, and the weights have more"),
    "no weights": (remove(WEIGHTS), "has no weights", "it holds config.json"),
    "GGUF": (rename(WEIGHTS, "q4.gguf"), "only in GGUF (q4.gguf)", "transformers checkpoint"),
    "Mistral's own format": (rename(WEIGHTS, "consolidated.safetensors"), "the model maker's own format"),
    "no tokenizer": (remove("tokenizer.json"), "has no tokenizer", "AutoTokenizer.from_pretrained(BASE)"),
    "half a tokenizer": (rename("tokenizer.json", "vocab.json"), "vocab.json and no merges.txt"),
    "tokenizer newer than its library": (
        configure("tokenizer.json", model={"type": "Future"}),
        "tokenizer.json is there, but tokenizers",
        "upgrade tokenizers",
    ),
    "GPTQ that config.json omits": (
        tensors(lambda t: t | {"q.qweight": t.pop(QUERY)}),
        "has no quantization_config",
    ),
    "integer weights": (tensors(lambda t: t | {QUERY: t[QUERY].astype(np.int8)}), f"{QUERY} holds I8 values"),
    "no config": (remove("config.json"), "has no config.json, nor has any folder in it", WEIGHTS),
    "empty config": (write("config.json", ""), "config.json is empty"),
    "broken config": (write("config.json", '{\n"a": 1\n"b": 2}'), "config.json is not valid JSON", "line 3"),
    "no model type": (configure(drop=["model_type"]), "has no model_type"),
    "size in quotes": (configure(hidden_size="48"), "hidden_size='48'", "without quotes"),
    "switch in quotes": (configure(tie_word_embeddings="false"), "tie_word_embeddings='false'", "true or"),
    "bias in quotes": (configure(attention_bias="false"), "attention_bias='false'", "true or false"),
    "RoPE factor in quotes": (configure(rope_scaling={"type": "linear", "factor": "2"}), "factor='2'"),
    "unknown activation": (configure(hidden_act="SiLU"), "hidden_act='SiLU'", '"silu"'),
    "EOS in quotes": (configure(GENERATION, eos_token_id=[2, "3"]), GENERATION, "eos_token_id=[2, '3']"),
    "EOS with a point": (configure(eos_token_id=2.0), "eos_token_id=2.0", "whole number"),
    "trailing comma": (write(GENERATION, '{"eos_token_id": 2,}'), GENERATION, "2,}", "no comma before"),
    "a Windows code page": (
        lambda folder: (folder / "tokenizer_config.json").write_bytes('{"a": "é"}'.encode("cp1252")),
        "is not UTF-8 text (byte 7 is 0xe9)",
        "save it again as UTF-8",
    ),
    "model newer than transformers": (configure(model_type="llama9"), "no model_type 'llama9'", "upgrade"),
    "a classifier": (configure(architectures=["LlamaForSequenceClassification"]), "no trained classifier"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_fix(fault, copy_of, jobs):
    spoil, *words = FAULTS[fault]
    folder = copy_of()
    spoil(folder)

    assert_says(refusal(folder), *words, ". Fix: ")
    assert jobs == []
    assert planner(folder).failures


@pytest.mark.parametrize("backend", [{}, {"backend": "neuron"}], ids=["cpu", "neuron"])
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "distilbert", "architectures": ["DistilBertForMaskedLM"], "dim": 768},
        {"model_type": "distilbert", "neuron": {"task": "fill-mask", "static_batch_size": 1}},
        {"model_type": "bert", "architectures": ["BertModel"]},
        {"model_type": "t5", "is_encoder_decoder": True},
    ],
)
def test_an_encoder_is_not_a_text_generation_model(config, backend, machine, tmp_path):
    message = refusal(config_only(tmp_path / "encoder", config), **backend)

    assert_says(message, "is not a text-generation model", config["model_type"], "decoder-only")
    assert ("--task feature-extraction" in str(message)) == (config["model_type"] != "t5")


def test_faults_in_several_files_are_reported_together(copy_of):
    folder = copy_of()
    steps(cut(WEIGHTS, 50), remove("tokenizer.json"))(folder)

    assert_says(refusal(folder), "(1) ", "is truncated", "(2) ", "has no tokenizer")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_with_more_than_weights_is_refused_without_running_it(copy_of, tmp_path, jobs):
    from shard.jobs.convert import convert
    from shard.types import SetupError

    folder = copy_of()
    to_pickle(folder, lambda t: t | {"extra": MakesFolder(tmp_path / "ran")})
    edit_json(tmp_path / "recipe.json", **{str(folder / PICKLE): {QUERY: QUERY}})

    assert_says(refusal(folder, trust_remote_code=True), "holds more than weights", "mkdir", "weights-only")
    with pytest.raises(SetupError, match="holds more than weights"):
        convert(str(tmp_path / "recipe.json"), str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_training_state_is_not_taken_for_a_model(copy_of):
    folder = copy_of()
    to_pickle(folder, lambda t: {"epoch": 3, "optimizer": {"step": torch.ones(1)}})

    assert_says(refusal(folder), "holds no state dict", "save_pretrained()")


def test_a_model_with_its_own_code_needs_trust(copy_of):
    folder = copy_of()
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoModelForCausalLM": "own.Model"})
    (folder / "own.py").write_text("Model = None")

    assert_says(refusal(folder), "needs its own Python code (own.Model)", "--trust-remote-code")
    assert (served_dir(folder, trust_remote_code=True) / "own.py").read_text() == "Model = None"


def test_code_beside_a_known_family_is_left_behind_without_trust(copy_of):
    folder = copy_of()
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    (folder / "own.py").write_text("Model = None")

    assert not (served_dir(folder) / "own.py").exists()


def test_what_is_no_model_folder_is_named_for_what_it_is(copy_of, tmp_path):
    for name in ("run/checkpoint-1", "run/checkpoint-2"):
        copy_of(name=name)
    (tmp_path / "packed").mkdir()
    (tmp_path / "packed/model.tar.gz").touch()

    assert_says(refusal(tmp_path / "run"), "holds several models: checkpoint-1, checkpoint-2")
    assert_says(refusal(tmp_path / "packed"), "unpack model.tar.gz")
    assert_says(refusal(tmp_path / "packed/model.tar.gz"), "is a file", "unpack it")
    assert_says(refusal(tmp_path / "absent"), "There is no folder", "mounted")
    assert_says(refusal("gs://bucket/model"), "is a URL", "copy the model to a folder")
    assert_says(refusal(None), "No model was given", "MODEL_ID")


def test_a_tokenizer_larger_than_the_model_is_a_warning(copy_of):
    assert_says(
        finding("tokenizer", copy_of(vocab_size=300)), "warn: it has 331 tokens and the model only 300"
    )
