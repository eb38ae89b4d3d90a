"""Writes a graph as XLA's HloModuleProto, which is what neuronx-cc reads."""

import itertools
import re
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shard.wire.schema import HloModule

Fields = dict[str, Any]  # of a message in proto/hlo.proto


class Node(NamedTuple):
    id: int
    shape: Fields


class Scribe:
    """Records instructions. Types go by XLA's names, such as "bf16", and opcodes by those of its builder."""

    def __init__(self, ids: "itertools.count[int] | None" = None) -> None:
        self._ids = ids or itertools.count(1)  # unique among all of a module's computations
        self._instructions: list[Fields] = []
        self._parameters: list[Node] = []
        self._combiners: dict[tuple[str | None, str], Fields] = {}
        self._aliases: dict[int, int] = {}  # from a node's id to the number of the parameter it overwrites

    def emit(self, opcode: str, dtype: str, sizes: Sequence[int], *operands: Node, **fields: object) -> Node:
        return self._record(opcode, _shape(dtype, sizes), operands, fields)

    def emit_tuple(
        self, opcode: str, members: Sequence[tuple[str, Sequence[int]]], *operands: Node, **fields: object
    ) -> Node:
        shape = {"element_type": "tuple", "tuple_shapes": [_shape(*member) for member in members]}
        return self._record(opcode, shape, operands, fields)

    def parameter(self, dtype: str, sizes: Sequence[int]) -> Node:
        self._parameters.append(self.emit("Parameter", dtype, sizes, parameter_number=len(self._parameters)))
        return self._parameters[-1]

    def constant(self, number: float, dtype: str) -> Node:
        content = _half(number, dtype) if dtype in ("f16", "bf16") else [number]
        return self.emit("Constant", dtype, (), literal={"shape": _shape(dtype, ()), f"{dtype}s": content})

    def combiner(self, opcode: str | None, dtype: str) -> list[int]:
        """The `called_computation_ids` of a reduction or a scatter. With no opcode, the new value wins."""
        if (opcode, dtype) not in self._combiners:
            body = Scribe(self._ids)
            old, new = body.parameter(dtype, ()), body.parameter(dtype, ())
            root = body.emit(opcode, dtype, (), old, new) if opcode else new
            self._combiners[opcode, dtype] = body._computation(opcode or "Assign", root)
        return [self._combiners[opcode, dtype]["id"]]

    def alias(self, output: Node, parameter: Node) -> None:
        self._aliases[output.id] = self._parameters.index(parameter)

    def rooted(self, outputs: Sequence[Node]) -> list[Fields]:
        """All the instructions, which now end with the tuple of these outputs."""
        shape = {"element_type": "tuple", "tuple_shapes": [output.shape for output in outputs]}
        self._record("Tuple", shape, outputs, {})
        return self._instructions

    def finish(self, name: str, outputs: Sequence[Node]) -> bytes:
        """The module, whose result is a tuple."""
        root = self.rooted(outputs)[-1]
        entry = self._computation(name, Node(root["id"], root["shape"]))
        aliases = [
            {"output_shape_index": [number], "parameter_number": self._aliases[output.id], "kind": "MUST"}
            for number, output in enumerate(outputs)
            if output.id in self._aliases
        ]
        module = HloModule(
            name=name,
            id=entry["id"],
            entry_computation_name=entry["name"],
            entry_computation_id=entry["id"],
            computations=[*self._combiners.values(), entry],
            host_program_shape=entry["program_shape"],
            input_output_alias={"entries": aliases} if aliases else None,
        )
        return bytes(module.SerializeToString())

    def _record(self, opcode: str, shape: Fields, operands: Sequence[Node], fields: Fields) -> Node:
        node, spelt = Node(next(self._ids), shape), _spelt(opcode)
        heading = {"id": node.id, "name": f"{spelt}.{node.id}", "opcode": spelt, "shape": shape}
        self._instructions.append({**heading, "operand_ids": [each.id for each in operands], **fields})
        return node

    def _computation(self, name: str, root: Node) -> Fields:
        number = next(self._ids)
        return {
            "name": f"{name}.{number}",
            "id": number,
            "instructions": self._instructions,
            "root_id": root.id,
            "program_shape": {
                "parameters": [parameter.shape for parameter in self._parameters],
                "parameter_names": [f"p{at}" for at in range(len(self._parameters))],
                "result": root.shape,
            },
        }


def _half(number: float, dtype: str) -> bytes:
    """Rounded to the nearest, and a tie to even. The launcher writes graphs too, and has no torch."""
    if dtype == "f16":
        with np.errstate(over="ignore"):
            return np.float16(number).tobytes()
    (bits,) = struct.unpack("<I", struct.pack("<f", number))
    return struct.pack("<H", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _shape(dtype: str, sizes: Sequence[int]) -> Fields:
    """Row-major, as the host's tensors are."""
    return {
        "element_type": dtype,
        "dimensions": list(sizes),
        "is_dynamic_dimension": [False] * len(sizes),
        "layout": {"minor_to_major": list(reversed(range(len(sizes))))},
    }


@cache
def _spelt(opcode: str) -> str:
    """As in HLO's text, where AllReduce is all-reduce."""
    return "exponential" if opcode == "Exp" else re.sub(r"\B(?=[A-Z])", "-", opcode).lower()
