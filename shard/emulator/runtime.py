"""The stand-in for the Neuron runtime: device memory, loaded graphs, and the calls that run them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shard.emulator.compiler import read_neff
from shard.emulator.interpreter import Program


class DeviceTensor:
    """One buffer on each core. It has the shape of a single one of them."""

    def __init__(self, shards: list[Tensor]) -> None:
        self.shards = shards
        self.shape = shards[0].shape
        self.dtype = shards[0].dtype


class ParallelTensorSet:
    def __init__(self, names: Sequence[str], cores: int) -> None:
        self._count = len(names)
        self._tensors: dict[int, DeviceTensor] = {}

    def init(self) -> None:
        self._tensors.clear()

    def add(self, index: int, tensor: DeviceTensor) -> None:
        self._tensors[index] = tensor

    def in_order(self) -> list[DeviceTensor]:
        return [self._tensors[index] for index in range(self._count)]


class ParallelModel:
    program: Program

    def __init__(self, neff: bytes, cores: int, first_core: int, total_cores: int) -> None:
        self._neff = neff
        self._cores = cores

    def load(self) -> None:
        self.program = Program(read_neff(self._neff), self._cores)


class ParallelExecutor:
    """Writes the inputs, runs the graph and reads the outputs in one call."""

    def __init__(
        self,
        model: ParallelModel,
        all_inputs: ParallelTensorSet,
        all_outputs: ParallelTensorSet,
        fed: Sequence[DeviceTensor],
        returned: Sequence[DeviceTensor],
    ) -> None:
        self._graph = (model, all_inputs, all_outputs)
        self._fed = fed
        self._returned = returned

    def execute(self, inputs: Sequence[Tensor], return_ranks: int) -> list[list[Tensor]]:
        # The library leaves out trailing inputs that a graph does not read.
        for buffer, tensor in zip(self._fed, inputs, strict=False):
            write(buffer, [tensor] * len(buffer.shards))
        run(*self._graph)
        cores = slice(None if return_ranks < 0 else return_ranks)
        return [download(buffer)[cores] for buffer in self._returned] if return_ranks else []


def upload(tensors: Sequence[Tensor]) -> DeviceTensor:
    return DeviceTensor([tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors])


def download(tensor: DeviceTensor) -> list[Tensor]:
    return [shard.clone() for shard in tensor.shards]


def write(buffer: DeviceTensor, tensors: Sequence[Tensor]) -> None:
    for shard, tensor in zip(buffer.shards, tensors, strict=True):
        shard.copy_(tensor.detach().reshape(shard.shape))


def view(tensor: DeviceTensor, axis: int, start: int, end: int, step: int) -> DeviceTensor:
    """A slice that shares its memory, which is how all buckets come to share one cache."""
    index = (*[slice(None)] * axis, slice(start, end, step))
    return DeviceTensor([shard[index] for shard in tensor.shards])


def run(model: ParallelModel, inputs: ParallelTensorSet, outputs: ParallelTensorSet) -> None:
    results = model.program.run([tensor.shards for tensor in inputs.in_order()])
    buffers = outputs.in_order()
    # Output buffers double as inputs, and a result that is a view of one must not see it overwritten.
    overwritten = {_address(shard) for buffer in buffers for shard in buffer.shards}
    results = [
        [part.clone() if _address(part) in overwritten else part for part in parts] for parts in results
    ]
    for buffer, parts in zip(buffers, results, strict=True):
        write(buffer, parts)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
