"""An HLO module as plain records. Fields that the library reads keep the names of XLA's protobufs."""

import enum
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class PrimitiveType(enum.IntEnum):
    PRED = 1
    S8 = 2
    S16 = 3
    S32 = 4
    S64 = 5
    U8 = 6
    U16 = 7
    U32 = 8
    U64 = 9
    F16 = 10
    F32 = 11
    F64 = 12
    TUPLE = 13
    BF16 = 16
    F8E4M3FN = 20

    @classmethod
    def Name(cls, number: int) -> str:
        return cls(number).name


# Wide unsigned types are held in signed tensors, as in the library's own buffers.
TORCH_DTYPES: dict[int, torch.dtype] = {
    PrimitiveType.PRED: torch.bool,
    PrimitiveType.S8: torch.int8,
    PrimitiveType.S16: torch.int16,
    PrimitiveType.S32: torch.int32,
    PrimitiveType.S64: torch.int64,
    PrimitiveType.U8: torch.uint8,
    PrimitiveType.U16: torch.int16,
    PrimitiveType.U32: torch.int32,
    PrimitiveType.U64: torch.int64,
    PrimitiveType.F16: torch.float16,
    PrimitiveType.F32: torch.float32,
    PrimitiveType.F64: torch.float64,
    PrimitiveType.BF16: torch.bfloat16,
    PrimitiveType.F8E4M3FN: torch.float8_e4m3fn,
}

Value = torch.Tensor | tuple[torch.Tensor, ...]


class GraphError(RuntimeError):
    """A graph contradicts itself, or uses something that the emulator lacks."""


class Shape(NamedTuple):
    element_type: int
    dimensions: tuple[int, ...] = ()
    tuple_shapes: tuple["Shape", ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.element_type]

    def __str__(self) -> str:
        """As XLA prints it: f32[2,3]."""
        if self.element_type == PrimitiveType.TUPLE:
            return f"({', '.join(map(str, self.tuple_shapes))})"
        return f"{PrimitiveType(self.element_type).name.lower()}[{','.join(map(str, self.dimensions))}]"

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Shape":
        element_type, dimensions, members = fields
        return cls(element_type, tuple(dimensions), tuple(map(cls.from_json, members)))


class Instruction(NamedTuple):
    opcode: str
    shape: Shape
    operands: tuple[int, ...]  # indices of earlier instructions
    attributes: dict[str, Any]  # JSON values


class ProgramShape(NamedTuple):
    parameters: list[Shape]
    result: Shape

    @property
    def outputs(self) -> tuple[Shape, ...]:
        return self.result.tuple_shapes or (self.result,)


@dataclass(frozen=True)
class Module:
    name: str
    instructions: list[Instruction]
    root: int
    # (output, parameter) for each output that overwrites a parameter. None marks a stock graph of the
    # library: artifacts find those by a hash of bytes that have no aliases in them.
    aliases: tuple[tuple[int, int], ...] | None = None

    @property
    def is_stock(self) -> bool:
        return self.aliases is None

    @property
    def host_program_shape(self) -> ProgramShape:
        parameters = {
            step.attributes["parameter_number"]: step.shape
            for step in self.instructions
            if step.opcode == "Parameter"
        }
        return ProgramShape(
            [parameters[number] for number in sorted(parameters)], self.instructions[self.root].shape
        )

    def SerializeToString(self) -> bytes:
        """Equal graphs give equal bytes: the library names each NEFF after their hash."""
        aliases = [] if self.is_stock else [self.aliases]
        return json.dumps([self.name, self.instructions, self.root, *aliases], sort_keys=True).encode()

    @classmethod
    def parse(cls, serialized: bytes) -> "Module":
        name, steps, root, *aliases = json.loads(serialized)
        instructions = [
            Instruction(opcode, Shape.from_json(shape), tuple(operands), attributes)
            for opcode, shape, operands, attributes in steps
        ]
        return cls(name, instructions, root, tuple(map(tuple, aliases[0])) if aliases else None)
