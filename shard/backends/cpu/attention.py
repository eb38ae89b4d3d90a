"""Attention over the paged cache. An instance serves one forward pass, so like layers share its set-up.

`heads` is [rows, query heads + 2 x kv heads, head_dim], and is refilled before each layer's call.
Its rows are the spans' tokens in order, then padding, whose results are zero.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shard.backends.base import Span
from shard.backends.pool import Pool
from shard.model.blocks.attention import Attention

Indices = NDArray[np.int32]


class LayerCache:
    """A layer's keys and values in every block. Memory is reserved at once, and is resident once written.

    Past a request's end lies whatever an earlier one left, perhaps a NaN. A block of keys is read whole,
    so attention overwrites the scores of those positions. Their values are never read.
    """

    def __init__(self, pool: Pool, tables: Sequence[Tensor], block: Attention, dtype: torch.dtype) -> None:
        """`tables` are each group's [slot, blocks], which the decoder fills in before each call."""
        group = pool.group_of(block.window)
        self.size, self.tables, (self.window, count) = pool.block_size, tables[group], pool.groups[group]
        self.kv_heads, self.head_dim, self._is_chunked = block.num_kv_heads, block.head_dim, block.is_chunked
        # Scores take the keys' dtype. A bias can lift them all so high that 16 bits lose their differences.
        key_dtype = torch.float32 if block.qkv_bias else dtype
        self.keys = torch.empty(count + 1, self.kv_heads, self.head_dim, self.size, dtype=key_dtype)
        self.values = torch.empty(count + 1, self.kv_heads, self.size, self.head_dim, dtype=dtype)
        # Each as a table of short rows.
        self.key_rows, self.value_rows = self.keys.view(-1, self.size), self.values.view(-1, self.head_dim)

    def first_seen(self, positions: Indices) -> Indices:
        if not self.window:
            return np.zeros_like(positions)
        return (
            positions - positions % self.window
            if self._is_chunked
            else np.maximum(positions - self.window + 1, 0)
        )

    def write(self, slot: int, start: int, keys: Tensor, values: Tensor) -> None:
        """Store [kv heads, positions, head_dim] from `start`."""
        positions = torch.arange(start, start + keys.shape[1])
        blocks, offsets = self.tables[slot, positions // self.size], positions % self.size
        self.keys[blocks, :, :, offsets] = cast(keys.transpose(0, 1), self.keys.dtype)
        self.values[blocks, :, offsets] = cast(values.transpose(0, 1), self.values.dtype)

    def read(self, slot: int, start: int, end: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The keys and values of these positions, each [kv heads, positions, head_dim]."""
        first, skipped = divmod(start, self.size)
        blocks = self.tables[slot, first : -(-end // self.size)]
        keys, values = (
            part.new_empty(part.shape, dtype=dtype)
            .copy_(part)
            .flatten(1, 2)[:, skipped : skipped + end - start]
            for part in (self.keys[blocks].permute(1, 0, 3, 2), self.values[blocks].transpose(0, 1))
        )
        return keys, values


class PromptAttention:
    """For stretches of prompts. Those of one slot come in order."""

    def __init__(
        self,
        cache: LayerCache,
        spans: Sequence[Span],
        heads: Tensor,
        cap: float | None,
    ) -> None:
        self._heads, self._cap = heads, cap
        self._stretches = [(span, _prompt_mask(span, cache, heads)) for span in spans]
        query_heads = heads.shape[1] - 2 * cache.kv_heads
        self._parts = heads.transpose(0, 1).split([query_heads, cache.kv_heads, cache.kv_heads])
        self._result = heads.new_zeros(len(heads), query_heads, cache.head_dim)

    def __call__(self, cache: LayerCache, sinks: Tensor | None = None) -> Tensor:
        all_finite = math.isfinite(self._heads.sum())
        row = 0
        for (slot, start, tokens), mask in self._stretches:
            rows = slice(row, row := row + len(tokens))
            cache.write(slot, start, *(part[:, rows] for part in self._parts[1:]))
            if not all_finite:
                # A mask does not keep a NaN from the tokens before it, which a later request may reuse.
                sound = int(self._heads[rows].isfinite().flatten(1).all(1).cumprod(0).sum())
                self._result[rows] = torch.nan
                if not sound:
                    continue
                rows = slice(rows.start, rows.start + sound)
                mask = _prompt_mask(Span(slot, start, tokens[:sound]), cache, self._heads)
            queries, keys, values = (part[:, rows] for part in self._parts)
            if mask is not None:
                end = start + len(mask)
                keys, values = cache.read(slot, end - mask.shape[1], end, queries.dtype)
            self._result[rows] = self._attend(queries, keys, values, mask, sinks).transpose(0, 1)
        return self._result.flatten(1)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        if self._cap is None and sinks is None:
            return functional.scaled_dot_product_attention(
                queries[None],
                keys[None],
                values[None],
                mask,
                is_causal=mask is None,
                scale=1.0,
                enable_gqa=True,
            )[0]
        count = queries.shape[1]
        scores = queries.reshape(len(keys), -1, keys.shape[2]) @ keys.mT  # [kv head, its queries, position]
        scores = soft_cap(scores.float(), self._cap).unflatten(1, (-1, count))
        scores += torch.full((count, count), -torch.inf).triu_(1) if mask is None else mask
        shares = _softmax(scores, None if sinks is None else sinks.view(len(keys), -1, 1, 1))
        return (cast(shares, values.dtype).flatten(1, 2) @ values).view(queries.shape)


def _prompt_mask(span: Span, cache: LayerCache, like: Tensor) -> Tensor | None:
    """[tokens, the last positions up to the span's end], to add to the scores; None if plainly causal."""
    lasts = span.start + _count(len(span.tokens))
    firsts = cache.first_seen(lasts)
    if span.start == 0 == firsts[-1]:
        return None
    positions = np.arange(firsts[0], lasts[-1] + 1, dtype=np.int32)
    is_hidden = torch.from_numpy((positions < firsts[:, None]) | (positions > lasts[:, None]))
    return like.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    shares = scores.softmax(-1)
    return shares if sinks is None else shares.mul_((scores.float().logsumexp(-1, True) - sinks).sigmoid_())


class DecodeAttention:
    """For one new token in each of any slots, of any lengths, with no copy of the cache and no padding to
    the longest. `heads` has the keys' dtype. Drafts are further spans of the same slot: every key is written
    before any is read, and each span sees only the positions up to its own.

    Both products are weighted sums of short rows of the cache, which is what `embedding_bag` computes in one
    call. A block's scores are its `head_dim` rows of keys weighted by the query, and a head's result is its
    rows of values weighted by the probabilities. Scores lie flat, in the order [span, head, block, position].
    Neighbouring spans that read as many blocks share one softmax, so the caller sorts them by length.
    """

    def __init__(
        self,
        cache: LayerCache,
        spans: Sequence[Span],
        heads: Tensor,
        cap: float | None,
    ) -> None:
        self._cap = cap
        kv_heads, head_dim = cache.kv_heads, cache.head_dim
        query_heads = heads.shape[1] - 2 * kv_heads
        slots, last = np.array([span[:2] for span in spans], np.int32).T
        first = cache.first_seen(last)
        size, tables = cache.size, cache.tables.numpy()

        self._new_keys, self._new_values = heads[: len(spans), query_heads:].split(kv_heads, dim=1)
        written = tables[slots, last // size][:, None] * kv_heads + _count(kv_heads)  # [span, kv head]
        key_rows = written[..., None] * head_dim + _count(head_dim)
        self._key_places = torch.from_numpy(key_rows * size + (last % size)[:, None, None])
        value_rows = written * size + (last % size)[:, None]
        self._value_places = torch.from_numpy(value_rows[..., None] * head_dim + _count(head_dim))

        # One entry for each block that each query head reads.
        widths = last // size - first // size + 1
        head_widths = np.repeat(widths, query_heads)
        head_starts = np.cumsum(head_widths, dtype=np.int32) - head_widths
        reader = np.repeat(_count(len(head_widths)), head_widths)
        row, head = np.divmod(reader, query_heads)
        place = _count(len(reader)) - head_starts[reader] + first[row] // size
        origin = tables[slots[row], place] * kv_heads + head // (query_heads // kv_heads)
        positions = place[:, None] * size + _count(size)
        visible = positions.clip(first[row, None], last[row, None])

        self._heads = heads.flatten(0, 1)
        self._queries = torch.from_numpy(row * heads.shape[1] + head)
        self._key_rows = _flat(origin[:, None] * head_dim + _count(head_dim))
        self._key_bags = _flat(_count(len(reader) + 1) * head_dim)
        self._value_rows = _flat(origin[:, None] * size + visible % size)
        empty_bags = [len(reader)] * ((len(heads) - len(spans)) * query_heads)
        self._value_bags = _flat(np.append(head_starts, [*empty_bags, len(reader)]) * size)
        self._hidden = torch.from_numpy(np.flatnonzero(positions != visible))
        self._weights = heads.new_empty(positions.size)
        self._softmaxes = []
        start = 0
        for width, run in itertools.groupby(widths.tolist()):
            shape = (len(list(run)) * query_heads, width * size)
            place = (shape, (shape[1], 1), start)
            self._softmaxes.append((place, self._weights.as_strided(*place)))
            start += shape[0] * shape[1]
        self._shape = (len(heads), query_heads * head_dim)

    def __call__(self, cache: LayerCache, sinks: Tensor | None = None) -> Tensor:
        keys, values = cache.key_rows, cache.value_rows
        keys.put_(self._key_places, self._new_keys)
        values.put_(self._value_places, cast(self._new_values, values.dtype))
        queries = self._heads.index_select(0, self._queries).view(-1)
        scores = soft_cap(_weighted_sums(keys, self._key_rows, self._key_bags, queries), self._cap)
        scores.view(-1).index_fill_(0, self._hidden, -torch.inf)
        for place, weights in self._softmaxes:
            if sinks is None:
                torch.softmax(scores.as_strided(*place), 1, out=weights)
            else:
                weights.copy_(
                    _softmax(scores.as_strided(*place), sinks.repeat(len(weights) // len(sinks))[:, None])
                )
        weights = cast(self._weights, values.dtype)
        return _weighted_sums(values, self._value_rows, self._value_bags, weights).view(self._shape)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squeeze `x`, in place, into the range from -cap to cap."""
    return x if cap is None else x.div_(cap).tanh_().mul_(cap)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Each product flushes the processor's caches, after which even a `to` that does nothing takes 10 us."""
    return x if x.dtype is dtype else x.to(dtype)


def _weighted_sums(table: Tensor, rows: Tensor, bags: Tensor, weights: Tensor) -> Tensor:
    """Sum `table[rows] * weights` between neighbouring entries of `bags`."""
    return torch.embedding_bag(table, rows, bags, False, 0, False, weights, True)[0]


def _count(end: int) -> Indices:
    return np.arange(end, dtype=np.int32)


def _flat(indices: NDArray[np.integer]) -> Tensor:
    return torch.from_numpy(indices.astype(np.int64, copy=False).ravel())
