"""Two blocks that take the same stream, each with its own norms."""

from dataclasses import dataclass

from shard.model.blocks.base import Block
from shard.model.ops import Ops, V
from shard.model.weights import Weight


@dataclass(frozen=True, kw_only=True)
class Parallel(Block):
    FOLDS_NORM = False

    first: Block
    second: Block

    def own_weights(self) -> tuple[Weight, ...]:
        return *self.first.weights(), *self.second.weights()

    def apply(self, ops: Ops[V], x: V) -> V:
        return self.first.run(ops, x) + self.second.run(ops, x)
