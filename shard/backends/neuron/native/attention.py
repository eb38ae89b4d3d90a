"""Attention in a graph. Queries, keys and values are [tokens or positions, rows, heads, head size]."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shard.backends.neuron.native import ops
from shard.backends.neuron.native.ops import Value

MASKED = -1e30  # finite, so that no score minus another is NaN


class Scored(Protocol):
    """Some of the keys of a softmax, scored against its queries."""

    def peak(self) -> Value:
        """[rows, heads, queries]: the best score."""

    def weigh(self, peak: Value) -> tuple[Value, Value]:
        """The sum of exp(score - peak), and the sum of the values by those weights."""


class Dense(NamedTuple):
    """Every query of a row against every key of that row."""

    scores: Value  # [rows, heads, queries, keys], in float32
    values: Value

    @classmethod
    def of(cls, queries: Value, keys: Value, values: Value, visible: Value, cap: float | None) -> "Dense":
        """`visible` is [rows, queries, keys]."""
        scores = ops.dot(queries, keys, (3, 3), ([1, 2], [1, 2]))
        if cap:
            scores = ops.soft_cap(scores, cap)
        return cls(ops.where(visible.broadcast(scores.sizes, [0, 2, 3]), scores.cast("f32"), MASKED), values)

    def peak(self) -> Value:
        return self.scores.max(3)

    def weigh(self, peak: Value) -> tuple[Value, Value]:
        weights = ops.exp(self.scores - peak.broadcast(self.scores.sizes, [0, 1, 2]))
        return weights.sum(3), ops.dot(weights.cast(self.values.dtype), self.values, (3, 0), ([0, 1], [1, 2]))


class Sinks(NamedTuple):
    """A score for each query that has no value."""

    scores: Value  # [rows, heads, queries]
    like: Value  # the values

    def peak(self) -> Value:
        return self.scores

    def weigh(self, peak: Value) -> tuple[Value, Value]:
        nothing = ops.full(peak.scribe, 0.0, self.like.dtype, (*peak.sizes, self.like.sizes[3]))
        return ops.exp(self.scores - peak), nothing


def attend(parts: Sequence[Scored]) -> Value:
    """One softmax over all the parts, so that new keys and values need not be read back from the cache."""
    # With a floor, a query whose keys all score below the mask gets a NaN, and not other requests' values.
    peak = ops.maximum(functools.reduce(ops.maximum, [part.peak() for part in parts]), MASKED / 2)
    sums = zip(*(part.weigh(peak) for part in parts), strict=True)
    total, mixed = (functools.reduce(operator.add, each) for each in sums)
    return (mixed / total.cast(mixed.dtype).broadcast(mixed.sizes, [0, 1, 2])).permute(2, 0, 1, 3)


def rotate(heads: Value, cos: Value, sin: Value) -> Value:
    """RoPE. `cos` and `sin` are [tokens, pairs], and dimensions beyond the pairs stay as they are."""
    pairs, size = cos.sizes[1], heads.sizes[3]
    low, high = heads.narrow(3, 0, pairs), heads.narrow(3, pairs, pairs)
    cos, sin = (table.broadcast(low.sizes, [0, 3]) for table in (cos, sin))
    unturned = [heads.narrow(3, 2 * pairs, size - 2 * pairs)] if size > 2 * pairs else []
    return ops.concatenate([cos * low - sin * high, cos * high + sin * low, *unturned], 3)
