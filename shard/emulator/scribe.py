"""The graph builder that the SDK calls torch_neuronx.pyhlo: `f32[2, 3].Add(a, b)` records an Add."""

import base64
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from shard.emulator.graph import GraphError, Instruction, Module, PrimitiveType, Shape
from shard.emulator.rules import check_aliases, check_instruction, check_parameter_order, combiner_name

# The graphs being written, innermost last. A reducer's body uses dtypes from the graph around it,
# so a shape cannot belong to one scribe.
_open: list["HloScribe"] = []

_Alias = tuple[int | None, int]  # the index of an instruction, and the number of the parameter it overwrites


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
        """Declare that this output overwrites a parameter."""
        source = None if parameter.index is None else self.scribe.instructions[parameter.index]
        if source is None or source.opcode != "Parameter":
            raise GraphError("an output can alias only a parameter")
        self.scribe.aliased.append((self.index, source.attributes["parameter_number"]))

    def _record(self, opcode: str, *operands: "HloShape", **attributes: Any) -> "HloShape":
        indices = tuple(operand.index for operand in operands if operand.index is not None)
        if len(indices) != len(operands):
            raise GraphError(f"an operand of {opcode} is a type, not a value")
        if "constant_value" in attributes and self.scribe.serializer is None:
            raise GraphError("a constant needs a builder that was given serialize_torch")
        if not isinstance(attributes.get("backend_config", b""), bytes):
            raise GraphError("protobuf takes backend_config as bytes")
        if "to_apply" in attributes:
            body = HloScribe()(attributes["to_apply"]).module_proto
            attributes["to_apply"] = combiner_name(body, self.dtype.shape_proto)
        if "literal" in attributes:
            attributes["literal"] = _literal_bytes(attributes["literal"])
        step = Instruction(opcode, self.shape_proto, indices, _plain(attributes))
        check_instruction(step, [operand.shape_proto for operand in operands])
        instructions = self.scribe.instructions
        instructions.append(step)
        return HloShape(self.shape_proto, len(instructions) - 1)


class Traced(NamedTuple):
    module_proto: Module


class HloScribe:
    def __init__(self, serializer: object = None) -> None:
        self.serializer = serializer
        self.instructions: list[Instruction] = []
        self.aliased: list[_Alias] = []

    def __call__(self, write: Callable[["HloScribe"], HloShape]) -> Traced:
        self.instructions, self.aliased = [], []
        _open.append(self)
        try:
            root = write(self).index
        finally:
            _open.pop()
        if root is None:
            raise GraphError(f"{write.__name__} returns a type, not a value")
        check_parameter_order(self.instructions)
        aliases = _number_aliases(self.aliased, self.instructions[root], root)
        is_stock = write.__module__.partition(".")[0] == "transformers_neuronx"
        module = Module(write.__name__, self.instructions, root, None if is_stock else aliases)
        check_aliases(aliases, module.host_program_shape)
        return Traced(module)

    def __getattr__(self, dtype: str) -> HloShape:
        if dtype.upper() not in PrimitiveType.__members__:
            raise AttributeError(dtype)
        return _scalar_type(PrimitiveType[dtype.upper()].value)

    def tuple(self, *members: HloShape) -> HloShape:
        return HloShape(Shape(PrimitiveType.TUPLE.value, (), (*(member.shape_proto for member in members),)))


def _number_aliases(aliased: list[_Alias], root: Instruction, root_index: int) -> tuple[tuple[int, int], ...]:
    outputs = root.operands if root.opcode == "Tuple" else (root_index,)
    aliases = []
    for index, parameter in aliased:
        if index not in outputs:
            raise GraphError(f"the value that aliases parameter {parameter} is not an output")
        aliases.append((outputs.index(index), parameter))
    return tuple(aliases)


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
