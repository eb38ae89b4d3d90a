"""Operations that take indices at run time. As in XLA, a read out of range is clamped and a write dropped."""

import torch
from torch import Tensor

from shard.emulator.graph import GraphError, Instruction


def dynamic_slice(step: Instruction, operand: Tensor, *starts: Tensor) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, step.attributes["dynamic_slice_sizes"], strict=True)):
        operand = operand.narrow(axis, max(0, min(int(start), operand.shape[axis] - size)), size)
    return operand


def gather(step: Instruction, operand: Tensor, indices: Tensor) -> Tensor:
    numbers = step.attributes["gather_dimension_numbers"]
    indexed = numbers["start_index_map"]
    whole = [1 if axis in indexed else size for axis, size in enumerate(operand.shape)]
    if step.attributes["gather_slice_sizes"] != whole or numbers["collapsed_slice_dims"] != sorted(indexed):
        raise GraphError("the emulator gathers only whole slices")
    coordinates = _coordinates(indices, numbers["index_vector_dim"])
    operand = _to_front(operand, indexed)
    picked = operand[tuple(index.clamp(0, operand.shape[axis] - 1) for axis, index in enumerate(coordinates))]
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
    coordinates = _coordinates(indices, numbers["index_vector_dim"])
    inside = torch.stack(
        [(index >= 0) & (index < target.shape[axis]) for axis, index in enumerate(coordinates)]
    )
    kept = inside.all(0)
    updates = updates.movedim(window, list(range(updates.dim() - len(window), updates.dim())))
    target.index_put_(
        tuple(index[kept] for index in coordinates), updates[kept], accumulate=combiner == "Add"
    )
    return result


def _coordinates(indices: Tensor, vector_axis: int) -> tuple[Tensor, ...]:
    """One tensor of indices for each indexed axis."""
    return (indices.long(),) if vector_axis == indices.dim() else indices.long().unbind(vector_axis)


def _to_front(tensor: Tensor, axes: list[int]) -> Tensor:
    return tensor.movedim(axes, list(range(len(axes))))
