"""Reduces graphs to the facts on which a compiler's support depends. Sizes are left out."""

import math

from shard.emulator.graph import PrimitiveType

# Operations that a compiler lowers differently for each arrangement of axes.
_HAVE_FORMS = ("AllGather", "AllReduce", "CustomCall", "Dot", "DynamicSlice", "Gather", "Reduce", "Scatter")
_NO_FORM = ("custom_call_target", "dynamic_slice_sizes", "gather_slice_sizes", "replica_groups")
_ANY_RANK = ("AwsNeuronGeluApprxTanh", "AwsNeuronTransferWithStaticRing")


def vocabulary(modules):
    """Sentences such as "opcode Dot", "types Dot bf16 -> bf16" and "form Dot ranks 2 2 ...", in a set."""
    facts = set()
    for module in modules:
        facts.update(_signature_facts(module), *(_facts(step, module) for step in module.instructions))
    return facts


def _signature_facts(module):
    count = len(module.host_program_shape.result.tuple_shapes)
    yield f"form root {('array', 'tuple of one', 'tuple')[min(count, 2)]}"
    read = {index for step in module.instructions for index in step.operands}
    if any(step.opcode == "Parameter" and at not in read for at, step in enumerate(module.instructions)):
        yield "form Parameter unread"


def _facts(step, module):
    name = step.attributes.get("custom_call_target", step.opcode)
    operands = [module.instructions[index].shape for index in step.operands]
    yield f"opcode {name}"
    if step.opcode in ("Tuple", "GetTupleElement"):
        return
    types = [*dict.fromkeys(map(_type, operands)), "->", _type(step.shape)]
    yield " ".join(["types", name, *step.attributes.get("comparison_direction", "").split(), *types])
    if step.opcode in _HAVE_FORMS and name not in _ANY_RANK:
        # The configuration of TopK is a size.
        left_out = (*_NO_FORM, "backend_config") if name == "AwsNeuronTopK" else _NO_FORM
        fields = _fields({key: value for key, value in step.attributes.items() if key not in left_out})
        yield " ".join(["form", name, "ranks", *(str(len(shape.dimensions)) for shape in operands), *fields])
    if not math.isfinite(value := step.attributes.get("constant_value", 0)):
        yield f"form Constant {value}"
    if any(axis["stride"] != 1 for axis in step.attributes.get("slice_dimensions", ())):
        yield "form Slice strided"


def _type(shape):
    if shape.tuple_shapes:
        return f"({','.join(map(_type, shape.tuple_shapes))})"
    return PrimitiveType(shape.element_type).name.lower()


def _fields(attributes):
    for key, value in sorted(attributes.items()):
        if isinstance(value, dict):
            yield from _fields(value)
        elif value != []:
            yield f"{key.removesuffix('_dimensions')}={value}".replace(" ", "")
