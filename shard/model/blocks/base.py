"""What a block tells of itself. Loading, adapters, the split over cores and doctor's sizes follow from it."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from shard.model.ops import Ops, V
from shard.model.splits import Heads
from shard.model.weights import Norm, Piece, Projection, Weight


class PerToken(NamedTuple):
    """A key and a value of these heads, for each token of a sequence."""

    heads: Heads
    window: int | None  # a token reads only so many, its own included


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """The stream becomes sum_norm(stream + post_norm(apply(norm(stream)))), without the norms that are None.

    An artifact's graphs are bound to each field that is a number, a switch or a name.
    """

    hidden_size: int
    norm: Norm | None = None
    post_norm: Norm | None = None
    sum_norm: Norm | None = None

    @abstractmethod
    def own_weights(self) -> tuple[Weight, ...]:
        """All that `apply` uses."""

    @abstractmethod
    def apply(self, ops: Ops[V], x: V) -> V:
        """`x` may only be projected, since the CPU folds the norm before it into those weights."""

    def state(self) -> PerToken | None:
        """What it keeps of a sequence between calls."""
        return None

    def weights(self) -> tuple[Weight, ...]:
        return (*filter(None, (self.norm, self.post_norm, self.sum_norm)), *self.own_weights())

    def projections(self) -> list[Projection]:
        return [weight for weight in self.own_weights() if isinstance(weight, Projection)]

    def pieces(self, names: Collection[str]) -> dict[str, Piece]:
        """By role. `names`, the checkpoint's tensors, settle the form of a block that has several."""
        return {role: piece for weight in self.weights() for role, piece in weight.pieces().items()}
