from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shard.backends.neuron.library.layout import FAMILIES, buckets
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig


def plan(family, longest, total, **settings):
    config = ShardConfig("", max_input_tokens=longest, max_total_tokens=total, **settings)
    return buckets(ModelSpec.from_config({"model_type": family}), config)


@pytest.mark.parametrize(
    ("family", "longest", "total", "prompt", "decode"),
    [
        ("llama", 32, 64, (64,), (64,)),
        ("llama", 100, 129, (128, 129), (128, 129)),
        ("llama", 512, 4096, (128, 256, 512, 4096), (128, 512, 2048, 4096)),
        ("llama", 513, 4096, (128, 256, 512, 1024, 4096), (128, 512, 2048, 4096)),
        ("llama", 1024, 2048, (128, 256, 512, 1024, 2048), (128, 512, 2048)),
        ("gpt2", 100, 1024, (128, 256, 512, 1024), (128, 512, 1024)),
    ],
)
def test_buckets_of_common_shapes(family, longest, total, prompt, decode):
    assert plan(family, longest, total) == (prompt, decode)


@pytest.mark.parametrize(
    ("family", "batch", "prompt", "decode"),
    [
        ("mistral", 4, (300,), (300,)),
        ("mistral", 1, (64, 128, 150), (128, 256, 300)),
        ("mixtral", 4, (64, 128, 150), (128, 256, 300)),
        ("gpt2", 4, (), (128, 256, 300)),
    ],
)
def test_an_optimum_export_keeps_the_buckets_that_it_was_compiled_with(family, batch, prompt, decode):
    assert plan(family, 200, 300, max_batch_size=batch, optimum_graphs=True) == (prompt, decode)


@given(st.sampled_from(FAMILIES), st.integers(1, 40_000), st.integers(1, 40_000))
def test_both_ladders_rise_to_the_slot_length_and_no_prompt_is_padded_to_double(family, longest, room):
    prompt, decode = plan(family, longest, longest + room)
    assert prompt[-1] == decode[-1] == longest + room
    assert all(low < high for ladder in (prompt, decode) for low, high in pairwise(ladder))
    assert all(high <= 2 * low for low, high in pairwise(prompt) if low < longest)
