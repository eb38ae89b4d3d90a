"""Attention whose heads are multiplied by a gate before their output projection."""

from dataclasses import dataclass, replace
from functools import cached_property

from shard.model.blocks.attention import Attention
from shard.model.ops import Activation, Ops, V
from shard.model.weights import Matrix, Projection, Rows, Weight


@dataclass(frozen=True, kw_only=True)
class GatedAttention(Attention):
    gate_module: str
    gate_rows: Rows | None = None
    gate_bias: bool = False
    gate_activation: Activation = "sigmoid"
    gates_whole_heads: bool = False

    @cached_property
    def gate(self) -> Projection:
        split = replace(self.query_heads, size=1) if self.gates_whole_heads else self.query_heads
        matrix = Matrix("attention_gate", self.gate_module, split, self.gate_rows)
        return Projection((matrix,), self.hidden_size, self.gate_bias)

    def own_weights(self) -> tuple[Weight, ...]:
        return *super().own_weights(), self.gate

    def attended(self, ops: Ops[V], x: V) -> V:
        gate = ops.activate(ops.project(x, self.gate)[0], self.gate_activation)
        heads = super().attended(ops, x)
        return heads * ops.repeat(gate, heads)
