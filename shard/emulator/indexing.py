"""Operations that take indices at run time. One out of range fails the call, as it does on a device."""

import torch
from torch import Tensor

from shard.emulator.graph import GraphError, Instruction


def dynamic_slice(step: Instruction, operand: Tensor, *starts: Tensor) -> Tensor:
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
