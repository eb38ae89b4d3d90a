"""Runs a graph on all cores in lock step, one instruction at a time, so that collectives need no threads."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shard.emulator.graph import GraphError, Instruction, Module, Shape, Value
from shard.emulator.hardware import DIFFERENCES
from shard.emulator.operations import ELEMENTWISE, OPERATIONS, Operation

_COLLECTIVES = ("AllReduce", "AllGather")


class Program:
    def __init__(self, module: Module, cores: int) -> None:
        self._module = module
        self._cores = cores
        self._operations = OPERATIONS if module.is_stock else OPERATIONS | DIFFERENCES
        self._fixed: dict[int, list[Value]] = {}  # values that depend on no parameter, computed once
        self._schedule: list[int] = []
        self._last_reader: dict[int, int] = {}
        for index, step in enumerate(module.instructions):
            if step.opcode not in (*OPERATIONS, *_COLLECTIVES, "Parameter"):
                raise GraphError(f"the emulator has no operation {step.opcode}")
            if step.opcode in OPERATIONS and all(operand in self._fixed for operand in step.operands):
                operands = [self._fixed[operand][:1] for operand in step.operands]
                self._fixed[index] = _evaluate(self._operations, step, operands, 1) * cores
            else:
                self._schedule.append(index)
                self._last_reader.update(dict.fromkeys(step.operands, index))
        self._last_reader.pop(module.root, None)

    @torch.inference_mode()
    def run(self, parameters: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        """From each parameter's tensor on each core, to each output's tensor on each core."""
        values = dict(self._fixed)
        for index in self._schedule:
            step = self._module.instructions[index]
            if step.opcode == "Parameter":
                shards = parameters[step.attributes["parameter_number"]]
                values[index] = [shard.view(step.shape.dimensions) for shard in shards]
            else:
                operands = [values[operand] for operand in step.operands]
                values[index] = _evaluate(self._operations, step, operands, self._cores)
            for operand in step.operands:
                if self._last_reader.get(operand) == index:
                    values.pop(operand, None)
        per_core = [value if isinstance(value, tuple) else (value,) for value in values[self._module.root]]
        return [list(output) for output in zip(*per_core, strict=True)]


def _evaluate(
    operations: Mapping[str, Operation], step: Instruction, operands: list[list[Value]], cores: int
) -> list[Value]:
    results: Sequence[Value]
    if step.opcode in _COLLECTIVES:
        results = _collective(step, [shard for shard in operands[0] if isinstance(shard, Tensor)])
    else:
        operation = operations[step.opcode]
        results = [operation(step, *[operand[core] for operand in operands]) for core in range(cores)]
    return [_as_declared(step, result) for result in results]


def _collective(step: Instruction, shards: list[Tensor]) -> list[Tensor]:
    groups = step.attributes["replica_groups"]
    if sorted(core for group in groups for core in group) != list(range(len(shards))):
        raise GraphError(f"{step.opcode} over the groups {groups} was loaded on {len(shards)} cores")
    results = list(shards)
    for group in groups:
        members = [shards[core] for core in group]
        if step.opcode == "AllGather":
            combined = torch.cat(members, step.attributes["dimensions"][0])
        else:
            combined = functools.reduce(ELEMENTWISE[step.attributes["to_apply"]], members)
        for core in group:
            results[core] = combined
    return results


def _as_declared(step: Instruction, result: Value) -> Value:
    if isinstance(result, Tensor):
        return _rounded(step, result, step.shape)
    return tuple(_rounded(step, *member) for member in zip(result, step.shape.tuple_shapes, strict=True))


def _rounded(step: Instruction, result: Tensor, shape: Shape) -> Tensor:
    if result.shape != shape.dimensions:
        raise GraphError(
            f"{step.opcode} declares the shape {shape.dimensions} and gives {tuple(result.shape)}"
        )
    return result if result.dtype == shape.dtype else result.to(shape.dtype)
