"""What XLA and the SDK's builder demand of a graph. torch would cast and broadcast without a word.

The interpreter checks the sizes of each result.
"""

import math
from collections.abc import Callable, Sequence

from shard.emulator.graph import GraphError, Instruction, Module, PrimitiveType, ProgramShape, Shape

_OF_FLOATS = ("Cos", "Exp", "Log", "Logistic", "Rsqrt", "Sin", "Sqrt", "Tanh")
_OF_BITS = ("And", "Not", "Or")
_ARITHMETIC = ("Add", "Divide", "Maximum", "Minimum", "Multiply", "Remainder", "Subtract")

_OPERAND_COUNTS = {
    **dict.fromkeys(("Constant", "Iota", "Parameter"), 0),
    **dict.fromkeys((*_OF_FLOATS, "Abs", "Not", "Convert", "GetTupleElement"), 1),
    **dict.fromkeys(("AllGather", "AllReduce", "Broadcast", "Reshape", "Slice", "Transpose"), 1),
    **dict.fromkeys((*_ARITHMETIC, "And", "Or", "Compare", "Dot", "Gather", "Pad", "Reduce"), 2),
    **dict.fromkeys(("BatchNormTraining", "Scatter", "Select"), 3),
}


def check_instruction(step: Instruction, operands: Sequence[Shape]) -> None:
    count = _OPERAND_COUNTS.get(step.opcode, len(operands))
    if len(operands) != count:
        raise GraphError(f"{step.opcode} takes {count} operands, not {len(operands)}")
    for rule in _RULES.get(step.opcode, ()):
        if fault := rule(step, operands):
            raise GraphError(f"{step.opcode}({', '.join(map(str, operands))}) -> {step.shape}: {fault}")


def check_parameter_order(instructions: Sequence[Instruction]) -> None:
    numbers = [step.attributes["parameter_number"] for step in instructions if step.opcode == "Parameter"]
    for expected, number in enumerate(numbers):
        if number != expected:
            raise GraphError(f"parameter {number} is declared where parameter {expected} is due")


def check_aliases(aliases: Sequence[tuple[int, int]], signature: ProgramShape) -> None:
    for output, parameter in aliases:
        written, read = signature.outputs[output], signature.parameters[parameter]
        if written != read:
            raise GraphError(f"an output of {written} cannot alias a parameter of {read}")
    if any(len(set(side)) < len(aliases) for side in zip(*aliases, strict=True)):
        raise GraphError(f"an output or a parameter has two aliases in {aliases}")


def combiner_name(body: Module, scalar: Shape) -> str:
    """Every `to_apply` that an engine writes is one operation on two parameters, or takes the second."""
    root = body.instructions[body.root]
    if body.host_program_shape != ([scalar, scalar], scalar):
        raise GraphError(f"the combiner {body.name} must make one {scalar} from two")
    if root.attributes == {"parameter_number": 1}:
        return "Assign"
    if len(body.instructions) != 3 or sorted(root.operands) != [0, 1]:
        raise GraphError(f"the emulator has no combiner like {body.name}")
    return root.opcode


def _unless(holds: bool, fault: str) -> str | None:
    return None if holds else fault


def _one_type(*shapes: Shape) -> str | None:
    return _unless(len({shape.element_type for shape in shapes}) == 1, "XLA has no implicit cast")


def _is_integer(shape: Shape) -> bool:
    return shape.element_type != PrimitiveType.PRED and not shape.dtype.is_floating_point


def _keeps_type(step: Instruction, operands: Sequence[Shape]) -> str | None:
    return _one_type(step.shape, *operands)


def _keeps_sizes(step: Instruction, operands: Sequence[Shape]) -> str | None:
    same = all(operand.dimensions == step.shape.dimensions for operand in operands)
    return _unless(same, "XLA has no implicit broadcast")


def _takes_floats(step: Instruction, operands: Sequence[Shape]) -> str | None:
    return _unless(step.shape.dtype.is_floating_point, "it takes floating-point operands")


def _takes_bits(step: Instruction, operands: Sequence[Shape]) -> str | None:
    return _unless(not step.shape.dtype.is_floating_point, "it takes predicates or integers")


def _ends_in_scalar(step: Instruction, operands: Sequence[Shape]) -> str | None:
    return _unless(not operands[-1].dimensions, "its last operand must be a scalar")


def _compare(step: Instruction, operands: Sequence[Shape]) -> str | None:
    return _one_type(*operands) or _one_type(step.shape, Shape(PrimitiveType.PRED))


def _select(step: Instruction, operands: Sequence[Shape]) -> str | None:
    return _one_type(operands[0], Shape(PrimitiveType.PRED)) or _one_type(step.shape, *operands[1:])


def _constant(step: Instruction, operands: Sequence[Shape]) -> str | None:
    is_float = isinstance(step.attributes.get("constant_value"), float)
    return _unless(step.shape.dtype.is_floating_point or not is_float, "protobuf takes no float here")


def _broadcast(step: Instruction, operands: Sequence[Shape]) -> str | None:
    axes, sizes = step.attributes["dimensions"], dict(enumerate(step.shape.dimensions))
    fits = tuple(map(sizes.get, axes)) == operands[0].dimensions and len(set(axes)) == len(axes)
    return _unless(fits, f"cannot broadcast along {axes}, since an axis keeps its size")


def _reshape(step: Instruction, operands: Sequence[Shape]) -> str | None:
    same = math.prod(operands[0].dimensions) == math.prod(step.shape.dimensions)
    return _unless(same, "the number of elements differs")


def _slice(step: Instruction, operands: Sequence[Shape]) -> str | None:
    bounds, sizes = step.attributes["slice_dimensions"], operands[0].dimensions
    inside = len(bounds) == len(sizes) and all(
        0 <= axis["start"] <= axis["limit"] <= size for axis, size in zip(bounds, sizes, strict=True)
    )
    return _unless(inside, f"{bounds} is out of range")


def _counts_axes_from_zero(step: Instruction, operands: Sequence[Shape]) -> str | None:
    return _unless(min(step.attributes["dimensions"], default=0) >= 0, "XLA has no negative axes")


def _dot(step: Instruction, operands: Sequence[Shape]) -> str | None:
    numbers = step.attributes["dot_dimension_numbers"]
    left, right = (
        [
            [dict(enumerate(operand.dimensions)).get(axis, side) for axis in numbers.get(key, [])]
            for key in (f"{side}_batch_dimensions", f"{side}_contracting_dimensions")
        ]
        for side, operand in zip(("lhs", "rhs"), operands, strict=True)
    )
    return _one_type(*operands) or _unless(left == right, f"the axes in {numbers} differ in size")


def _indexes(step: Instruction, operands: Sequence[Shape]) -> str | None:
    indices = operands[1:2] if step.opcode == "Scatter" else operands[1:]
    data = (operands[0], *operands[1 + len(indices) :])
    return _one_type(step.shape, *data) or _unless(all(map(_is_integer, indices)), "indices are integers")


def _tuple(step: Instruction, operands: Sequence[Shape]) -> str | None:
    return _unless(step.shape.tuple_shapes == tuple(operands), "its members have other shapes")


def _tuple_element(step: Instruction, operands: Sequence[Shape]) -> str | None:
    member = operands[0].tuple_shapes[step.attributes["tuple_index"]]
    return _unless(member == step.shape, "that member has another shape")


_RULES: dict[str, tuple[Callable[[Instruction, Sequence[Shape]], str | None], ...]] = {
    **dict.fromkeys((*_ARITHMETIC, "Abs", "AllReduce"), (_keeps_type, _keeps_sizes)),
    **dict.fromkeys(_OF_FLOATS, (_keeps_type, _keeps_sizes, _takes_floats)),
    **dict.fromkeys(_OF_BITS, (_keeps_type, _keeps_sizes, _takes_bits)),
    **dict.fromkeys(("AllGather", "Concatenate", "Transpose"), (_keeps_type, _counts_axes_from_zero)),
    **dict.fromkeys(("DynamicSlice", "Gather", "Scatter"), (_indexes,)),
    "Broadcast": (_keeps_type, _broadcast),
    "Compare": (_compare, _keeps_sizes),
    "Constant": (_constant,),
    "Convert": (_keeps_sizes,),
    "Dot": (_dot,),
    "GetTupleElement": (_tuple_element,),
    "Iota": (_counts_axes_from_zero,),
    "Pad": (_keeps_type, _ends_in_scalar),
    "Reduce": (_keeps_type, _ends_in_scalar, _counts_axes_from_zero),
    "Reshape": (_keeps_type, _reshape),
    "Select": (_select, _keeps_sizes),
    "Slice": (_keeps_type, _slice),
    "Tuple": (_tuple,),
}
