"""Attention for rows of steps and of prompts alike, over a `attention.LayerCache`.

`qkv` is [row, query heads + 2 x kv heads, head_dim], and `places` holds each row's slot, its position, and
its row of the rotations.
`tables` is [slot, `width`], with the blocks of the layer's group.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shard.backends.cpu.kernels.language import Array, Floats, Int, Kernel, Variable
from shard.backends.cpu.kernels.runtime import LINE_BYTES

PLACE_WIDTH = 3
_MOST_LANES = 32  # positions that are scored at once, and dimensions that are summed at once
_MOST_HEADS = 3  # that share one reading of keys and values: their sums fill 12 of AVX2's 16 registers
_TILE_ROWS = 16  # that take turns at some keys and values while those are in the nearest cache
_LOWEST = -3e38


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
        return (self._places + row * PLACE_WIDTH + 1).integer()

    def angle(self, row: Int) -> Int:
        return (self._places + row * PLACE_WIDTH + 2).integer()

    def head(self, row: Int, head: Int) -> Array:
        return self._qkv + (row * (self._heads.queries + 2 * self._heads.kv) + head) * self._heads.size

    def cached_from(self, row: Int, kv_head: Int, position: Int) -> tuple[Array, Array]:
        """This position in its block, whose keys are [head_dim, position] and values [position, head_dim]."""
        heads, slot = self._heads, (self._places + row * PLACE_WIDTH).integer()
        block = (self._tables + slot * self._width + position // heads.block).integer()
        start, offset = (block * heads.kv + kv_head) * (heads.block * heads.size), position % heads.block
        return self._keys + start + offset, self._values + start + offset * heads.size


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
        # Cosines and sines alternate, as the pairs do.
        turn = (rotations + given.angle(row) * size).load(size)
        cos, sin = turn.pick([i & ~1 for i in range(size)]), turn.pick([i | 1 for i in range(size)])
        partners = x.pick([i ^ 1 for i in range(size)]) * k.floats([-1.0, 1.0] * (size // 2))
        place.store(x * cos + partners * sin)
        with k.when(head.compare(">=", heads.queries)):
            keys, values = given.cached_from(row, head - heads.queries, position)
            values.store(given.head(row, head + heads.kv).load(size))
            with k.loop(0, size) as i:
                (keys + i * heads.block).store((place + i).load())


def tile_edges(places: NDArray[np.int64]) -> list[int]:
    """The row that each tile starts at, and then the end. A slot's rows must be at successive positions."""
    slots, positions, _ = places.T
    starts = (slots[1:] != slots[:-1]) | (positions[1:] % _TILE_ROWS == 0)
    return [0, *(starts.nonzero()[0] + 1).tolist(), len(places)]


def attend(k: Kernel, heads: Heads, cap: float | None, register: int, out_dtype: torch.dtype) -> None:
    """Each row sees the `window` positions that end at its own. It is given a count of tiles, not of rows.

    The softmax goes some positions at a time: what has been summed shrinks whenever a higher score turns up.
    Those are the same positions in any tile, so a row's result does not depend on the others.
    `register` is the number of floats in one vector register.
    """
    given, window, edges, out = _Operands(k, heads), k.integer(), k.array(torch.int64), k.array(out_dtype)
    size, group, lanes = heads.size, heads.queries // heads.kv, min(heads.block, _MOST_LANES)
    teams = -(-group // _MOST_HEADS)
    members, span = -(-group // teams), math.gcd(size, _MOST_LANES)
    softmaxes = [_Softmax(k, size, lanes) for _ in range(members)]
    tasks = given.rows * (heads.kv * teams)

    def parts_of(task: Int) -> tuple[Int, Array, Int]:
        """A KV head, a tile and its first position. Heads come first, so that threads get equal work."""
        tile = edges + task // teams % given.rows
        start = (given.position(tile.integer()) + 1 - window).at_least(0)
        return task // teams // given.rows, tile, start // lanes * lanes

    with k.shared_loop(tasks) as task:
        kv_head, tile, start = parts_of(task)
        next_head, next_tile, next_start = parts_of((task + 1).at_most(tasks - 1))
        team = [kv_head * group + (task % teams * members + n).at_most(group - 1) for n in range(members)]
        top, height = tile.integer(), (tile + 1).integer() - tile.integer()
        first_end = given.position(top) + 1
        last_end = first_end + height - 1
        with k.loop(0, height) as row:
            for softmax in softmaxes:
                softmax.clear(row)
        with k.loop(start, last_end, lanes) as first:
            keys, values = given.cached_from(top, kv_head, first)
            goes_on = (first + lanes).compare("<", last_end)
            next_keys, _ = given.cached_from(
                top.where(goes_on, next_tile.integer()),
                kv_head.where(goes_on, next_head),
                (first + lanes).where(goes_on, next_start),
            )
            with k.loop(0, height) as row:
                end = first_end + row - first
                low, high = (end - window).at_least(0), end.at_most(lanes)
                with k.when(low.compare("<", high)):
                    visible = k.code.xor(high.lanes_below(lanes), low.lanes_below(lanes))
                    queries = [given.head(top + row, head) for head in team]
                    shares = [softmax.shares for softmax in softmaxes]
                    sums = _Sums(k, shares, lanes, register)
                    with k.loop(0, size) as i:
                        sums.add(keys + i * heads.block, values + i * lanes, [query + i for query in queries])
                    sums.store()
                    shrinks = [softmax.weigh(row, cap, visible) for softmax in softmaxes]
                    with k.loop(0, size, span) as column:
                        results = [softmax.result(row) + column for softmax in softmaxes]
                        sums = _Sums(k, results, span, register, shrinks)
                        with k.loop(low, high) as i:  # no others, since even 0 times a NaN is a NaN
                            ahead = next_keys + column * lanes + i * span  # in the order of memory
                            sums.add(values + i * size + column, ahead, [each + i for each in shares])
                        sums.store()
        with k.loop(0, height) as row:
            for head, softmax in zip(team, softmaxes, strict=True):
                softmax.finish(row, out + ((top + row) * heads.queries + head) * size)


class _Softmax:
    """What one head has summed so far, for each row of a tile."""

    def __init__(self, k: Kernel, size: int, lanes: int) -> None:
        self._k, self._size, self._lanes, self._span = k, size, lanes, math.gcd(size, _MOST_LANES)
        self._peaks, self._totals, self._results = (k.scratch(_TILE_ROWS * n) for n in (1, lanes, size))
        self.shares = k.scratch(lanes)  # of the positions at hand, and before that their scores

    def result(self, row: Int) -> Array:
        return self._results + row * self._size

    def clear(self, row: Int) -> None:
        (self._peaks + row).store(self._k.floats([_LOWEST]))
        (self._totals + row * self._lanes).store(self._k.floats([0.0] * self._lanes))
        self.result(row).store(self._k.floats([0.0] * self._size))

    def weigh(self, row: Int, cap: float | None, visible: object) -> Floats:
        """Turn the scores into shares. Returns the factor by which the result must shrink."""
        scores = _soft_cap(self._k, self.shares.load(self._lanes), cap)
        peak, total = self._peaks + row, self._totals + row * self._lanes
        new_peak = scores.where(visible, _LOWEST).max().at_least(peak.load())
        shrink, shares = (peak.load() - new_peak).exp(), (scores - new_peak).exp().where(visible, 0.0)
        peak.store(new_peak)
        total.store(total.load(self._lanes) * shrink + shares)
        self.shares.store(shares)
        return shrink

    def finish(self, row: Int, out: Array) -> None:
        total = (self._totals + row * self._lanes).load(self._lanes).sum()
        with self._k.loop(0, self._size, self._span) as column:
            (out + column).store((self.result(row) + column).load(self._span) / total)


class _Sums:
    """For each of some heads, a weighted sum of the same vectors. It starts at 0, or from its place, shrunk.

    They are taken a register at a time, since LLVM would load a whole vector first and run out of registers.
    """

    def __init__(
        self, k: Kernel, places: Sequence[Array], lanes: int, register: int, shrinks: Sequence[Floats] = ()
    ) -> None:
        self._places, self._lanes, self._step = places, lanes, min(lanes, register)
        self._parts = {
            at: [
                Variable(
                    (place + at).load(self._step) * shrinks[n] if shrinks else k.floats([0.0] * self._step)
                )
                for n, place in enumerate(places)
            ]
            for at in range(0, lanes, self._step)
        }

    def add(self, source: Array, ahead: Array, weights: Sequence[Array]) -> None:
        """Add one vector, and fetch as much that is needed later."""
        factors = [weight.load().pick([0] * self._step) for weight in weights]
        for at, sums in self._parts.items():
            if at * source.dtype.itemsize % LINE_BYTES == 0:
                (ahead + at).prefetch()
            vector = (source + at).load(self._step)
            for total, factor in zip(sums, factors, strict=True):
                total.set(total.get() + vector * factor)

    def store(self) -> None:
        for at, sums in self._parts.items():
            for place, total in zip(self._places, sums, strict=True):
                (place + at).store(total.get())


def _soft_cap(k: Kernel, x: Floats, cap: float | None) -> Floats:
    """cap * tanh(x / cap)"""
    return x if cap is None else k.floats([2 * cap]).times_sigmoid(x * (2 / cap)) - cap
