"""What a block keeps of a sequence between calls."""

from typing import NamedTuple

from shard.model.splits import Heads
from shard.model.weights import Vector


class PerToken(NamedTuple):
    """A key and a value of these heads, for each token of a sequence."""

    heads: Heads
    window: int | None  # a token reads only so many, its own included


class Convolution(NamedTuple):
    """Each feature becomes a weighted sum of itself in the last few tokens."""

    weight: Vector
    bias: Vector | None

    @property
    def kept(self) -> int:
        """The earlier tokens that it reads."""
        return self.weight.taps - 1

    @property
    def vectors(self) -> tuple[Vector, ...]:
        return (self.weight, self.bias) if self.bias else (self.weight,)


class Recurrence(NamedTuple):
    """Each head of values has a matrix S of [key size, value size], in float32. Several share a key.

    For each token S is multiplied by exp(decay) and gains the outer product of key and u, and the output is
    query @ S. u is the value or, under the delta rule, strength * (value - key @ S).
    """

    keys: Heads
    values: Heads

    def heads(self, cores: int = 1) -> int:
        return self.values.share(cores) // self.values.size

    def features(self, cores: int = 1) -> int:
        return self.keys.size * self.values.share(cores)


class PerSequence(NamedTuple):
    """Of one size however long the sequence is. It cannot be cut back to an earlier token."""

    convolution: Convolution
    recurrence: Recurrence | None = None
