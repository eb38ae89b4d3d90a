"""Attention of a trunk's tokens over each other and over two lists of blocks. `listing` is the host's side.

Any token may see the *shared* list, which holds a common prefix or the history of a piece of a prompt. Each
entry of the *flat* list is for one short span, so a step pays only for the blocks that it has. An entry's
`end` is the start of its reader's span less the block's first position, and it shows the offsets below that.

Spans are numbered from 1. Number 0 is the padding's, so an input of zeros reads nothing. A KV head's query
heads go through it together, as if they were further tokens, so that no key or value is repeated.
"""

from shard.backends.neuron.native import attention, ops
from shard.backends.neuron.native.attention import MASKED, Dense, Scored, Sinks
from shard.backends.neuron.native.graph import Graph
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.shapes import Shape, list_lengths


class Spans:
    """Whose the tokens are."""

    def __init__(self, graph: Graph, layout: Layout, shape: Shape) -> None:
        tokens, self.rows, self.depth = shape.rows, min(shape.rows, layout.slots) + 1, layout.depth
        self.of_tokens = graph.fed("spans", "s32", tokens)
        has_windows = any(group.window for group in layout.pool.groups)
        self.places = graph.fed("places", "s32", tokens) if has_windows else None  # in their spans
        # A short span has `depth` seats. These are the token in each seat, and the seat of each token.
        self.seated = graph.fed("seated", "s32", self.rows * self.depth)
        self.seats = graph.fed("seats", "s32", tokens)


class Lists:
    """What the layers of one group read and write."""

    def __init__(self, graph: Graph, layout: Layout, shape: Shape, spans: Spans, group: int) -> None:
        tokens, size, scribe = shape.rows, layout.pool.block_size, graph.scribe
        window, (shared, flat) = layout.pool.groups[group].window, list_lengths(layout, shape, group)
        self._spans = spans
        self.cells = graph.fed(f"cells{group}", "s32", tokens, 1)
        self._shared = graph.fed(f"shared{group}", "s32", shared)
        shared_ends = graph.fed(f"shared_ends{group}", "f32", spans.rows, shared)  # only floats are gathered
        self._flat, flat_ends, self._owners = (
            graph.fed(f"{name}{group}", "s32", flat) for name in ("flat", "flat_ends", "owners")
        )

        places = spans.places
        seats = ops.iota(scribe, (flat, spans.depth), 1) if window else None
        unseen = None  # of each token's window, since it lies before the token's chunk
        if places and seats and window and layout.has_chunks:
            fed = graph.fed(f"unseen{group}", "f32", tokens, 1)
            seats += fed.take(0, spans.seated).reshape(spans.rows, -1).take(0, self._owners).cast("s32")
            places += (unseen := fed.cast("s32").reshape(tokens))

        def seen(ends: Value, places: Value | None) -> Value:
            """The last axis is a block's. Before it lie the readers, with their places in their spans."""
            offsets = ops.iota(scribe, ends.sizes, 2)
            if not (window and places):
                return ends > offsets
            return (ends > offsets) & (
                offsets + window > ends + places.broadcast(ends.sizes, range(len(places.sizes)))
            )

        pairs = (1, tokens, tokens)
        query, key = (ops.iota(scribe, pairs, axis) for axis in (1, 2))
        own, other = (spans.of_tokens.broadcast(pairs, [axis]) for axis in (1, 2))
        self._sees_new = own.equals(other) & (query >= key)
        if window and unseen:
            self._sees_new &= key + window > query + unseen.broadcast(pairs, [1])
        elif window and window < tokens:
            self._sees_new &= key + window > query
        sizes = (tokens, shared, size)
        ends = shared_ends.take(0, spans.of_tokens).cast("s32").broadcast(sizes, [0, 1])
        self._sees_shared = seen(ends, places).reshape(1, tokens, -1)
        sizes = (flat, spans.depth, size)
        self._sees_flat = seen(flat_ends.broadcast(sizes, [0]), seats)
        grid = (spans.rows, flat)
        self._is_owner = self._owners.broadcast(grid, [1]).equals(ops.iota(scribe, grid, 0))

    def attend(
        self,
        queries: Value,
        new: tuple[Value, Value],
        pools: tuple[Value, Value],
        cap: float | None,
        sinks: Value | None,
    ) -> Value:
        """[tokens, features]. `new` are the tokens' own keys and values, and `pools` the layer's."""
        tokens, _, heads, size = new[0].sizes
        fold = queries.sizes[2] // heads
        folded = queries.reshape(tokens, heads, fold, size).permute(0, 2, 1, 3).reshape(-1, 1, heads, size)
        keys, values = (_blocks(pool, self._shared).reshape(-1, 1, heads, size) for pool in pools)
        shared = Dense.of(folded, keys, values, _for_each(self._sees_shared, fold), cap)
        keys, values = (_blocks(pool, self._flat).permute(1, 0, 2, 3) for pool in pools)
        flat = _Flat(self._spans, self._owners, self._is_owner, folded)
        flat.score(keys, values, _for_each(self._sees_flat, fold), cap)
        parts: list[Scored] = [Dense.of(folded, *new, _for_each(self._sees_new, fold), cap), shared, flat]
        if sinks:
            scores = sinks.reshape(heads, fold).broadcast((heads, tokens, fold), [0, 2])
            parts.append(Sinks(scores.reshape(1, heads, -1), new[1]))
        mixed = attention.attend(parts)
        return mixed.reshape(tokens, fold, heads, size).permute(0, 2, 1, 3).reshape(tokens, -1)


class _Flat:
    """The flat list as a part of the softmax. Each block is a row of its own, with its span's queries."""

    def __init__(self, spans: Spans, owners: Value, is_owner: Value, queries: Value) -> None:
        self._spans, self._owners, self._is_owner, self._queries = spans, owners, is_owner, queries
        self._tokens, self._heads = spans.seats.sizes[0], queries.sizes[2]

    def score(self, keys: Value, values: Value, visible: Value, cap: float | None) -> None:
        self._blocks = Dense.of(self._by_block(self._queries).permute(1, 0, 2, 3), keys, values, visible, cap)

    def peak(self) -> Value:
        peaks = self._blocks.peak().permute(1, 2, 0)
        sizes = (self._spans.rows, *peaks.sizes)
        owned = ops.where(self._is_owner.broadcast(sizes, [0, 3]), peaks.broadcast(sizes, [1, 2, 3]), MASKED)
        return self._by_token(owned.max(3)).reshape(1, self._heads, -1)

    def weigh(self, peak: Value) -> tuple[Value, Value]:
        count = self._owners.sizes[0]
        by_block = self._by_block(peak.permute(2, 0, 1)).reshape(count, -1, self._heads).permute(0, 2, 1)
        total, mixed = (
            self._by_token(
                ops.dot(self._is_owner.cast(each.dtype), each.reshape(count, -1), (1, 0)), *each.sizes[3:]
            )
            for each in self._blocks.weigh(by_block)
        )
        return total.reshape(*peak.sizes), mixed

    def _by_block(self, x: Value) -> Value:
        """From [queries, 1, heads, ...] to [blocks, a span's queries, heads, the rest]."""
        by_span = x.reshape(self._tokens, -1).take(0, self._spans.seated).reshape(self._spans.rows, -1)
        size = x.sizes[3] if len(x.sizes) > 3 else 1
        return by_span.take(0, self._owners).reshape(self._owners.sizes[0], -1, self._heads, size)

    def _by_token(self, x: Value, size: int = 1) -> Value:
        """From [spans, heads, a span's queries, size] to [1, heads, queries, size]."""
        spans = self._spans
        by_seat = (
            x.reshape(spans.rows, self._heads, -1, size)
            .permute(0, 2, 1, 3)
            .reshape(spans.rows * spans.depth, -1)
        )
        return by_seat.take(0, spans.seats).reshape(1, -1, self._heads, size).permute(0, 2, 1, 3)


def _blocks(pool: Value, numbers: Value) -> Value:
    return pool.reshape(pool.sizes[0], -1).take(0, numbers).reshape(-1, *pool.sizes[1:])


def _for_each(visible: Value, fold: int) -> Value:
    """What a token sees, for each of the query heads that are folded into it."""
    rows, tokens, keys = visible.sizes
    return visible.broadcast((rows, tokens, fold, keys), [0, 1, 3]).reshape(rows, -1, keys)
