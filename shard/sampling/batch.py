"""Chooses the tokens of a whole batch from a device's shortlists, in a few vectorised calls.

A row is settled only if its Sampler is sure to choose the same token from the whole row. Otherwise the
sampler is left as it was. The tokens that a filter keeps are always the first `count` of a list.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shard.backends.logits import BLOCK
from shard.backends.shortlists import Shortlists
from shard.sampling.distribution import NEGLIGIBLE, SAFE_EXPONENT
from shard.sampling.filters import Floats, Positions
from shard.sampling.sampler import Choice, Sampler

Doubles = NDArray[np.float64]
Flags = NDArray[np.bool_]

_DOUBT = 2e-5  # how far the device's sums may be from the host's, as a share


class _Listed(NamedTuple):
    """The Ranking of one row."""

    values: Floats
    ids: Positions
    row: int
    kept: int
    scale: float
    peak: float
    mass: float  # of the tokens that are kept, where the best weighs 1

    def logprob(self, logit: float) -> float:
        return min((logit - self.peak) * self.scale - math.log(self.mass), 0.0)

    def most_likely(self, count: int) -> list[tuple[int, float]]:
        values = self.values[self.row, : min(self.kept, 2 * count)].tolist()
        least = values[:count][-1]
        ranked = zip(self.ids[self.row].tolist(), values, strict=False)
        return [(token, self.logprob(value)) for token, value in ranked if value >= least]


def choose_listed(lists: Shortlists, samplers: Mapping[int, Sampler]) -> dict[int, Choice]:
    """The choices, which their samplers have recorded, for those rows that the shortlists settle."""
    rows = [row for row, sampler in samplers.items() if sampler.ask]
    if not rows:
        return {}
    taking = [samplers[row] for row in rows]
    batch = _Batch(lists, np.array(rows), taking)
    choices = {}
    for at, (row, sampler, is_sure, token, logit, ranking) in enumerate(
        zip(rows, taking, *batch.outcomes(), strict=True)
    ):
        if is_sure and sampler.may_choose(token):
            sampler.record(token)
            choices[row] = Choice(token, logit, partial(_Listed, batch.values, batch.ids, at, *ranking))
        elif sampler.rng:
            sampler.rng.bit_generator.advance(-batch.draws)  # type: ignore[attr-defined]
    return choices


class _Batch:
    def __init__(self, lists: Shortlists, rows: Positions, samplers: Sequence[Sampler]) -> None:
        self.values = values = lists.values.take(rows, 0)
        self.ids = _ties_by_id(values, lists.ids.take(rows, 0))
        self.draws = BLOCK + lists.masses.shape[1]  # random numbers for each token
        self._masses, self._vocab_size = lists.masses.take(rows, 0), lists.vocab_size
        self._all, self._listed = np.arange(len(rows)), values.shape[1]
        self._scale, top_k, top_p, depth, top_n = np.array([each.rule for each in samplers]).T
        self._mass = self._masses.sum(1, dtype=np.float64)
        # In 16 bits logits tie, and only some of those that equal the last value are listed.
        trusted = (values > values[:, -1:]).sum(1)
        self._is_sure = (self._mass > 0) & (trusted > 0)  # NaN fails too
        self._count = np.full(len(rows), self._listed)
        self._place = np.zeros(len(rows), np.intp)
        is_cut = np.zeros(len(rows), bool)
        if generators := [(at, each.rng) for at, each in enumerate(samplers) if each.rng]:
            uniform, is_random = np.full((len(rows), self.draws), 0.5), np.zeros(len(rows), bool)
            for at, generator in generators:
                generator.random(out=uniform[at])
            is_random[[at for at, _ in generators]] = True
            weights = self._weights()
            is_cut = self._cut(weights, top_k, top_p, depth)
            self._draw(weights, uniform, is_random, (is_random & ~is_cut).nonzero()[0])
        self._is_sure &= np.where(is_cut, self._count, top_n) <= trusted

    def outcomes(self) -> tuple[list[bool], list[int], list[float], list[tuple[int, float, float, float]]]:
        chosen = self._all, self._place
        ranking = (part.tolist() for part in (self._count, self._scale, self.values[:, 0], self._mass))
        tokens, logits = self.ids[chosen].tolist(), self.values[chosen].tolist()
        return self._is_sure.tolist(), tokens, logits, list(zip(*ranking, strict=True))

    def _weights(self) -> Floats:
        """Rounded as Distribution rounds them, so that the same noise picks the same token."""
        peak = self.values[:, :1]
        shift = peak * (np.abs(peak * self._scale[:, None]) > SAFE_EXPONENT)
        return np.exp((self.values - shift) * self._scale.astype(np.float32)[:, None])

    def _cut(self, weights: Floats, top_k: Doubles, top_p: Doubles, depth: Doubles) -> Flags:
        """Applies the filters, and says which rows have any. Where none cuts the list, the count stays."""
        values, everyone, listed = self.values, self._all, self._listed
        sums = weights.cumsum(1, dtype=np.float64)
        mass = self._mass * sums[:, 0]
        has_k, has_p, has_depth = (top_k > 0) & (top_k < self._vocab_size), top_p < 1, depth < np.inf
        if has_k.any():
            last = values[everyone, np.minimum(top_k, listed).astype(np.intp) - 1]
            self._count = np.where(has_k, (values >= last[:, None]).sum(1), listed)
            self._is_sure &= ~has_k | (self._count < listed)
            mass = np.where(has_k, sums[everyone, self._count - 1], mass)
        if has_depth.any():
            floor = (values[:, 0] - depth).astype(np.float32)
            self._count = np.clip((values >= floor[:, None]).sum(1), 1, self._count)
        if has_p.any():
            self._cut_nucleus(weights, sums, top_p * mass, has_p)
        is_cut = has_k | has_p | has_depth
        self._mass = np.where(is_cut, sums[everyone, self._count - 1] / sums[:, 0], self._mass)
        return is_cut

    def _cut_nucleus(self, weights: Floats, sums: Doubles, target: Doubles, has_p: Flags) -> None:
        lacking = target[:, None] - sums
        edge = np.minimum((lacking > 0).sum(1), self._listed - 1)
        at_edge = weights[self._all, edge]
        # Rounding could move the edge, or make other logits weigh the same as those at the edge.
        is_close = np.abs(lacking).min(1) < _DOUBT * target
        is_near = np.abs(weights - at_edge[:, None]) < _DOUBT * at_edge[:, None]
        is_close |= (is_near & (self.values != self.values[self._all, edge, None])).any(1)
        # Distribution draws in another way from a nucleus that ends deep in the tail.
        is_close |= at_edge < 2 * NEGLIGIBLE * target
        self._is_sure &= ~(has_p & is_close & (edge <= self._count))
        self._count = np.where(has_p, np.minimum(edge + 1, self._count), self._count)

    def _draw(self, weights: Floats, uniform: Doubles, is_random: Flags, uncut: Positions) -> None:
        """As Distribution.draw: a block, and then an id in it, each the argmax of weight over noise."""
        width = int(self._count[is_random].max())
        weights = weights[:, :width] * (np.arange(width) < self._count[:, None])
        blocks, places = np.divmod(self.ids[:, :width], BLOCK)
        starts = self._all[:, None] * self.draws
        cells = starts + BLOCK + blocks
        masses = np.bincount(cells.reshape(-1), weights.reshape(-1)).take(cells)
        block = blocks[self._all, (masses / np.log(uniform.take(cells))).argmin(1)]
        if len(uncut):
            block[uncut] = self._draw_blocks(uncut, -np.log(uniform[uncut, BLOCK:]))
        is_inside = blocks == block[:, None]
        scores = weights * is_inside / -np.log(uniform.take(starts + places))
        self._place = scores.argmax(1) * is_random
        if len(uncut):
            relative = weights[uncut] / weights[uncut, :1]
            best = scores[uncut].max(1) / weights[uncut, 0]
            self._rule_out_unlisted(uncut, block[uncut], relative, best, uniform[uncut, :BLOCK])

    def _draw_blocks(self, uncut: Positions, noise: Doubles) -> Positions:
        """From the device's masses. Distribution's may lack a negligible tail."""
        masses, each = self._masses[uncut], np.arange(len(uncut))
        scores = masses / noise
        block = scores.argmax(1)
        least = masses[each, block] * (1 - 2 * _DOUBT) - BLOCK * NEGLIGIBLE / self._vocab_size
        scores[each, block] = 0
        self._is_sure[uncut] &= least / noise[each, block] > scores.max(1)
        return block

    def _rule_out_unlisted(
        self, uncut: Positions, block: Positions, weights: Floats, best: Doubles, uniform: Doubles
    ) -> None:
        """An unlisted id weighs no more than the last listed one, nor than the rest of its block."""
        blocks, places = np.divmod(self.ids[uncut], BLOCK)
        is_inside = blocks == block[:, None]
        rest = self._masses[uncut, block] * (1 + 2 * _DOUBT) - (weights * is_inside).sum(1, dtype=np.float64)
        uniform[is_inside.nonzero()[0], places[is_inside]] = 0
        rival = np.minimum(weights[:, -1], np.maximum(rest, 0)) / -np.log(uniform.max(1))
        is_heavy = weights[np.arange(len(uncut)), self._place[uncut]] > 2 * NEGLIGIBLE / self._vocab_size
        self._is_sure[uncut] &= (best > rival * (1 + _DOUBT)) & is_heavy


def _ties_by_id(values: Floats, ids: Positions) -> Positions:
    """The lowest id wins a tie, and the device lists ties in any order."""
    keys = np.zeros(ids.shape, np.int64)
    np.cumsum(values[:, 1:] != values[:, :-1], 1, out=keys[:, 1:])
    keys = keys << 32 | ids
    keys.sort(1)
    return keys & 0xFFFFFFFF
