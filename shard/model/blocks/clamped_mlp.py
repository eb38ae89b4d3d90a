"""gpt-oss's feed-forward block: down(gate * sigmoid(slope * gate) * (up + 1)), with both kept in bounds."""

from dataclasses import dataclass

from shard.model.blocks.mlp import GatedMlp
from shard.model.ops import Ops, V


@dataclass(frozen=True, kw_only=True)
class ClampedMlp(GatedMlp):
    limit: float
    slope: float

    def expand(self, ops: Ops[V], x: V) -> V:
        gate, up = ops.project(x, self.up)
        gate, up = ops.clamp(gate, None, self.limit), ops.clamp(up, -self.limit, self.limit)
        return gate * ops.activate(gate * self.slope, self.activation) * (up + 1.0)
