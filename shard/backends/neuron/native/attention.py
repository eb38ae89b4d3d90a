"""Attention in a graph. Queries, keys and values are [tokens or positions, rows, heads, head size]."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from shard.backends.neuron.native import ops
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.sdk.hlo import Scribe

_MASKED = -30000.0  # finite in float16, so that no score minus another is NaN


class Source(NamedTuple):
    keys: Value
    values: Value
    visible: Value | None  # [rows, queries, keys]; None where every query sees every key


def visible_among_new(scribe: Scribe, rows: int, width: int, window: int | None) -> Value | None:
    """Which of a call's own tokens each of them sees."""
    if width == 1:
        return None
    query, key = (ops.iota(scribe, (width, width), axis) for axis in (0, 1))
    visible = query >= key
    if window and window < width:
        visible &= key + window > query
    return visible.broadcast((rows, width, width), [1, 2])


def visible_in_cache(held: Value, width: int, extent: int, window: int | None) -> Value:
    """Which positions each new token sees. A row's `held` tokens lie at positions 1 to `held`."""
    sizes = (held.sizes[0], width, extent)
    position, last = ops.iota(held.scribe, sizes, 2), held.broadcast(sizes, [0])
    visible = (last >= position) & (position > 0)
    if window and window < extent:
        visible &= position + (window - 1) > last + ops.iota(held.scribe, sizes, 1)
    return visible


def rotate(heads: Value, cos: Value, sin: Value) -> Value:
    """RoPE. `cos` and `sin` are [tokens, rows, pairs], and dimensions beyond the pairs stay as they are."""
    pairs, size = cos.sizes[2], heads.sizes[3]
    low, high = heads.narrow(3, 0, pairs), heads.narrow(3, pairs, pairs)
    cos, sin = (table.broadcast(low.sizes, [0, 1, 3]) for table in (cos, sin))
    unturned = [heads.narrow(3, 2 * pairs, size - 2 * pairs)] if size > 2 * pairs else []
    return ops.concatenate([cos * low - sin * high, cos * high + sin * low, *unturned], 3)


def attend(queries: Value, sources: Sequence[Source], cap: float | None) -> Value:
    """One softmax over all sources, so that new keys and values need not be read back from the cache."""
    dtype, heads = queries.dtype, queries.sizes[2]
    scores = [_scores(queries, source, cap) for source in sources]  # [rows, heads, queries, keys]
    peak = functools.reduce(ops.maximum, [part.max(3) for part in scores])
    weights = [ops.exp(part - peak.broadcast(part.sizes, [0, 1, 2])) for part in scores]
    total = functools.reduce(operator.add, [part.sum(3) for part in weights]).cast(dtype)
    mixed = functools.reduce(
        operator.add,
        [
            ops.dot(part.cast(dtype), _for_each_query_head(source.values, heads), (3, 0), ([0, 1], [1, 2]))
            for part, source in zip(weights, sources, strict=True)
        ],
    )
    return (mixed / total.broadcast(mixed.sizes, [0, 1, 2])).permute(2, 0, 1, 3)


def _scores(queries: Value, source: Source, cap: float | None) -> Value:
    scores = ops.dot(queries, _for_each_query_head(source.keys, queries.sizes[2]), (3, 3), ([1, 2], [1, 2]))
    if cap:
        scores = ops.soft_cap(scores, cap)
    if source.visible is not None:
        scores = ops.where(source.visible.broadcast(scores.sizes, [0, 2, 3]), scores, _MASKED)
    return scores.cast("f32")


def _for_each_query_head(shared: Value, heads: int) -> Value:
    positions, rows, kv_heads, size = shared.sizes
    if kv_heads == heads:
        return shared
    repeated = shared.broadcast((positions, rows, kv_heads, heads // kv_heads, size), [0, 1, 2, 4])
    return repeated.reshape(positions, rows, heads, size)
