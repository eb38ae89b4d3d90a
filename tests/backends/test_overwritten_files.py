"""A loaded back end keeps its answers when the files that it came from are overwritten in place."""

import numpy as np
import pytest
import torch

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from tests.support import native, neuron
from tests.support.cpu import cpu_backend, stored_as

BIASED = {"attention_bias": True, "mlp_bias": True}
LOADERS = {
    "cpu": cpu_backend,
    "native": lambda folder, **fields: native.load(folder, speculate=0, **native.PLAIN_GRAPHS, **fields),
    "library": lambda folder, **fields: neuron.load("emulated", folder, **fields),
}


def zero_the_tensors(path):
    with path.open("r+b") as file:
        start = file.seek(8 + int.from_bytes(file.read(8), "little"))
        file.write(bytes(path.stat().st_size - start))


@pytest.mark.parametrize(
    ("engine", "family", "features", "dtype"),
    [
        ("cpu", "llama", BIASED, "float32"),
        ("cpu", "llama", {**BIASED, "tie_word_embeddings": True}, "bfloat16"),
        ("cpu", "gpt2", {}, "float32"),  # through transformers
        ("cpu", "mixtral", {}, "bfloat16"),
        ("native", "llama", BIASED, "float32"),
        ("native", "mixtral", {}, "float32"),
        ("library", "llama", {}, "float32"),
        ("library", "gpt2", {}, "float32"),
    ],
)
def test_the_logits_do_not_follow_the_file(tiny_model, tmp_path, engine, family, features, dtype):
    # Served as it is stored, so that no conversion happens to make a copy.
    folder = stored_as(getattr(torch, dtype), tiny_model(family, **features), tmp_path)
    backend = BySlot(LOADERS[engine](folder, dtype=dtype))

    def logits():
        return np.array(backend.forward([ForwardSpan(0, 0, [5, 9, 60, 7])])[0])

    before = logits()
    backend.release(0)
    zero_the_tensors(folder / "model.safetensors")
    assert before.any() and np.array_equal(logits(), before)
