"""Every call into torch-neuronx and libneuronxla: writing a graph, compiling it, and running it.

These entry points have no public documentation. Each is called with the arguments, and in the order, that
transformers-neuronx 0.13 and optimum-neuron 0.2 use on real devices.
"""

import hashlib
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# The SDK has no annotations.
Node = Any  # an instruction of the graph being written
Module = Any  # a finished graph
Buffer = Any  # one tensor on each core, all of one shape

_DEFAULT_FLAGS = {"--model-type": "transformer", "--auto-cast": "none"}
_RING_CACHE = "NEURON_RT_IO_RING_CACHE_SIZE"
# Every name in the SDK that is used here, by the module that has it. Importing torch_neuronx also registers
# the operators and classes.
FUNCTIONS = {
    "HloScribe": "torch_neuronx.pyhlo.scribe",
    "serialize_torch": "torch_neuronx.pyhlo.constant.serialize_torch",
    "neuron_xla_compile": "libneuronxla",
}

# In torch.ops.neuron.
OPERATORS = ("_init_neuron", "_parallel_to_neuron", "_parallel_slice_neuron", "_parallel_executor_run")

# In torch.classes.neuron.
CLASSES = ("ParallelModel", "ParallelTensorSet", "ParallelExecutor")


def missing_entry_points() -> list[str]:
    """The names that the installed SDK lacks. Raises whatever importing its two packages raises."""
    for package in ("torch_neuronx", "libneuronxla"):
        importlib.import_module(package)
    missing = []
    for name, module in FUNCTIONS.items():
        try:
            _function(name)
        except (ImportError, AttributeError):
            missing.append(f"{module}.{name}")
    for space, names in (("ops", OPERATORS), ("classes", CLASSES)):
        for name in names:
            try:
                getattr(getattr(torch, space).neuron, name)
            except (AttributeError, RuntimeError):  # torch raises the second for a class
                missing.append(f"torch.{space}.neuron.{name}")
    return missing


def _function(name: str) -> Any:
    return getattr(importlib.import_module(FUNCTIONS[name]), name)


class Scribe:
    """Records HLO instructions. Element types go by XLA's names, such as "bf16"."""

    def __init__(self, scribe: Any) -> None:
        self._scribe = scribe

    def emit(self, opcode: str, dtype: str, sizes: Sequence[int], *operands: Node, **fields: object) -> Node:
        return getattr(self._type(dtype, sizes), opcode)(*operands, **fields)

    def emit_tuple(
        self, opcode: str, members: Sequence[tuple[str, Sequence[int]]], *operands: Node, **fields: object
    ) -> Node:
        result = self._scribe.tuple(*(self._type(*member) for member in members))
        return getattr(result, opcode)(*operands, **fields)

    def combiner(self, opcode: str | None, dtype: str) -> Callable[[Any], Node]:
        """The `to_apply` of a reduction or a scatter. With no opcode, the new value replaces the old."""
        scalar = self._type(dtype, ())

        def combine(scribe: Any) -> Node:
            old, new = (scalar.Parameter(parameter_number=number) for number in (0, 1))
            return getattr(scalar, opcode)(old, new) if opcode else new

        return combine

    def alias(self, output: Node, parameter: Node) -> None:
        output.set_alias_to(parameter, must=True)

    def _type(self, dtype: str, sizes: Sequence[int]) -> Any:
        scalar = getattr(self._scribe, dtype)
        return scalar[list(sizes)] if sizes else scalar


def trace(name: str, write: Callable[[Scribe], Node]) -> Module:
    """The graph whose root `write` returns."""

    def root(scribe: Any) -> Node:
        return write(Scribe(scribe))

    root.__name__ = name  # the SDK names the graph after the function
    return _function("HloScribe")(_function("serialize_torch"))(root).module_proto


def compile_module(module: Module) -> bytes:
    """The NEFF of a graph. Needs no device."""
    own = os.environ.get("NEURON_CC_FLAGS", "").strip()
    defaults = [f"{flag}={value}" for flag, value in _DEFAULT_FLAGS.items() if flag not in own]
    neff: bytes = _function(
        "neuron_xla_compile"
    )(
        module.SerializeToString(),
        " ".join([own, *defaults, "--execute-repetition=1"]).strip(),
        input_format="hlo",
        platform_target="trn1",  # Inferentia2 has the same cores, and runs the same NEFFs
        cache_key=hashlib.sha256(str(module).encode()).hexdigest()[:20],
        retry_failed_compilation=False,
        lazy=True,
        use_cache=True,
        cache_dir=None,
    )
    return neff


def start_runtime() -> None:
    torch.ops.neuron._init_neuron()


def upload(shards: Sequence[Tensor]) -> Buffer:
    """Copy one tensor to each core."""
    return torch.ops.neuron._parallel_to_neuron([shard.contiguous() for shard in shards])


def first_rows(buffer: Buffer, count: int) -> Buffer:
    """The start of a buffer along axis 0, sharing its memory."""
    return torch.ops.neuron._parallel_slice_neuron(buffer, 0, 0, count, 1)


class Program:
    """A NEFF on the cores, bound to its buffers. `fed` are among `inputs`, and `returned` among `outputs`."""

    def __init__(
        self,
        neff: bytes,
        cores: int,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        fed: Sequence[Buffer],
        returned: Sequence[Buffer],
    ) -> None:
        model = _load(neff, cores)
        sets = _tensor_set("input", inputs, cores), _tensor_set("output", outputs, cores)
        self._executor = torch.classes.neuron.ParallelExecutor(model, *sets, list(fed), list(returned))
        self._in_use = model, sets, inputs, outputs  # the executor is not known to keep them alive

    def run(self, fed: Sequence[Tensor], cores_read: int) -> list[Tensor]:
        """Give every core the same `fed`, and return each output of 0, 1 or all (-1) cores, along axis 0.

        The next run may overwrite what this one returns.
        """
        outputs = torch.ops.neuron._parallel_executor_run(self._executor, list(fed), cores_read)
        # Older runtimes return a list of the cores' tensors, and newer ones join them.
        count = None if cores_read < 0 else cores_read
        return [output if isinstance(output, Tensor) else torch.cat(output[:count]) for output in outputs]


def _load(neff: bytes, cores: int) -> Any:
    model = torch.classes.neuron.ParallelModel(neff, cores, 0, cores)
    # With a cache of one set of buffers, the runtime does not describe them anew for every run.
    is_users = _RING_CACHE in os.environ
    os.environ.setdefault(_RING_CACHE, "1")
    try:
        model.load()
    finally:
        if not is_users:
            del os.environ[_RING_CACHE]
    return model


def _tensor_set(prefix: str, buffers: Sequence[Buffer], cores: int) -> Any:
    tensors = torch.classes.neuron.ParallelTensorSet([f"{prefix}{at}" for at in range(len(buffers))], cores)
    tensors.init()
    for at, buffer in enumerate(buffers):
        tensors.add(at, buffer)
    return tensors
