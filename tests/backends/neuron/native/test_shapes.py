"""Which trunks a config gets."""

import random
from dataclasses import replace
from itertools import product

import pytest

from shard.backends.base import ForwardSpan
from shard.backends.neuron.native.calls import Call
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import check_buckets, essential, list_lengths, plan_shapes
from shard.config import MAX_SPECULATE, ShardConfig
from shard.families import describe
from tests.backends.neuron.native.test_profile import CONFIG, LLAMA_8B

SMALL = LLAMA_8B | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}


def windowed(family, window):
    return describe(SMALL | {"model_type": family, "sliding_window": window})


@pytest.mark.parametrize("model", [LLAMA_8B, SMALL], ids=["weights outweigh", "cache outweighs"])
def test_4096_tokens_need_at_most_12_trunks(model):
    model = describe(model)
    for slots, drafts in product((1, 2, 7, 32, 128, 1024), (0, 3, MAX_SPECULATE)):
        layout = Layout(model, replace(CONFIG, max_batch_size=slots, speculate=drafts))
        assert 2 <= sum(shape.kind == "trunk" for shape in plan_shapes(layout)) <= 12


def test_the_essential_trunk_takes_any_span_of_any_config():
    choose = random.Random(0).choice
    models = [describe(SMALL), *map(windowed, ["mistral", "gemma2"] * 3, (2, 9, 130, 130, 1024, 4096))]
    for _ in range(200):
        length = choose([2, 3, 100, 129, 1000, 4096, 9000])
        config = ShardConfig(
            "",
            backend="neuron",
            max_total_tokens=length,
            max_batch_size=choose([1, 2, 50]),
            max_batch_total_tokens=choose([0, length, 3 * length]),
            block_size=choose([1, 16, 0, 1024]),
            speculate=choose([0, 5]),
            few_graphs=choose([False, True]),
        )
        layout = Layout(choose(models), config)
        check_buckets(layout)
        shapes, size = plan_shapes(layout), layout.pool.block_size
        trunk = essential(shapes)[0]
        assert trunk.rows == max(shape.rows for shape in shapes if shape.kind == "trunk")
        tables = [range(1, length + 1)] * len(layout.groups)
        for count, back in product({1, min(trunk.rows, length - 1)}, (0, 1, size // 2, size - 1)):
            call = Call(layout, [ForwardSpan(0, max(length - count - back, 0), [0] * count, tables=tables)])
            for group, listing in enumerate(call.listings):
                assert listing.fits(*list_lengths(layout, trunk, group)), config
