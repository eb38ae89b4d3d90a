"""The two usual feed-forward blocks."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from shard.model.blocks.base import Block
from shard.model.ops import Activation, Ops, V
from shard.model.splits import Even
from shard.model.weights import Matrix, Projection, Stacks, Weight


@dataclass(frozen=True, kw_only=True)
class Mlp(Block):
    """down(activation(up(x)))"""

    ROLES: ClassVar[tuple[str, ...]] = ("up",)  # the matrices that take its input

    intermediate_size: int
    activation: Activation
    mlp_bias: bool = False
    modules: tuple[str, ...] = ("mlp.up_proj", "mlp.down_proj")
    role_prefix: str = ""  # for a layer's second MLP
    is_partial: bool = False  # as in Projection
    stacks: Stacks | None = None  # for experts, in whose modules "{}" stands for the number

    @cached_property
    def up(self) -> Projection:
        named, split = zip(self.ROLES, self.modules[:-1], strict=True), Even(self.intermediate_size)
        matrices = tuple(Matrix(self.role_prefix + role, module, split) for role, module in named)
        return Projection(matrices, self.hidden_size, self.mlp_bias, stacks=self.stacks)

    @cached_property
    def down(self) -> Projection:
        matrix = Matrix(f"{self.role_prefix}down", self.modules[-1], Even(self.intermediate_size))
        return Projection(
            (matrix,), self.hidden_size, self.mlp_bias, True, self.is_partial, stacks=self.stacks
        )

    def own_weights(self) -> tuple[Weight, ...]:
        return self.up, self.down

    def expand(self, ops: Ops[V], x: V) -> V:
        """What `down` takes."""
        return ops.activate(ops.project(x, self.up)[0], self.activation)

    def apply(self, ops: Ops[V], x: V) -> V:
        return ops.project(self.expand(ops, x), self.down)[0]


@dataclass(frozen=True, kw_only=True)
class GatedMlp(Mlp):
    """down(activation(gate(x)) * up(x))"""

    ROLES = ("gate", "up")

    modules: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

    def expand(self, ops: Ops[V], x: V) -> V:
        gate, up = ops.project(x, self.up)
        return ops.activate(gate, self.activation) * up
