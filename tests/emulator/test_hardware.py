"""Where a NeuronCore is no CPU, the emulator follows the NeuronCore or refuses."""

import gc
import math

import pytest
import torch

from shard import emulator
from shard.backends.neuron.native import ops
from shard.backends.neuron.native.graph import trace
from shard.backends.neuron.native.sdk.torch_neuronx import TorchNeuronx
from shard.emulator import memory, runtime
from shard.emulator.compiler import compile_hlo, read_neff
from shard.emulator.graph import GraphError
from shard.emulator.interpreter import Program
from shard.system.neuron_device import GRAPH_SHARE


def compiled(compute, dtype="f32", sizes=(2, 2)):
    return compile_hlo(trace("g", lambda g: g.output("y", "host", compute(g.fed("x", dtype, *sizes)))).module)


def result(compute, rows, dtype="f32"):
    given = torch.tensor(rows, dtype=torch.float32 if dtype == "f32" else torch.int32)
    return Program(read_neff(compiled(compute, dtype)), 1).run([[given]])[0][0]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_spreads_through_a_transpose_and_a_product_only(bad):
    rows = [[bad, 1], [2, 3]]
    assert result(lambda x: x.permute(1, 0), rows).isnan().all()
    assert result(lambda x: ops.dot(x, x, (1, 1)), rows).isnan().all()
    assert result(lambda x: x + 1.0, rows)[1].tolist() == [3, 4]


def test_integers_are_added_multiplied_and_compared_in_float32():
    rows = [[1 << 24, 5], [(1 << 24) + 1, 4097]]
    assert result(lambda x: x + 1, rows, "s32").tolist() == [[1 << 24, 6], [1 << 24, 4098]]
    assert result(lambda x: x.narrow(1, 1, 1) * 4097, rows, "s32")[1] == 4097 * 4097 - 1
    assert result(lambda x: (x > 1 << 24).cast("s32"), rows, "s32").sum() == 0


@pytest.mark.parametrize(
    ("compute", "dtype", "words"),
    [
        (lambda x: ops.where(x > 0.0, x, -math.inf), "f32", "infinite constant"),
        (lambda x: x + 1e9, "f16", "infinite constant"),
        (lambda x: x.cast("s64").cast("s32"), "s32", "type that a NeuronCore lacks"),
        (lambda x: x.cast("f32"), "f64", "type that a NeuronCore lacks"),
        (lambda x: x > 0.0, "f32", "no tensor of pred"),
        (lambda x: ops.dot(x, x, (1, 1)), "s32", "no integer datapath"),
        (lambda x: ops.sum_over_cores(x, 2), "s32", "no integer datapath"),
        (lambda x: x.apply("Add", x.cast("bf16")), "f32", "implicit cast"),
    ],
)
def test_it_is_refused_by_the_compiler(compute, dtype, words):
    with pytest.raises(GraphError, match=words):
        compiled(compute, dtype)


def test_a_reductions_start_and_top_ks_padding_may_be_infinite_and_no_feed():
    assert result(lambda x: ops.top_k(x, 2)[0].max(1), [[1, 2], [4, 3]]).tolist() == [2, 4]
    x, y = (runtime.upload([torch.zeros(2, 2)]) for _ in range(2))
    emulator.activate(library=False)
    run = TorchNeuronx("", 1, memory.memory_in_use).load(compiled(lambda x: x + 1.0), [x], [y], [x], [y])
    run([torch.tensor([[1e30, math.nan]] * 2)], 0)
    with pytest.raises(GraphError, match="input 0 holds an infinity"):
        run([torch.tensor([[0, -math.inf]] * 2)], 0)


def test_a_graph_larger_than_a_core_is_refused_with_the_compilers_code():
    compiled(lambda x: x + 1.0, sizes=(1 << 15, 1 << 16))
    with pytest.raises(GraphError, match="NCC_EOOM001"):
        compiled(lambda x: x + 1.0, sizes=(1 << 15, (1 << 16) + 1))


def test_buffers_and_graphs_hold_memory_while_they_live_and_slices_hold_none(monkeypatch):
    gc.collect()
    before = memory.memory_in_use()
    rows = runtime.view(runtime.upload([torch.zeros(1000)] * 2), 0, 0, 10, 1)
    model = runtime.ParallelModel(compiled(lambda x: x + 1.0, sizes=(100, 100)), 2, 0, 2)
    model.load()
    assert memory.memory_in_use() - before == 4000 + int(GRAPH_SHARE * 40_000)

    monkeypatch.setattr(memory, "CORE_MEMORY", before + 6000)
    with pytest.raises(RuntimeError, match="status=4"):
        runtime.upload([torch.zeros(1000)])
    del rows, model
    assert memory.memory_in_use() == before
