"""The cost model: what a graph asks of a NeuronCore, counted from its instructions, and how long that takes.

The counts are exact for the graph as it is written. The times are estimates, since none was measured by us.
`tests/benchmarks/cost_model.py` fits the constants to AWS's published figures, and docs/performance.md has
their error.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# AWS's figures for a NeuronCore-v2.
BANDWIDTH = 410e9  # bytes a second, of device memory
_TILE, _TENSOR_HZ = 128, 2.8e9  # the tensor engine multiplies a square tile by one vector a cycle
_LEAST_CYCLES = 64  # for a tile, which takes that long to load
_ELEMENTS = 128 * (1.12e9 + 1.4e9)  # a second, on the vector and scalar engines together
_ON_CHIP = 24 << 20  # bytes. A larger result goes to device memory and back
_MAXIMA_A_PASS = 8

# Assumed.
_LAUNCH = 0.15e-3  # seconds, to start a graph and wait for it
_GATHER_PASSES = 3  # what is gathered is read, written and read again
_TO_HOST = 4e9  # bytes a second

_BYTES = {"pred": 1, "s8": 1, "bf16": 2, "f16": 2, "f32": 4, "s32": 4, "u32": 4}
_VIEWS = {"reshape", "transpose", "slice", "dynamic-slice", "broadcast", "get-tuple-element"}

Instruction = Mapping[str, Any]  # the fields of an HloInstructionProto


class Fitted(NamedTuple):
    efficiency: float = 0.96  # of memory and of the engines
    latency: float = 80e-6  # seconds, of a collective
    link: float = 18e9  # bytes a second that a core sends in a collective


class Work(NamedTuple):
    """Of one core, in one call."""

    read: float = 0  # bytes of weights and states, where they lie
    gathered: float = 0  # bytes, through an index
    written: float = 0  # bytes
    spilled: float = 0  # bytes
    flops: float = 0
    cycles: float = 0  # of the tensor engine, whose tiles may be part empty
    elements: float = 0  # of all other arithmetic
    collectives: float = 0
    sent: float = 0  # bytes
    returned: float = 0  # bytes that the host reads, from all cores

    @property
    def moved(self) -> float:
        """The bytes of weights and cache that the graph names."""
        return self.read + self.gathered + self.written

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work(*(own + times * more for own, more in zip(self, other, strict=True)))

    def seconds(self, fitted: Fitted = Fitted()) -> float:  # noqa: B008
        """Memory, the busier engine and the collectives, one after another. Overlap fitted steps worse."""
        memory = (self.moved + (_GATHER_PASSES - 1) * self.gathered + self.spilled) / BANDWIDTH
        engines = max(self.cycles / _TENSOR_HZ, self.elements / _ELEMENTS)
        exchanges = self.collectives * fitted.latency + self.sent / fitted.link
        return _LAUNCH + (memory + engines) / fitted.efficiency + exchanges + self.returned / _TO_HOST


def product(batch: int, left: int, summed: int, right: int, itemsize: int) -> Work:
    """Of [left, summed] and [summed, right]. Either side can be the one that is cut into tiles."""
    cycles = min(math.ceil(a / _TILE) * max(b, _LEAST_CYCLES) for a, b in ((left, right), (right, left)))
    result = batch * left * right * itemsize
    return Work(
        flops=2 * batch * left * summed * right,
        cycles=batch * math.ceil(summed / _TILE) * cycles * (4 if itemsize == 4 else 1),
        spilled=2 * result * (result > _ON_CHIP),
    )


def exchange(size: float, cores: int, is_sum: bool = True) -> Work:
    """Around a ring, a sum sends each share twice."""
    return Work(collectives=1, sent=size * (1 - 1 / cores) * (1 + is_sum)) if cores > 1 else Work()


def count(instructions: Sequence[Instruction]) -> Work:
    """Of all that the last one needs. Views and casts are free, as a transfer or a neighbour does them."""
    by_id, needed = {each["id"]: each for each in instructions}, {instructions[-1]["id"]}
    for each in reversed(instructions):
        needed.update(each["operand_ids"] if each["id"] in needed else ())
    total: Counter[str] = Counter()
    stored: dict[int, tuple[int, int]] = {}  # values in device memory: the bytes of an element, and how many
    for each in (each for each in instructions if each["id"] in needed):
        opcode, operands = each["opcode"], [by_id[number] for number in each["operand_ids"]]
        source = stored.get(operands[0]["id"]) if operands else None
        if opcode == "parameter":
            stored[each["id"]] = _itemsize(each), _elements(each)
        elif opcode in _VIEWS or opcode == "convert" or "StaticRing" in each.get("custom_call_target", ""):
            if source:
                stored[each["id"]] = source[0], min(source[1], _elements(each))
        elif source and opcode == "gather":
            total["gathered"] += source[0] * _elements(each)
        elif source and opcode in ("scatter", "dynamic-update-slice"):
            total["written"] += source[0] * _elements(operands[2 if opcode == "scatter" else 1])
            stored[each["id"]] = source
        elif opcode not in ("constant", "iota", "tuple"):
            total["read"] += sum(math.prod(stored[one["id"]]) for one in operands if one["id"] in stored)
            total.update({name: some for name, some in _arithmetic(each, operands)._asdict().items() if some})
    return Work(**total)


def _arithmetic(step: Instruction, operands: Sequence[Instruction]) -> Work:
    opcode, target, first = step["opcode"], step.get("custom_call_target", ""), operands[0]
    if opcode == "dot":
        batch, summed = (
            math.prod(
                first["shape"]["dimensions"][axis] for axis in step["dot_dimension_numbers"].get(key, ())
            )
            for key in ("lhs_batch_dimensions", "lhs_contracting_dimensions")
        )
        left, right = (_elements(side) // (batch * summed) for side in operands)
        return product(batch, left, summed, right, _itemsize(first))
    if opcode in ("all-reduce", "all-gather"):
        cores = len(step["replica_groups"][0]["replica_ids"])
        return exchange(_elements(step) * _itemsize(step), cores, opcode == "all-reduce")
    if "TopK" in target:
        return Work(elements=_elements(first) * math.ceil(int(step["backend_config"]) / _MAXIMA_A_PASS))
    if step["shape"]["element_type"] == "pred":  # a mask rides on what it masks
        return Work()
    return Work(elements=_elements(first if opcode == "reduce" else step))


def _elements(step: Instruction) -> int:
    return int(math.prod(step["shape"].get("dimensions", ())))


def _itemsize(step: Instruction) -> int:
    return _BYTES[step["shape"]["element_type"]]
