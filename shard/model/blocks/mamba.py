"""Mamba-2. Its B, C and x are the keys, queries and values of a recurrence."""

from dataclasses import dataclass
from functools import cached_property

from shard.model.blocks.recurrent import Recurrent
from shard.model.ops import Ops, V
from shard.model.splits import Chain
from shard.model.weights import Matrix, Norm, Projection, Vector, Weight


@dataclass(frozen=True, kw_only=True)
class Mamba(Recurrent):
    least_step: float | None = None
    most_step: float | None = None

    @cached_property
    def inputs(self) -> Projection:
        keys, values = self.recurrence
        splits = {"z": values, "v": values, "k": keys, "q": keys, "a": self.by_head}
        matrices = (Matrix(role, f"{self.module}.in_proj", split) for role, split in splits.items())
        return Projection(tuple(matrices), self.hidden_size, self.mixer_bias)

    @cached_property
    def output_norm(self) -> Norm:
        """Over all the heads that share a key."""
        values = self.recurrence.values
        size = values.features // self.key_heads
        return Norm("output_norm", f"{self.module}.norm", size, self.output_epsilon, split=values)

    @cached_property
    def convolved(self) -> Chain:
        keys, values = self.recurrence
        return Chain((values, keys, keys))

    @cached_property
    def skip(self) -> Vector:
        return Vector("skip", f"{self.module}.D", self.by_head)

    def own_weights(self) -> tuple[Weight, ...]:
        return *super().own_weights(), self.skip

    def apply(self, ops: Ops[V], x: V) -> V:
        gate, *heads, steps = ops.project(x, self.inputs)
        values, keys, queries = ops.convolve(heads, self.convolution, self.mixer_activation)
        steps = ops.clamp(self.steps(ops, steps), self.least_step, self.most_step)
        heads = [queries, keys, values * ops.repeat(steps, values)]
        mixed = ops.recur(heads, ops.times(steps, self.rates), None, self.recurrence)
        gated = (mixed + ops.times(values, self.skip)) * ops.activate(ops.widen(gate), "silu")
        return ops.project(ops.norm(gated, self.output_norm), self.output)[0]
