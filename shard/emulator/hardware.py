"""Where AWS documents that a NeuronCore is no CPU. Our graphs meet these rules, and the library's do not,
since they have met the hardware itself.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shard.emulator.graph import GraphError, Instruction, Module, PrimitiveType, Shape, Value
from shard.emulator.operations import OPERATIONS, Operation
from shard.system.neuron_device import CORE_MEMORY

# The compiler narrows 64 bits without a word, and has no such 8-bit float for this chip.
_LACKED = {PrimitiveType.S64, PrimitiveType.U64, PrimitiveType.F64, PrimitiveType.F8E4M3FN}
_ONLY_OF_FLOATS = ("AllReduce", "Dot", "Scatter", "AwsNeuronTopK")
_ON_THE_VECTOR_ENGINE = ("Add", "Compare", "Maximum", "Minimum", "Multiply", "Subtract")
# A transpose is a product with the identity, and the compiler transposes a product's operands as it likes.
_ON_THE_TENSOR_ENGINE = ("Dot", "Transpose")


def check_graph(module: Module) -> None:
    """As the compiler would, or as it would not, where a device then computes wrongly."""
    steps, signature = module.instructions, module.host_program_shape
    for step in steps:
        name = step.attributes.get("custom_call_target", step.opcode)
        if step.shape.element_type in _LACKED:
            raise GraphError(f"{name} gives {step.shape}, a type that a NeuronCore lacks")
        if name in _ONLY_OF_FLOATS and not steps[step.operands[0]].shape.dtype.is_floating_point:
            raise GraphError(f"{name} of {steps[step.operands[0]].shape} has no integer datapath")
        for place, operand in enumerate(step.operands):
            is_start = step.opcode in ("Reduce", "Pad") and place == 1
            if math.isinf(steps[operand].attributes.get("constant_value", 0)) and not is_start:
                raise GraphError(f"{name} takes an infinite constant, which a transpose would spread as NaN")
    crossing = [*signature.parameters, *signature.outputs]
    if flags := [shape for shape in crossing if shape.element_type == PrimitiveType.PRED]:
        raise GraphError(f"the runtime has no tensor of {flags[0]}")
    needed = sum(map(size_of, crossing)) - sum(
        size_of(crossing[number]) for _, number in module.aliases or ()
    )
    if needed > CORE_MEMORY:
        raise GraphError(f"[NCC_EOOM001] its inputs and outputs take {needed} bytes, more than a core has")


def check_feeds(feeds: Sequence[Tensor]) -> None:
    for number, feed in enumerate(feeds):
        if feed.is_floating_point() and feed.isinf().any():
            raise GraphError(f"fed input {number} holds an infinity, which a transpose would spread as NaN")


def size_of(shape: Shape) -> int:
    return math.prod(shape.dimensions) * shape.dtype.itemsize


def _in_float32(step: Instruction, left: Tensor, right: Tensor) -> Value:
    if not left.is_floating_point():
        left, right = left.float(), right.float()
    return OPERATIONS[step.opcode](step, left, right)


def _spreading(step: Instruction, *operands: Tensor) -> Value:
    """How far a NaN or an infinity spreads depends on the compiler's tiles. Here it reaches everything."""
    result = OPERATIONS[step.opcode](step, *operands)
    assert isinstance(result, Tensor)
    result = result.to(step.shape.dtype)  # which may overflow, before the compiler transposes it
    if result.is_floating_point() and not math.isfinite(result.sum(dtype=torch.float32)):
        return torch.full_like(result, math.nan)
    return result


DIFFERENCES: dict[str, Operation] = {
    **dict.fromkeys(_ON_THE_VECTOR_ENGINE, _in_float32),
    **dict.fromkeys(_ON_THE_TENSOR_ENGINE, _spreading),
}
