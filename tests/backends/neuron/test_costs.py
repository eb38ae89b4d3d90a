"""The cost model, on graphs whose work can be counted by hand."""

import math
import random

import pytest
import torch

from shard.backends.neuron import costs
from shard.backends.neuron.costs import Fitted, Work
from shard.backends.neuron.native import ops
from shard.backends.neuron.native.estimates import call_work
from shard.backends.neuron.native.graph import Graph
from shard.backends.neuron.native.layout import Layout, TensorSpec
from shard.backends.neuron.native.sdk.hlo import Scribe
from shard.backends.neuron.native.shapes import plan_shapes
from shard.backends.neuron.native.writers import written
from shard.config import ShardConfig
from shard.families import describe
from tests.backends.neuron.native.test_profile import LLAMA_8B


def product(graph, rows=4, stored="bf16", dtype="bf16"):
    weight = graph.weight("w", TensorSpec(stored, (256, 384))).cast(dtype)
    return ops.dot(graph.fed("x", dtype, rows, 256), weight, (1, 0))


def unused(graph):
    product(graph)
    return ops.exp(graph.fed("y", "f32", 10))


def batched(graph):
    queries, keys = graph.fed("q", "bf16", 5, 2, 3, 16), graph.fed("k", "bf16", 7, 2, 3, 16)
    return ops.dot(queries, keys, (3, 3), ([1, 2], [1, 2]))


def pool(graph):
    return graph.cache("pool", TensorSpec("bf16", (1000, 64)))


def summed(graph, cores):
    return ops.sum_over_cores(graph.fed("x", "f32", 1, 1, 100), cores)


WEIGHTS, FLOPS, TILES = 256 * 384, 2 * 256 * 384, 2 * 3
CASES = {
    "a thin product waits for its tiles": (
        product,
        Work(read=2 * WEIGHTS + 2 * 4 * 256, flops=4 * FLOPS, cycles=TILES * 64),
    ),
    "int8 is read as it is stored": (
        lambda graph: product(graph, 128, "s8"),
        Work(read=WEIGHTS + 2 * 128 * 256, flops=128 * FLOPS, cycles=TILES * 128),
    ),
    "float32 takes four passes": (
        lambda graph: product(graph, 128, "f32", "f32"),
        Work(read=4 * (WEIGHTS + 128 * 256), flops=128 * FLOPS, cycles=4 * TILES * 128),
    ),
    "a large result is spilled": (
        lambda graph: product(graph, 1 << 16),
        Work(read=2 * WEIGHTS + (512 << 16), flops=FLOPS << 16, cycles=TILES << 16, spilled=4 * 384 << 16),
    ),
    "each batch has its own tile": (
        batched,
        Work(read=2 * 12 * 6 * 16, flops=2 * 6 * 35 * 16, cycles=6 * 64),
    ),
    "what nothing needs is free": (unused, Work(read=40, elements=10)),
    "a gather reads only its rows": (
        lambda graph: pool(graph).take(0, graph.fed("at", "s32", 3)),
        Work(gathered=2 * 3 * 64),
    ),
    "a scatter writes only its rows": (
        lambda graph: pool(graph).put_rows(graph.fed("at", "s32", 3, 1), graph.fed("x", "bf16", 3, 64)),
        Work(written=2 * 3 * 64),
    ),
    "a sum of a slice": (lambda graph: pool(graph).narrow(0, 5, 2).sum(1), Work(read=256, elements=128)),
    "top-k takes a pass for 8": (
        lambda graph: ops.top_k(graph.fed("x", "f32", 1, 1, 80), 20)[0],
        Work(read=320, elements=3 * 80),
    ),
    "one core exchanges nothing": (lambda graph: summed(graph, 1), Work()),
    "a sum over four cores": (lambda graph: summed(graph, 4), Work(read=400, collectives=1, sent=600)),
    "a gather from four cores": (
        lambda graph: ops.gather_from_cores(graph.fed("x", "f32", 1, 1, 100), 4),
        Work(read=400, collectives=1, sent=1200),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_counts(case):
    write, work = CASES[case]
    (graph := Graph()).output("y", "host", write(graph))
    assert costs.count(graph.instructions()) == work


def test_memory_the_busier_engine_and_collectives_take_their_turns():
    def seconds(**work):
        fitted = Fitted(efficiency=0.5, latency=0.25, link=8)
        return Work(**work).seconds(fitted) - Work().seconds(fitted)

    assert seconds(read=costs.BANDWIDTH) == pytest.approx(2)
    assert seconds(gathered=costs.BANDWIDTH) == pytest.approx(6)
    assert seconds(cycles=2.8e9, elements=1e9) == pytest.approx(2)
    assert seconds(cycles=2.8e9, written=costs.BANDWIDTH, collectives=2, sent=8) == pytest.approx(5.5)


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ({"model_type": "gemma2", "sliding_window": 300, "num_hidden_layers": 5}, {"speculate": 2}),
        ({"num_hidden_layers": 3}, {"quantize": "int8", "max_loras": 2, "max_lora_rank": 8}),
    ],
)
def test_a_layer_of_each_kind_gives_the_work_of_the_whole_graph(model, fields):
    config = ShardConfig("", backend="neuron", num_cores=2, max_total_tokens=2048, few_graphs=True, **fields)
    layout = Layout(describe(LLAMA_8B | model), config)
    for shape in plan_shapes(layout):
        work = call_work(layout, shape)
        assert work._replace(returned=0) == pytest.approx(costs.count(written(layout, shape).instructions()))
        assert shape.kind != "head" or work.returned == shape.rows * 2 * layout.vocab * 4


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision_constants_are_rounded_as_torch_rounds_them(name, dtype):
    chance, ties = random.Random(0), [1 + odd / 2**bits for odd in (1, 3) for bits in (8, 11)]
    numbers = [0, -0.0, -30000.0, -math.inf, 1e-7, 1e-40, *ties, *(tie + 2**-23 for tie in ties)]
    for number in [*numbers, *(chance.uniform(-9, 9) for _ in range(200))]:
        (scribe := Scribe()).constant(number, name)
        expected = torch.tensor([number], dtype=dtype).view(torch.uint8).numpy().tobytes()
        assert scribe.rooted([])[0]["literal"][f"{name}s"] == expected, number
