"""What a block tells of itself. Loading, adapters, the split over cores and doctor's sizes follow from it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields
from typing import ClassVar

from shard.model.ops import Ops, V
from shard.model.states import PerSequence, PerToken
from shard.model.weights import Norm, Piece, Projection, Vector, Weight


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """The stream becomes sum_norm(stream + post_norm(apply(norm(stream)))) * sum_scale, less what is None.

    An artifact's graphs are bound to each field that is a number, a switch or a name.
    """

    # Whether `apply` gives its input to every projection but the output, and to nothing else. The CPU then
    # folds the norm into those weights.
    FOLDS_NORM: ClassVar[bool] = True

    hidden_size: int
    norm: Norm | None = None
    post_norm: Norm | None = None
    sum_norm: Norm | None = None
    sum_scale: Vector | None = None

    @abstractmethod
    def own_weights(self) -> tuple[Weight, ...]:
        """All that `apply` uses."""

    @abstractmethod
    def apply(self, ops: Ops[V], x: V) -> V: ...

    def run(self, ops: Ops[V], x: V) -> V:
        """`apply` between its two norms."""
        output = self.apply(ops, ops.norm(x, self.norm) if self.norm else x)
        return ops.norm(output, self.post_norm) if self.post_norm else output

    def state(self) -> PerToken | PerSequence | None:
        """What it keeps of a sequence between calls."""
        return None

    def weights(self) -> tuple[Weight, ...]:
        around: tuple[Weight | None, ...] = (self.norm, self.post_norm, self.sum_norm, self.sum_scale)
        return (*filter(None, around), *self.own_weights())

    def projections(self) -> list[Projection]:
        return [weight for weight in self.own_weights() if isinstance(weight, Projection)]

    def parts(self) -> Iterator["Block"]:
        """Itself, and the blocks that it is made of."""
        yield self
        for field in fields(self):
            if isinstance(inner := getattr(self, field.name), Block):
                yield from inner.parts()

    def pieces(self, names: Collection[str]) -> dict[str, Piece]:
        """By role. `names`, the checkpoint's tensors, settle the form of a block that has several."""
        return {role: piece for weight in self.weights() for role, piece in weight.pieces(names).items()}
