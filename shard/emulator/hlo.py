"""Reads the HloModuleProto that the native engine writes, and refuses what XLA would."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from shard.emulator.graph import GraphError, Instruction, Module, PrimitiveType, Shape
from shard.emulator.rules import check_aliases, check_instruction, check_parameter_order, combiner_name
from shard.wire.schema import HloModule, Message

# The fields that each opcode reads. One at its default is not in the bytes, so only this table can tell.
_FIELDS = {
    **dict.fromkeys(("Broadcast", "Concatenate", "Iota", "Reduce", "Transpose"), ("dimensions",)),
    "AllGather": ("dimensions", "replica_groups"),
    "AllReduce": ("replica_groups",),
    "Compare": ("comparison_direction",),
    "CustomCall": ("custom_call_target", "backend_config"),
    "Dot": ("dot_dimension_numbers",),
    "Gather": ("gather_dimension_numbers", "gather_slice_sizes"),
    "GetTupleElement": ("tuple_index",),
    "Pad": ("padding_config",),
    "Parameter": ("parameter_number",),
    "Scatter": ("scatter_dimension_numbers",),
    "Slice": ("slice_dimensions",),
}


def read_hlo(serialized: bytes) -> Module:
    module = HloModule.FromString(serialized)
    called: dict[int, Module] = {}
    for computation in module.computations:
        called[computation.id] = _computation(computation, called)
    entry = called[module.entry_computation_id]
    aliases = tuple(
        (each.output_shape_index[0], each.parameter_number) for each in module.input_output_alias.entries
    )
    check_aliases(aliases, entry.host_program_shape)
    return Module(module.name, entry.instructions, entry.root, aliases)


def _computation(computation: Message, called: Mapping[int, Module]) -> Module:
    steps: list[Instruction] = []
    places: dict[int, int] = {}
    for each in computation.instructions:
        opcode = "Exp" if each.opcode == "exponential" else each.opcode.title().replace("-", "")
        shape = _shape(each.shape)
        attributes = {name: _plain(getattr(each, name)) for name in _FIELDS.get(opcode, ())}
        if "replica_groups" in attributes:
            attributes["replica_groups"] = [list(group.replica_ids) for group in each.replica_groups]
        if not attributes.get("backend_config", True):
            del attributes["backend_config"]
        if opcode == "Constant":
            attributes["constant_value"] = _number(each.literal, shape)
        for number in each.called_computation_ids:
            attributes["to_apply"] = combiner_name(called[number], Shape(shape.element_type))
        step = Instruction(opcode, shape, tuple(places[operand] for operand in each.operand_ids), attributes)
        check_instruction(step, [steps[operand].shape for operand in step.operands])
        places[each.id] = len(steps)
        steps.append(step)
    check_parameter_order(steps)
    return Module(computation.name, steps, places[computation.root_id])


def _shape(shape: Message) -> Shape:
    return Shape(shape.element_type, tuple(shape.dimensions), tuple(map(_shape, shape.tuple_shapes)))


def _number(literal: Message, shape: Shape) -> float:
    content = getattr(literal, f"{PrimitiveType(shape.element_type).name.lower()}s")
    if isinstance(content, bytes):
        content = torch.frombuffer(bytearray(content), dtype=shape.dtype).tolist()
    if len(content) != math.prod(shape.dimensions) or shape.dimensions:
        raise GraphError(f"the emulator has no constant of {shape} with {len(content)} values")
    return content[0]


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, int | str):
        return value
    if hasattr(value, "DESCRIPTOR"):
        return {field.name: _plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    return [_plain(item) for item in value]
