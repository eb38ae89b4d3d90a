"""Prints a graph as XLA's HLO text. Neuron's custom calls become plain HLO that computes the same."""

import math

from shard.emulator.graph import PrimitiveType, Shape

_OPCODES = {
    "AllGather": "all-gather",
    "AllReduce": "all-reduce",
    "Cos": "cosine",
    "DynamicSlice": "dynamic-slice",
    "Exp": "exponential",
    "GetTupleElement": "get-tuple-element",
    "Sin": "sine",
}
_FIELDS = {
    "comparison_direction": "direction",
    "gather_slice_sizes": "slice_sizes",
    "tuple_index": "index",
    "lhs_batch_dimensions": "lhs_batch_dims",
    "rhs_batch_dimensions": "rhs_batch_dims",
    "lhs_contracting_dimensions": "lhs_contracting_dims",
    "rhs_contracting_dimensions": "rhs_contracting_dims",
}


def hlo_text(module):
    printer = _Printer()
    names = []
    for step in module.instructions:
        operands = [names[index] for index in step.operands]
        names.append(printer.instruction(step, operands))
    lines = [f"ROOT {line}" if line.startswith(f"{names[module.root]} ") else line for line in printer.lines]
    is_tuple = module.host_program_shape.result.tuple_shapes
    aliases = ", ".join(
        f"{{{output if is_tuple else ''}}}: ({parameter}, {{}}, must-alias)"
        for output, parameter in module.aliases or ()
    )
    header = "HloModule graph" + (f", input_output_alias={{ {aliases} }}" if aliases else "")
    return "\n".join([header, *printer.combiners.values(), "ENTRY main {", *lines, "}"])


def _braces(value):
    return "{" + ",".join(map(_braces, value)) + "}" if isinstance(value, list) else str(value)


class _Printer:
    def __init__(self):
        self.lines, self.combiners, self._shapes = [], {}, {}

    def emit(self, shape, opcode, *operands, **fields):
        name = f"v{len(self.lines)}"
        attributes = "".join(f", {key}={_braces(value)}" for key, value in fields.items())
        self.lines.append(f"{name} = {shape} {opcode}({', '.join(map(str, operands))}){attributes}")
        self._shapes[name] = shape
        return name

    def instruction(self, step, operands):
        fields = dict(step.attributes)
        if step.opcode == "CustomCall":
            plain = getattr(self, fields["custom_call_target"])  # a new custom call needs a method below
            return plain(step.shape, fields.get("backend_config"), *operands)
        if step.opcode == "Parameter":
            operands = [fields.pop("parameter_number")]
        elif step.opcode == "Constant":
            operands = [str(fields.pop("constant_value")).lower()]
        elif step.opcode == "Iota":
            (fields["iota_dimension"],) = fields.pop("dimensions")
        elif step.opcode == "Slice":
            bounds = fields.pop("slice_dimensions")
            fields["slice"] = ["[{start}:{limit}:{stride}]".format(**axis) for axis in bounds]
        elif step.opcode == "Pad":
            edges = fields.pop("padding_config")["dimensions"]
            form = "{edge_padding_low}_{edge_padding_high}_{interior_padding}"
            fields["padding"] = "x".join(form.format(**axis) for axis in edges)
        if "to_apply" in fields:
            fields["to_apply"] = self._combiner(fields["to_apply"], step.shape)
        for key in [key for key in fields if key.endswith("_dimension_numbers")]:
            fields.update(fields.pop(key))
        renamed = {_FIELDS.get(key, key): value for key, value in fields.items()}
        return self.emit(step.shape, _OPCODES.get(step.opcode, step.opcode.lower()), *operands, **renamed)

    def _combiner(self, opcode, shape):
        scalar = Shape(shape.element_type)
        name = f"{opcode}_{shape.element_type}"
        result = "copy(new)" if opcode == "Assign" else f"{opcode.lower()}(old, new)"
        body = f"old = {scalar} parameter(0)\nnew = {scalar} parameter(1)\nROOT both = {scalar} {result}"
        self.combiners[name] = f"{name} {{\n{body}\n}}"
        return name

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
        add = self._combiner("Add", wide)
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
