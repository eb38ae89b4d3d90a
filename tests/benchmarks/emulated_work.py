"""Counts the work of a graph that the emulator's builder wrote: the library's, or an early release's."""

import re

from shard.emulator.graph import PrimitiveType


def work_of(module, costs):
    """`costs` is the cost model's module, which the other release lacks."""
    steps = [_instruction(at, step) for at, step in enumerate(module.instructions[: module.root + 1])]
    work = costs.count(steps)
    for step in steps:
        # AWS's causal flash kernel, which skips half of the scores.
        if "NativeKernel" in step.get("custom_call_target", ""):
            heads, size, tokens = steps[step["operand_ids"][0]]["shape"]["dimensions"]
            scores = heads * tokens**2
            work = work.plus(
                costs.Work(flops=2 * size * scores, cycles=size * scores / 128**2, elements=2 * scores)
            )
    return work


def _instruction(number, step):
    groups = [{"replica_ids": group} for group in step.attributes.get("replica_groups", ())]
    shape = {
        "element_type": PrimitiveType(step.shape.element_type).name.lower(),
        "dimensions": step.shape.dimensions,
    }
    opcode = re.sub(r"\B(?=[A-Z])", "-", step.opcode).lower()
    named = {
        "id": number,
        "opcode": opcode,
        "shape": shape,
        "operand_ids": step.operands,
        "replica_groups": groups,
    }
    return step.attributes | named
