"""Plain HLO that computes the same as each of Neuron's custom calls, which XLA lacks."""

import math

from shard.emulator.graph import PrimitiveType, Shape
from shard.emulator.hlo import read_hlo
from shard.wire.schema import HloModule


def plain_calls(serialized):
    """For each custom call of a module, by name: the name and text of a computation to call instead."""
    steps = read_hlo(serialized).instructions
    names = [each.name for each in HloModule.FromString(serialized).computations[-1].instructions]
    calls = {}
    for name, step in zip(names, steps, strict=True):
        if step.opcode == "CustomCall":
            printer = _Printer(f"plain_{len(calls)}")
            operands = [printer.emit(steps[at].shape, "parameter", n) for n, at in enumerate(step.operands)]
            plain = getattr(printer, step.attributes["custom_call_target"])  # a new one needs a method below
            plain(step.shape, step.attributes.get("backend_config"), *operands)
            calls[name] = printer.name, printer.text()
    return calls


def _braces(value):
    return "{" + ",".join(map(_braces, value)) + "}" if isinstance(value, list) else str(value)


class _Printer:
    def __init__(self, name):
        self.name, self.lines, self.combiners, self._shapes = name, [], [], {}

    def text(self):
        return "\n".join(
            [*self.combiners, f"{self.name} {{", *self.lines[:-1], f"ROOT {self.lines[-1]}", "}"]
        )

    def emit(self, shape, opcode, *operands, **fields):
        name = f"v{len(self.lines)}"
        attributes = "".join(f", {key}={_braces(value)}" for key, value in fields.items())
        self.lines.append(f"{name} = {shape} {opcode}({', '.join(map(str, operands))}){attributes}")
        self._shapes[name] = shape
        return name

    def _adder(self):
        body = "old = f32[] parameter(0)\nnew = f32[] parameter(1)\nROOT both = f32[] add(old, new)"
        self.combiners.append(f"{self.name}_add {{\n{body}\n}}")
        return f"{self.name}_add"

    def _number(self, number):
        return self.emit("f32[]", "constant", number)

    def _in_float32(self, value):
        """The value, and a function that emits an elementwise operation of its sizes on values or numbers."""
        shape = Shape(PrimitiveType.F32, self._shapes[value].dimensions)

        def full(operand):
            is_value = isinstance(operand, str)
            return (
                operand if is_value else self.emit(shape, "broadcast", self._number(operand), dimensions=[])
            )

        return self.emit(shape, "convert", value), lambda op, *parts: self.emit(shape, op, *map(full, parts))

    def AwsNeuronTransferWithStaticRing(self, shape, config, value):
        return self.emit(shape, "copy", value)

    def AwsNeuronGelu(self, shape, config, value):
        x, do = self._in_float32(value)
        gate = do("add", 1, do("erf", do("multiply", 0.5**0.5, x)))
        return self.emit(shape, "convert", do("multiply", do("multiply", 0.5, x), gate))

    def AwsNeuronGeluApprxTanh(self, shape, config, value):
        x, do = self._in_float32(value)
        cubic = do("add", x, do("multiply", 0.044715, do("multiply", x, do("multiply", x, x))))
        gate = do("add", 1, do("tanh", do("multiply", math.sqrt(2 / math.pi), cubic)))
        return self.emit(shape, "convert", do("multiply", do("multiply", 0.5, x), gate))

    def AwsNeuronRmsNorm(self, shape, config, value, weight, epsilon):
        x, do = self._in_float32(value)
        wide, axis = self._shapes[x], int(config)
        others = [other for other in range(len(shape.dimensions)) if other != axis]
        reduced = Shape(PrimitiveType.F32, tuple(shape.dimensions[other] for other in others))
        add = self._adder()
        total = self.emit(
            reduced, "reduce", do("multiply", x, x), self._number(0), dimensions=[axis], to_apply=add
        )
        mean = do("divide", self.emit(wide, "broadcast", total, dimensions=others), shape.dimensions[axis])
        scale = do("rsqrt", do("add", mean, self.emit(wide, "broadcast", epsilon, dimensions=[])))
        gain = self.emit(wide, "broadcast", self._in_float32(weight)[0], dimensions=[axis])
        return self.emit(shape, "convert", do("multiply", do("multiply", x, scale), gain))

    def AwsNeuronTopK(self, shape, config, value):
        best, indices = shape.tuple_shapes
        signed = Shape(PrimitiveType.S32, indices.dimensions)
        pair = self.emit(f"({best}, {signed})", "topk", value, k=int(config), largest="true")
        members = [
            self.emit(part, "get-tuple-element", pair, index=at) for at, part in enumerate((best, signed))
        ]
        return self.emit(shape, "tuple", members[0], self.emit(indices, "convert", members[1]))
