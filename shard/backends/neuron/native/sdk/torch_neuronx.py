"""The runtime through torch-neuronx's ParallelModel.

These entry points have no public documentation. Each is called with the arguments, and in the order, that
transformers-neuronx 0.13 and optimum-neuron 0.2 use on real devices.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shard.backends.neuron.native.sdk.seam import Buffer, Run

# Every name that is used here, in torch.ops.neuron and torch.classes.neuron.
_ENTRY_POINTS = {
    "ops": (
        *("_init_neuron", "_parallel_to_neuron", "_parallel_from_neuron", "_parallel_write_neuron"),
        *("_parallel_slice_neuron", "_parallel_executor_run"),
    ),
    "classes": ("ParallelModel", "ParallelTensorSet", "ParallelExecutor"),
}


def missing_entry_points() -> list[str]:
    """The names that the installed package lacks. Raises whatever importing it raises."""
    importlib.import_module("torch_neuronx")  # which registers them
    missing = []
    for space, names in _ENTRY_POINTS.items():
        for name in names:
            try:
                getattr(getattr(torch, space).neuron, name)
            except (AttributeError, RuntimeError):  # torch raises the second for a class
                missing.append(f"torch.{space}.neuron.{name}")
    return missing


class TorchNeuronx:
    def __init__(self, name: str, cores: int, memory_in_use: Callable[[], int | None]) -> None:
        """The emulator has these entry points too."""
        self.name = name
        self._cores, self._memory_in_use = cores, memory_in_use
        torch.ops.neuron._init_neuron()

    def upload(self, shards: Sequence[Tensor]) -> Buffer:
        return torch.ops.neuron._parallel_to_neuron([shard.contiguous() for shard in shards])

    def download(self, buffer: Buffer) -> list[Tensor]:
        return list(torch.ops.neuron._parallel_from_neuron(buffer))

    def write(self, buffer: Buffer, shards: Sequence[Tensor]) -> None:
        torch.ops.neuron._parallel_write_neuron(buffer, [shard.contiguous() for shard in shards])

    def first_rows(self, buffer: Buffer, count: int) -> Buffer:
        return torch.ops.neuron._parallel_slice_neuron(buffer, 0, 0, count, 1)

    def load(
        self,
        neff: bytes,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        fed: Sequence[Buffer],
        returned: Sequence[Buffer],
    ) -> Run:
        model = torch.classes.neuron.ParallelModel(neff, self._cores, 0, self._cores)
        model.load()
        sets = self._tensor_set("input", inputs), self._tensor_set("output", outputs)
        executor = torch.classes.neuron.ParallelExecutor(model, *sets, list(fed), list(returned))
        return _Program(executor, in_use=(model, sets, inputs, outputs)).run

    def memory_in_use(self) -> int | None:
        return self._memory_in_use()

    def _tensor_set(self, prefix: str, buffers: Sequence[Buffer]) -> Any:
        names = [f"{prefix}{at}" for at in range(len(buffers))]
        tensors = torch.classes.neuron.ParallelTensorSet(names, self._cores)
        tensors.init()
        for at, buffer in enumerate(buffers):
            tensors.add(at, buffer)
        return tensors


class _Program:
    def __init__(self, executor: Any, in_use: object) -> None:
        self._executor = executor
        self._in_use = in_use  # the executor is not known to keep them alive

    def run(self, fed: Sequence[Tensor], cores_read: int) -> list[Tensor]:
        outputs = torch.ops.neuron._parallel_executor_run(self._executor, list(fed), cores_read)
        if not cores_read:  # what comes back then is not known
            return []
        # Older runtimes return a list of the cores' tensors, and newer ones join them.
        count = None if cores_read < 0 else cores_read
        return [output if isinstance(output, Tensor) else torch.cat(output[:count]) for output in outputs]
