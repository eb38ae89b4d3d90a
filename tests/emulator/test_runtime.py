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
    sets = [
        runtime.ParallelTensorSet([f"{side}{number}" for number in range(len(tensors))], cores)
        for side, tensors in (("input", inputs), ("output", outputs))
    ]
    for tensor_set, tensors in zip(sets, (inputs, outputs), strict=True):
        for index, tensor in enumerate(tensors):
            tensor_set.add(index, tensor)
    runtime.run(model, *sets)
    return model, *sets


def add(scribe):
    return scribe.f32.Add(*(scribe.f32.Parameter(parameter_number=number) for number in (0, 1)))


def swap(scribe):
    first, second = (scribe.f32[2].Parameter(parameter_number=number) for number in (0, 1))
    return scribe.tuple(second, first).Tuple(second, first)


def swap_in_place(scribe):
    first, second = (scribe.f32[2].Parameter(parameter_number=number) for number in (0, 1))
    second.set_alias_to(first)
    first.set_alias_to(second)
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
    run(swap_in_place, buffers, buffers)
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


WRONG = {"size": torch.zeros(3), "shape": torch.zeros(1, 2), "type": torch.zeros(2, dtype=torch.int32)}


@pytest.mark.parametrize("wrong", WRONG.values(), ids=WRONG)
def test_a_buffer_must_fit_its_input_its_output_and_what_is_written_to_it(wrong):
    first, second, third = (on_cores([1, 2]) for _ in range(3))
    with pytest.raises(GraphError, match=r"input1 is f32\[2\]"):
        run(swap, [first, runtime.upload([wrong])], [second, third])
    with pytest.raises(GraphError, match=r"output0 is f32\[2\]"):
        run(swap, [first, second], [runtime.upload([wrong]), third])
    with pytest.raises(GraphError, match="a buffer of torch.float32"):
        runtime.write(first, [wrong])


def test_every_input_is_bound_on_every_core_and_fed_in_every_call():
    buffers = [on_cores([1, 2]) for _ in range(4)]
    with pytest.raises(GraphError, match="has input0 to input1"):
        run(swap, buffers[:1], buffers[2:])
    with pytest.raises(GraphError, match="input1 .* on 1 cores.* on 2"):
        run(swap, [buffers[0], on_cores([1, 2], [3, 4])], buffers[2:])
    executor = runtime.ParallelExecutor(*run(swap, buffers[:2], buffers[2:]), buffers[:2], [])
    with pytest.raises(GraphError, match="of 2 inputs was given 1"):
        executor.execute([torch.zeros(2)], 0)


def test_the_device_knows_nothing_of_strides():
    with pytest.raises(GraphError, match="not contiguous"):
        runtime.upload([torch.zeros(2, 3).T])
    for bounds in ((1, 0, 1, 1), (0, 0, 2, 2), (0, 0, 3, 1)):
        with pytest.raises(GraphError, match="a run of its rows"):
            runtime.view(runtime.upload([torch.zeros(2, 3)]), *bounds)


def test_an_output_shares_memory_with_the_input_that_it_aliases_and_no_other():
    first, second, spare = on_cores([1, 2]), on_cores([3, 4]), on_cores([0, 0])
    with pytest.raises(GraphError, match="output1 aliases input1, and their buffers differ"):
        run(swap_in_place, [first, second], [first, spare])
    with pytest.raises(GraphError, match="output0 overwrites input0, which it does not alias"):
        run(swap, [first, second], [first, spare])
    whole = on_cores([1, 2, 3, 4])
    front, middle, back = (runtime.view(whole, 0, start, start + 2, 1) for start in range(3))
    with pytest.raises(GraphError, match="output1 overwrites input0"):
        run(swap, [front, second], [spare, middle])
    run(swap, [front, second], [spare, back])
    assert values(whole) == [[1, 2, 1, 2]]


def test_a_neff_holds_its_graph_and_equal_graphs_give_equal_neffs():
    assert read_neff(neff_of(swap_in_place)) == HloScribe()(swap_in_place).module_proto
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
