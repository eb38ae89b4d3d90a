"""Device memory, several cores, and NEFFs."""

import pytest
import torch

from shard.emulator import runtime
from shard.emulator.compiler import compile_module, read_neff
from shard.emulator.graph import GraphError
from shard.emulator.scribe import HloScribe


def neff_of(write):
    return compile_module(HloScribe()(write).module_proto.SerializeToString())


def on_cores(*rows):
    return runtime.upload([torch.tensor(row, dtype=torch.float32) for row in rows])


def values(tensor):
    return [shard.tolist() for shard in runtime.download(tensor)]


def run(write, inputs, outputs):
    cores = len(inputs[0].shards)
    model = runtime.ParallelModel(neff_of(write), cores, 0, cores)
    model.load()
    sets = [runtime.ParallelTensorSet(["name"] * len(tensors), cores) for tensors in (inputs, outputs)]
    for tensor_set, tensors in zip(sets, (inputs, outputs), strict=True):
        for index, tensor in enumerate(tensors):
            tensor_set.add(index, tensor)
    runtime.run(model, *sets)


def add(scribe):
    return scribe.f32.Add(*(scribe.f32.Parameter(parameter_number=number) for number in (0, 1)))


def swap(scribe):
    first, second = (scribe.f32[2].Parameter(parameter_number=number) for number in (0, 1))
    return scribe.tuple(second, first).Tuple(second, first)


def collective(opcode, size, **attributes):
    return lambda s: getattr(s.f32[size], opcode)(s.f32[1].Parameter(parameter_number=0), **attributes)


def test_uploads_and_downloads_are_copies_and_slices_are_views():
    host = torch.zeros(4)
    device = runtime.upload([host])
    host.fill_(1)
    runtime.download(device)[0].fill_(2)
    runtime.write(runtime.view(device, 0, 1, 3, 1), [torch.tensor([5.0, 6.0])])
    assert values(device) == [[0, 5, 6, 0]]


def test_outputs_that_are_also_inputs_are_read_before_they_are_written():
    buffers = [on_cores([1, 2]), on_cores([3, 4])]
    run(swap, buffers, buffers)
    assert [values(buffer) for buffer in buffers] == [[[3, 4]], [[1, 2]]]


def test_collectives_stay_within_their_groups_and_keep_their_order():
    groups, source = [[2, 0], [1, 3]], on_cores([1], [2], [4], [8])
    summed, gathered = on_cores(*[[0]] * 4), on_cores(*[[0, 0]] * 4)
    run(collective("AllReduce", 1, replica_groups=groups, to_apply=add), [source], [summed])
    run(collective("AllGather", 2, replica_groups=groups, dimensions=[0]), [source], [gathered])
    assert values(summed) == [[5], [10], [5], [10]]
    assert values(gathered) == [[4, 1], [2, 8], [4, 1], [2, 8]]


def test_a_graph_for_two_cores_does_not_run_on_one():
    with pytest.raises(GraphError, match="loaded on 1 cores"):
        run(
            collective("AllReduce", 1, replica_groups=[[0, 1]], to_apply=add),
            [on_cores([1])],
            [on_cores([0])],
        )


@pytest.mark.parametrize("wrong", [torch.zeros(3), torch.zeros(2, dtype=torch.int32)], ids=["size", "type"])
def test_a_buffer_must_fit_its_parameter(wrong):
    with pytest.raises(GraphError, match="parameter 1 is torch.float32"):
        run(swap, [on_cores([1, 2]), runtime.upload([wrong])], [on_cores([0, 0])] * 2)


def test_a_neff_holds_its_graph_and_equal_graphs_give_equal_neffs():
    assert read_neff(neff_of(swap)) == HloScribe()(swap).module_proto
    assert neff_of(swap) == neff_of(swap) != neff_of(add)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda neff: b"from a real compiler", "only what it compiled itself"),
        (lambda neff: neff[:-1], "checksum"),
        (lambda neff: neff[:40] + bytes([neff[40] ^ 1]) + neff[41:], "checksum"),
    ],
    ids=["foreign", "truncated", "flipped"],
)
def test_any_other_file_is_refused(spoil, words):
    with pytest.raises(RuntimeError, match=f"Invalid NEFF.*{words}"):
        read_neff(spoil(neff_of(swap)))
