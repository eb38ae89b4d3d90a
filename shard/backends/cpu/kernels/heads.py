"""Attention for rows that each bring one token, over a `attention.LayerCache`.

`qkv` is [row, query heads + 2 x kv heads, head_dim], and `places` holds each row's slot and position.
`tables` is [slot, `width`], with the blocks of the layer's group.
"""

import math
from typing import NamedTuple

import torch

from shard.backends.cpu.kernels.language import Array, Floats, Int, Kernel, Variable

_MOST_LANES = 32  # positions that are scored at once


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    block: int  # positions


class _Operands:
    """The arguments that both kernels start with."""

    def __init__(self, k: Kernel, heads: Heads) -> None:
        self._heads = heads
        self.first, self.rows = k.integer(), k.integer()
        self._places, self._qkv = k.array(torch.int64), k.array()
        self._keys, self._values = k.array(heads.key_dtype), k.array(heads.value_dtype)
        self._tables, self._width = k.array(torch.int64), k.integer()

    def position(self, row: Int) -> Int:
        return (self._places + row * 2 + 1).integer()

    def head(self, row: Int, head: Int) -> Array:
        return self._qkv + (row * (self._heads.queries + 2 * self._heads.kv) + head) * self._heads.size

    def cached(self, row: Int, kv_head: Int, position: Int) -> tuple[Array, Array]:
        """The block with this position: keys as [head_dim, position], and values as [position, head_dim]."""
        heads, slot = self._heads, (self._places + row * 2).integer()
        block = (self._tables + slot * self._width + position // heads.block).integer()
        start = (block * heads.kv + kv_head) * (heads.block * heads.size)
        return self._keys + start, self._values + start


def turn_and_store(k: Kernel, heads: Heads, norm_epsilon: float | None) -> None:
    """Norm queries and keys if there is an epsilon, turn them by RoPE, and cache the keys and values."""
    given, rotations, norms = _Operands(k, heads), k.array(), k.array()
    size, turning = heads.size, heads.queries + heads.kv
    with k.shared_loop(given.rows * turning) as task:
        row, head = given.first + task // turning, task % turning
        position, place = given.position(row), given.head(row, head)
        x = place.load(size)
        if norm_epsilon is not None:
            x = x / ((x * x).sum() + norm_epsilon * size).sqrt() * (norms + head * size).load(size)
        turn = (rotations + position * size).load(size)  # cosines and sines alternate, as the pairs do
        cos, sin = turn.pick([i & ~1 for i in range(size)]), turn.pick([i | 1 for i in range(size)])
        partners = x.pick([i ^ 1 for i in range(size)]) * k.floats([-1.0, 1.0] * (size // 2))
        place.store(x * cos + partners * sin)
        with k.when(head.compare(">=", heads.queries)):
            keys, values = given.cached(row, head - heads.queries, position)
            offset = position % heads.block
            (values + offset * size).store(given.head(row, head + heads.kv).load(size))
            with k.loop(0, size) as i:
                (keys + offset + i * heads.block).store((place + i).load())


def attend(k: Kernel, heads: Heads, cap: float | None) -> None:
    """Each row sees the `window` positions that end at its own.

    The softmax goes a block at a time: what has been summed shrinks whenever a higher score turns up.
    """
    given, window, out = _Operands(k, heads), k.integer(), k.array()
    size, lanes = heads.size, min(heads.block, _MOST_LANES)
    weights = k.scratch(lanes)
    with k.shared_loop(given.rows * heads.queries) as task:
        # Heads come first, so that threads get equal work from rows of unequal lengths.
        group = heads.queries // heads.kv
        kv_head, row = task // group // given.rows, given.first + task // group % given.rows
        head = kv_head * group + task % group
        query, end = given.head(row, head), given.position(row) + 1
        start = (end - window).at_least(0)
        peak, total = Variable(k.floats([-math.inf])), Variable(k.floats([0.0] * lanes))
        result = Variable(k.floats([0.0] * size))
        with k.loop(start // lanes * lanes, end, lanes) as first:
            keys, values = given.cached(row, kv_head, first)
            keys, values = keys + first % heads.block, values + first % heads.block * size
            following, _ = given.cached(row, kv_head, (first + lanes).at_most(end - 1))
            low, high = (start - first).at_least(0), (end - first).at_most(lanes)
            visible = k.code.xor(high.lanes_below(lanes), low.lanes_below(lanes))
            scores = _scores(k, query, keys, values, heads, lanes)
            scores = _soft_cap(k, scores, cap).where(visible, -math.inf)
            new_peak = scores.max().at_least(peak.get())
            shrink, shares = (peak.get() - new_peak).exp(), (scores - new_peak).exp().where(visible, 0.0)
            peak.set(new_peak)
            total.set(total.get() * shrink + shares)
            result.set(result.get() * shrink)
            weights.store(shares)
            with k.loop(low, high) as i:
                (following + i * size).prefetch()
                (following + i * size + size // 2).prefetch()
                result.set(result.get() + (values + i * size).load(size) * (weights + i).load())
        (out + (row * heads.queries + head) * size).store(result.get() / total.get().sum())


def _scores(k: Kernel, query: Array, keys: Array, values: Array, heads: Heads, lanes: int) -> Floats:
    """Of some positions, whose values are fetched meanwhile. Two sums hide an addition's delay."""
    sums = [Variable(k.floats([0.0] * lanes)) for _ in range(2)]
    with k.loop(0, heads.size, 2) as pair:
        for offset, total in enumerate(sums):
            i = pair + offset
            (values + i * lanes).prefetch()
            total.set(total.get() + (keys + i * heads.block).load(lanes) * (query + i).load())
    return sums[0].get() + sums[1].get()


def _soft_cap(k: Kernel, x: Floats, cap: float | None) -> Floats:
    """cap * tanh(x / cap)"""
    return x if cap is None else k.floats([2 * cap]).times_sigmoid(x * (2 / cap)) - cap
