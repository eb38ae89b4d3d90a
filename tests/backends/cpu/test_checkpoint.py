import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from shard.types import SetupError
from tests.backends.contract import Driver
from tests.support.cpu import cpu_backend, edited_model, rewrite, stored_as

UP = "model.layers.1.mlp.up_proj.weight"


def assert_serves(backend, reference_dir, tolerance=5e-4):
    driver = Driver(backend, reference_dir, tolerance)
    driver.prefill({0: 9})
    driver.decode(0)
    driver.verify()


def test_a_sharded_checkpoint(tiny_model, tmp_path):
    folder = edited_model(tiny_model(), tmp_path)
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for part in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == part}, folder / part)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()
    assert_serves(cpu_backend(folder), tiny_model())

    (folder / "part-1.safetensors").unlink()
    with pytest.raises(SetupError, match="Cannot read the weights in .*part-1"):
        cpu_backend(folder)


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: {name.removeprefix("model."): tensor for name, tensor in tensors.items()},
        lambda tensors: {
            name.replace("model.embed_tokens", "lm_head"): value for name, value in tensors.items()
        },
        lambda tensors: {**tensors, "lm_head.weight": tensors["model.embed_tokens.weight"].clone()},
    ],
    ids=["bare-decoder", "only-the-head", "both"],
)
def test_a_tied_embedding_is_held_once_however_it_was_saved(tiny_model, tmp_path, edit):
    original = tiny_model(tie_word_embeddings=True)
    backend = cpu_backend(rewrite(edited_model(original, tmp_path), edit))
    assert backend.ends.products["head"].weight is backend.embedding
    assert_serves(backend, original)


def test_a_head_trained_apart_is_used_though_the_config_says_tied(tiny_model, tmp_path):
    assert_serves(cpu_backend(edited_model(tiny_model(), tmp_path, tie_word_embeddings=True)), tiny_model())


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_weights_stored_in_another_dtype_lose_nothing_in_float32(tiny_model, tmp_path, family, stored):
    folder = stored_as(stored, tiny_model(family, tie_word_embeddings=family == "qwen2"), tmp_path)
    assert_serves(cpu_backend(folder), folder)


def test_one_matrix_in_float32_keeps_its_precision(tiny_model, tmp_path):
    folder = rewrite(
        edited_model(tiny_model(), tmp_path),
        lambda tensors: {name: value if name == UP else value.bfloat16() for name, value in tensors.items()},
    )
    assert_serves(cpu_backend(folder), folder, tolerance=5e-5)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_decoder_keeps_no_hold_on_the_file(tiny_model, tmp_path, stored):
    folder, reference = (stored_as(stored, tiny_model("qwen2"), tmp_path / name) for name in ("a", "b"))
    backend = cpu_backend(folder)
    with open(folder / "model.safetensors", "r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert_serves(backend, reference)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda tensors: {name: tensors[name] for name in tensors if name != UP},
            "lack 1 tensor.*layers.1.mlp.up_proj",
        ),
        (lambda tensors: {name: tensors[name] for name in tensors if "lm_head" not in name}, "lack lm_head"),
        (
            lambda tensors: {**tensors, UP: tensors[UP][:60]},
            r"\[60, 48\] and config.json implies \[64, 48\]",
        ),
        (lambda tensors: {**tensors, UP: tensors[UP].to(torch.int8)}, "holds I8 values"),
        (lambda tensors: {**tensors, UP: tensors[UP].to(torch.float8_e4m3fn)}, "holds F8_E4M3 values"),
    ],
)
def test_a_broken_checkpoint_is_named(tiny_model, tmp_path, edit, message):
    with pytest.raises(SetupError, match=message):
        cpu_backend(rewrite(edited_model(tiny_model(), tmp_path), edit))
