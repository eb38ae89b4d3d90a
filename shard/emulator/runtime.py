"""The stand-in for the Neuron runtime: device memory, loaded graphs, and the calls that run them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shard.emulator import memory
from shard.emulator.compiler import read_neff
from shard.emulator.graph import GraphError, Module, Shape
from shard.emulator.hardware import check_feeds, size_of
from shard.emulator.interpreter import Program
from shard.system.neuron_device import GRAPH_SHARE


class DeviceTensor:
    """One buffer on each core. It has the shape of a single one of them."""

    def __init__(self, shards: list[Tensor], whole: "DeviceTensor | None" = None) -> None:
        """A slice keeps the memory of the `whole`, and takes none of its own."""
        self.shards, self._whole = shards, whole
        self.shape = shards[0].shape
        self.dtype = shards[0].dtype
        if whole is None:
            memory.claim(self, len(shards), shards[0].nbytes)


class ParallelTensorSet:
    def __init__(self, names: Sequence[str], cores: int) -> None:
        self.names = list(names)
        self._tensors: dict[int, DeviceTensor] = {}

    def init(self) -> None:
        self._tensors.clear()

    def add(self, index: int, tensor: DeviceTensor) -> None:
        self._tensors[index] = tensor

    def in_order(self) -> list[DeviceTensor]:
        return [self._tensors[index] for index in range(len(self.names))]


class ParallelModel:
    module: Module
    program: Program

    def __init__(self, neff: bytes, cores: int, first_core: int, total_cores: int) -> None:
        self._neff = neff
        self.cores = cores
        self.checked: set[tuple[DeviceTensor, ...]] = set()  # the buffers that it has run on

    def load(self) -> None:
        self.module = read_neff(self._neff)
        read = sum(map(size_of, self.module.host_program_shape.parameters))
        memory.claim(self, self.cores, int(GRAPH_SHARE * read))
        self.program = Program(self.module, self.cores)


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
        # The library leaves out trailing inputs that a stock graph does not read.
        if not self._graph[0].module.is_stock:
            if len(inputs) != len(self._fed):
                raise GraphError(f"an executor of {len(self._fed)} inputs was given {len(inputs)}")
            check_feeds(inputs)
        for buffer, tensor in zip(self._fed, inputs, strict=False):
            write(buffer, [tensor] * len(buffer.shards))
        run(*self._graph)
        cores = slice(None if return_ranks < 0 else return_ranks)
        return [download(buffer)[cores] for buffer in self._returned]


def upload(tensors: Sequence[Tensor]) -> DeviceTensor:
    _check_copy(tensors, tensors[0])
    return DeviceTensor([tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors])


def download(tensor: DeviceTensor) -> list[Tensor]:
    return [shard.clone() for shard in tensor.shards]


def write(buffer: DeviceTensor, tensors: Sequence[Tensor]) -> None:
    _check_copy(tensors, buffer.shards[0])
    for shard, tensor in zip(buffer.shards, tensors, strict=True):
        shard.copy_(tensor.detach())


def view(tensor: DeviceTensor, axis: int, start: int, end: int, step: int) -> DeviceTensor:
    """A slice that shares its memory, which is how all buckets come to share one cache."""
    if axis != 0 or step != 1 or not 0 <= start < end <= tensor.shape[0]:
        raise GraphError(
            f"a slice of a buffer is a run of its rows, not {start}:{end}:{step} "
            f"along axis {axis} of {tuple(tensor.shape)}"
        )
    return DeviceTensor([shard[start:end] for shard in tensor.shards], tensor)


def run(model: ParallelModel, inputs: ParallelTensorSet, outputs: ParallelTensorSet) -> None:
    binding = (*inputs.in_order(), *outputs.in_order())
    if binding not in model.checked:
        _check_binding(model, inputs, outputs)
        model.checked.add(binding)
    results = model.program.run([tensor.shards for tensor in inputs.in_order()])
    buffers = outputs.in_order()
    # Output buffers double as inputs, and a result that is a view of one must not see it overwritten.
    overwritten = {_address(shard) for buffer in buffers for shard in buffer.shards}
    results = [
        [part.clone() if _address(part) in overwritten else part for part in parts] for parts in results
    ]
    for buffer, parts in zip(buffers, results, strict=True):
        for shard, part in zip(buffer.shards, parts, strict=True):
            shard.copy_(part)


def _check_copy(tensors: Sequence[Tensor], like: Tensor) -> None:
    """The runtime copies bytes: it does not cast, and knows nothing of strides."""
    for tensor in tensors:
        if (tensor.dtype, tensor.shape) != (like.dtype, like.shape):
            raise GraphError(f"a buffer of {_describe(like)} was given {_describe(tensor)}")
        if not tensor.is_contiguous():
            raise GraphError(f"a tensor of {_describe(tensor)} for the device is not contiguous")


def _check_binding(model: ParallelModel, inputs: ParallelTensorSet, outputs: ParallelTensorSet) -> None:
    shapes = model.module.host_program_shape
    _check_buffers("input", inputs, shapes.parameters, model.cores)
    _check_buffers("output", outputs, shapes.outputs, model.cores)
    if model.module.aliases is not None:
        _check_aliases(dict(model.module.aliases), inputs.in_order(), outputs.in_order())


def _check_buffers(side: str, buffers: ParallelTensorSet, shapes: Sequence[Shape], cores: int) -> None:
    if buffers.names != [f"{side}{number}" for number in range(len(shapes))]:
        raise GraphError(f"the graph has {side}0 to {side}{len(shapes) - 1}, not {buffers.names}")
    for name, shape, buffer in zip(buffers.names, shapes, buffers.in_order(), strict=True):
        if (buffer.dtype, buffer.shape, len(buffer.shards)) != (shape.dtype, shape.dimensions, cores):
            raise GraphError(
                f"{name} is {shape} on {cores} cores, "
                f"and its buffer is {_describe(buffer.shards[0])} on {len(buffer.shards)}"
            )


def _check_aliases(aliases: dict[int, int], inputs: list[DeviceTensor], outputs: list[DeviceTensor]) -> None:
    """The compiler updates an aliased input in place, and orders no other write after the reads."""
    read = [_bytes_of(buffer) for buffer in inputs]
    for output, buffer in enumerate(outputs):
        written, alias = _bytes_of(buffer), aliases.get(output)
        if alias is not None and read[alias] != written:
            raise GraphError(f"output{output} aliases input{alias}, and their buffers differ")
        for number, other in enumerate(read):
            if number != alias and other.start < written.stop and written.start < other.stop:
                raise GraphError(f"output{output} overwrites input{number}, which it does not alias")


def _bytes_of(buffer: DeviceTensor) -> range:
    shard = buffer.shards[0]
    return range(shard.data_ptr(), shard.data_ptr() + shard.nbytes)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
