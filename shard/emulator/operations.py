"""What each HLO operation computes on one core, by XLA's rules. Results may be views: never write to one."""

import base64
import math
from collections.abc import Callable

import torch
from torch import Tensor

from shard.emulator.graph import GraphError, Instruction, Value
from shard.emulator.kernels import custom_call

Operation = Callable[..., Value]  # (instruction, *operands)


def dynamic_slice(step: Instruction, operand: Tensor, *starts: Tensor) -> Tensor:
    """Here and in `gather` and `scatter`, an index out of range fails the call, as it does on a device."""
    for axis, (start, size) in enumerate(zip(starts, step.attributes["dynamic_slice_sizes"], strict=True)):
        _check_range(step, start, operand.shape[axis] - size + 1)
        operand = operand.narrow(axis, int(start), size)
    return operand


def gather(step: Instruction, operand: Tensor, indices: Tensor) -> Tensor:
    numbers = step.attributes["gather_dimension_numbers"]
    indexed = numbers["start_index_map"]
    whole = [1 if axis in indexed else size for axis, size in enumerate(operand.shape)]
    if step.attributes["gather_slice_sizes"] != whole or numbers["collapsed_slice_dims"] != sorted(indexed):
        raise GraphError("the emulator gathers only whole slices")
    operand = _to_front(operand, indexed)
    coordinates = _coordinates(step, indices, numbers["index_vector_dim"], operand)
    picked = operand[coordinates]
    return picked.movedim(list(range(coordinates[0].dim(), picked.dim())), numbers.get("offset_dims", []))


def scatter(step: Instruction, operand: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    numbers = step.attributes["scatter_dimension_numbers"]
    indexed, window = numbers["scatter_dims_to_operand_dims"], numbers.get("update_window_dims", [])
    combiner = step.attributes["to_apply"]
    result = operand.clone(memory_format=torch.contiguous_format)
    target = _to_front(result, indexed)
    window_sizes = tuple(updates.shape[axis] for axis in window)
    if combiner not in ("Assign", "Add") or window_sizes != target.shape[len(indexed) :]:
        raise GraphError("the emulator scatters only whole slices, by assigning or adding")
    coordinates = _coordinates(step, indices, numbers["index_vector_dim"], target)
    updates = updates.movedim(window, list(range(updates.dim() - len(window), updates.dim())))
    if updates.shape != coordinates[0].shape + window_sizes:
        raise GraphError(f"Scatter has indices {tuple(indices.shape)} for updates {tuple(updates.shape)}")
    target.index_put_(coordinates, updates, accumulate=combiner == "Add")
    return result


def _coordinates(step: Instruction, indices: Tensor, vector_axis: int, operand: Tensor) -> tuple[Tensor, ...]:
    """One tensor of indices for each of the operand's leading axes."""
    coordinates = (indices.long(),) if vector_axis == indices.dim() else indices.long().unbind(vector_axis)
    for index, size in zip(coordinates, operand.shape, strict=False):
        _check_range(step, index, size)
    return coordinates


def _check_range(step: Instruction, index: Tensor, size: int) -> None:
    """XLA would clamp a read and drop a write. The Neuron runtime stops with this status."""
    least, most = map(int, torch.aminmax(index))
    if least < 0 or most >= size:
        raise RuntimeError(
            f"Failed to execute the model status=1006: {step.opcode} was given the index "
            f"{least if least < 0 else most}, and its range is 0 to {size - 1}"
        )


def _to_front(tensor: Tensor, axes: list[int]) -> Tensor:
    return tensor.movedim(axes, list(range(len(axes))))


def _divide(left: Tensor, right: Tensor) -> Tensor:
    return torch.div(left, right, rounding_mode=None if left.is_floating_point() else "trunc")


ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.bitwise_and,
    "Cos": torch.cos,
    "Divide": _divide,
    "Exp": torch.exp,
    "Log": torch.log,
    "Logistic": torch.sigmoid,
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Multiply": torch.mul,
    "Not": torch.bitwise_not,
    "Or": torch.bitwise_or,
    "Remainder": torch.fmod,
    "Rsqrt": torch.rsqrt,
    "Select": torch.where,
    "Sin": torch.sin,
    "Sqrt": torch.sqrt,
    "Subtract": torch.sub,
    "Tanh": torch.tanh,
}
_COMPARISONS = {
    "EQ": torch.eq,
    "NE": torch.ne,
    "LT": torch.lt,
    "LE": torch.le,
    "GT": torch.gt,
    "GE": torch.ge,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.sum,
    "Maximum": torch.amax,
    "Minimum": torch.amin,
}


def _elementwise(step: Instruction, *operands: Tensor) -> Tensor:
    return ELEMENTWISE[step.opcode](*operands)


def _compare(step: Instruction, left: Tensor, right: Tensor) -> Tensor:
    return _COMPARISONS[step.attributes["comparison_direction"]](left, right)


def _constant(step: Instruction) -> Tensor:
    if "literal" not in step.attributes:
        value = step.attributes["constant_value"]
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    data = bytearray(base64.b64decode(step.attributes["literal"]))
    return torch.frombuffer(data, dtype=step.shape.dtype).reshape(step.shape.dimensions)


def _spread(operand: Tensor, dimensions: list[int], sizes: tuple[int, ...]) -> Tensor:
    """Place the operand's axes at `dimensions` of `sizes`, and repeat it along the others."""
    strides = [0] * len(sizes)
    for axis, size, stride in zip(dimensions, operand.shape, operand.stride(), strict=True):
        strides[axis] = stride if size > 1 else 0
    return operand.as_strided(sizes, strides)


def _broadcast(step: Instruction, operand: Tensor) -> Tensor:
    return _spread(operand, step.attributes["dimensions"], step.shape.dimensions)


def _iota(step: Instruction) -> Tensor:
    (axis,) = step.attributes["dimensions"]
    sizes = step.shape.dimensions
    return _spread(torch.arange(sizes[axis]).to(step.shape.dtype), [axis], sizes)


def _slice(step: Instruction, operand: Tensor) -> Tensor:
    bounds = step.attributes["slice_dimensions"]
    return operand[tuple(slice(axis["start"], axis["limit"], axis["stride"]) for axis in bounds)]


def _pad(step: Instruction, operand: Tensor, filler: Tensor) -> Tensor:
    sizes, inside = [], []
    for size, axis in zip(operand.shape, step.attributes["padding_config"]["dimensions"], strict=True):
        low, stride = axis["edge_padding_low"], axis["interior_padding"] + 1
        end = low + (size - 1) * stride + 1
        sizes.append(end + axis["edge_padding_high"])
        inside.append(slice(low, end, stride))
    padded = filler.expand(sizes).clone()
    padded[tuple(inside)] = operand
    return padded


def _dot(step: Instruction, left: Tensor, right: Tensor) -> Tensor:
    numbers = step.attributes["dot_dimension_numbers"]

    def as_matrices(operand: Tensor, side: str) -> tuple[Tensor, list[int], list[int]]:
        """[batch, free, contracted], and the sizes folded into the first two."""
        batch = numbers.get(f"{side}_batch_dimensions", [])
        contracted = numbers.get(f"{side}_contracting_dimensions", [])
        free = [axis for axis in range(operand.dim()) if axis not in batch + contracted]
        sizes = [[operand.shape[axis] for axis in group] for group in (batch, free, contracted)]
        matrices = operand.permute(batch + free + contracted).reshape([math.prod(group) for group in sizes])
        # NeuronCores accumulate in float32, whatever the operands are.
        return matrices.float() if operand.is_floating_point() else matrices.long(), sizes[0], sizes[1]

    left, batch_sizes, left_sizes = as_matrices(left, "lhs")
    right, _, right_sizes = as_matrices(right, "rhs")
    # With the few rows of a step on its right, bmm is up to twenty times slower.
    product = torch.bmm(left, right.mT) if left.numel() <= right.numel() else torch.bmm(right, left.mT).mT
    return product.reshape(batch_sizes + left_sizes + right_sizes)


def _reduce(step: Instruction, operand: Tensor, initial: Tensor) -> Tensor:
    combiner = step.attributes["to_apply"]
    return ELEMENTWISE[combiner](_REDUCTIONS[combiner](operand, step.attributes["dimensions"]), initial)


def _batch_norm(step: Instruction, operand: Tensor, scale: Tensor, offset: Tensor) -> Value:
    feature = step.attributes["feature_index"]
    others = [axis for axis in range(operand.dim()) if axis != feature]
    variance, mean = torch.var_mean(operand, others, correction=0)

    def per_feature(vector: Tensor) -> Tensor:
        return _spread(vector, [feature], tuple(operand.shape))

    gain = scale * torch.rsqrt(variance + step.attributes["epsilon"])
    return (operand - per_feature(mean)) * per_feature(gain) + per_feature(offset), mean, variance


OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "BatchNormTraining": _batch_norm,
    "Broadcast": _broadcast,
    "Compare": _compare,
    "Concatenate": lambda step, *parts: torch.cat(parts, step.attributes["dimensions"][0]),
    "Constant": _constant,
    "Convert": lambda step, operand: operand.to(step.shape.dtype),
    "CustomCall": custom_call,
    "Dot": _dot,
    "DynamicSlice": dynamic_slice,
    "Gather": gather,
    "GetTupleElement": lambda step, members: members[step.attributes["tuple_index"]],
    "Iota": _iota,
    "Pad": _pad,
    "Reduce": _reduce,
    "Reshape": lambda step, operand: operand.reshape(step.shape.dimensions),
    "Scatter": scatter,
    "Slice": _slice,
    "Transpose": lambda step, operand: operand.permute(step.attributes["dimensions"]),
    "Tuple": lambda step, *members: members,
}
