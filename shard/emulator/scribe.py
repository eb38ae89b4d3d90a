"""The graph builder that the library knows as torch_neuronx.pyhlo: `f32[2, 3].Add(a, b)` records an Add."""

import base64
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from shard.emulator.graph import GraphError, Instruction, Module, PrimitiveType, Shape

# The graphs being written, innermost last. A reducer's body uses dtypes from the graph around it,
# so a shape cannot belong to one scribe.
_open: list["HloScribe"] = []


class HloShape:
    """A type, or, once an instruction has produced it, a value of that type."""

    def __init__(self, shape: Shape, index: int | None = None) -> None:
        self.shape_proto = shape
        self.sizes = shape.dimensions
        self.index = index

    @property
    def scribe(self) -> "HloScribe":
        return _open[-1]

    @property
    def dtype(self) -> "HloShape":
        return _scalar_type(self.shape_proto.element_type)

    def __getitem__(self, sizes: int | Iterable[int]) -> "HloShape":
        dimensions = tuple(map(int, sizes)) if isinstance(sizes, Iterable) else (int(sizes),)
        return HloShape(Shape(self.shape_proto.element_type, dimensions))

    def __getattr__(self, opcode: str) -> Callable[..., "HloShape"]:
        if not opcode[0].isupper():
            raise AttributeError(opcode)
        return functools.partial(self._record, opcode)

    def get_tuple_element(self, index: int) -> "HloShape":
        return HloShape(self.shape_proto.tuple_shapes[index])

    def set_alias_to(self, parameter: "HloShape", must: bool = False) -> None:
        """Nothing to record: the library also hands the runtime one buffer for both."""

    def _record(self, opcode: str, *operands: "HloShape", **attributes: Any) -> "HloShape":
        indices = tuple(operand.index for operand in operands if operand.index is not None)
        if len(indices) != len(operands):
            raise GraphError(f"an operand of {opcode} is a type, not a value")
        plain = {name: _ENCODERS.get(name, _plain)(value) for name, value in attributes.items()}
        instructions = self.scribe.instructions
        instructions.append(Instruction(opcode, self.shape_proto, indices, plain))
        return HloShape(self.shape_proto, len(instructions) - 1)


class Traced(NamedTuple):
    module_proto: Module


class HloScribe:
    def __init__(self, serializer: object = None) -> None:
        self.instructions: list[Instruction] = []

    def __call__(self, write: Callable[["HloScribe"], HloShape]) -> Traced:
        self.instructions = []
        _open.append(self)
        try:
            root = write(self).index
        finally:
            _open.pop()
        if root is None:
            raise GraphError(f"{write.__name__} returns a type, not a value")
        return Traced(Module(write.__name__, self.instructions, root))

    def __getattr__(self, dtype: str) -> HloShape:
        if dtype.upper() not in PrimitiveType.__members__:
            raise AttributeError(dtype)
        return _scalar_type(PrimitiveType[dtype.upper()].value)

    def tuple(self, *members: HloShape) -> HloShape:
        return HloShape(Shape(PrimitiveType.TUPLE.value, (), (*(member.shape_proto for member in members),)))


@functools.cache  # the library compares dtypes and uses them as keys
def _scalar_type(element_type: int) -> HloShape:
    return HloShape(Shape(element_type))


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def _literal_bytes(literal: dict[str, Any]) -> str:
    (data,) = (value for key, value in literal.items() if key != "shape")
    return base64.b64encode(data if isinstance(data, bytes) else np.asarray(data).tobytes()).decode()


def _combiner_name(write: Callable[[HloScribe], HloShape]) -> str:
    """Every `to_apply` that the library writes is one operation on two parameters, or takes the second."""
    module = HloScribe()(write).module_proto
    root = module.instructions[module.root]
    if root.attributes == {"parameter_number": 1}:
        return "Assign"
    if len(module.instructions) != 3 or sorted(root.operands) != [0, 1]:
        raise GraphError(f"the emulator has no combiner like {write.__name__}")
    return root.opcode


_ENCODERS: dict[str, Callable[[Any], str]] = {"literal": _literal_bytes, "to_apply": _combiner_name}
