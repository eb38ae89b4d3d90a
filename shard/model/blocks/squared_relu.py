"""A feed-forward block with no gate: down(relu(up(x))^2)."""

from dataclasses import dataclass

from shard.model.blocks.mlp import Mlp
from shard.model.ops import Ops, V


@dataclass(frozen=True, kw_only=True)
class SquaredRelu(Mlp):
    def expand(self, ops: Ops[V], x: V) -> V:
        positive = ops.activate(ops.project(x, self.up)[0], "relu")
        return positive * positive
