"""Loading the CPU back end in the shape that the contract suite expects."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shard.backends.cpu.loading import load_cpu
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from tests.backends.contract import MAX_PROMPT, SLOT_LENGTH, SLOTS

needs_x86 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86"
)


def cpu_backend(model_dir, **fields):
    shape = {"max_batch_size": SLOTS, "max_input_tokens": MAX_PROMPT, "max_total_tokens": SLOT_LENGTH}
    shape["block_size"] = 8
    return load_cpu(ShardConfig(str(model_dir), **{**shape, **fields}), ModelSpec.read(model_dir))


def edited_model(model_dir, scratch, **settings):
    """A copy of a model with these entries in its config.json; None removes one."""
    folder = shutil.copytree(model_dir, scratch / "model")
    config = {**json.loads((folder / "config.json").read_text()), **settings}
    kept = {name: value for name, value in config.items() if value is not None or name not in settings}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def rewrite(folder, edit):
    """Replace a model's tensors with what `edit` makes of them."""
    tensors = load_file(folder / "model.safetensors")
    save_file(edit(tensors), folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")
    return folder


def stored_as(dtype, model_dir, scratch):
    """A copy of a model with its weights rounded to this dtype."""
    folder = edited_model(model_dir, scratch)
    return rewrite(folder, lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()})
