"""Chooses the tokens of a whole batch from a device's shortlists, in a few vectorised calls.

A row is settled only if its Sampler is sure to choose the same token from the whole row. Otherwise the
sampler is left as it was. The tokens that a filter keeps are always the first `count` of a list.
"""

import math
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shard.backends.base import BLOCK
from shard.backends.shortlists import Shortlists
from shard.sampling.distribution import NEGLIGIBLE, SAFE_EXPONENT
from shard.sampling.filters import Floats, Positions
from shard.sampling.sampler import Choice, Rule, Sampler

Doubles = NDArray[np.float64]
Flags = NDArray[np.bool_]

_DOUBT = 2e-5  # how far the device's sums may be from the host's, as a share


class Noise(NamedTuple):
    """The random numbers for the next token of each sampler. They can be drawn while the device works."""

    samplers: list[Sampler]
    uniform: Doubles

    @classmethod
    def of(cls, samplers: list[Sampler], vocab_size: int) -> "Noise":
        uniform = np.full((len(samplers), BLOCK + -(-vocab_size // BLOCK)), 0.5)
        for sampler, row in zip(samplers, uniform, strict=True):
            sampler.peek(row)
        return cls(samplers, uniform)


def choose_listed(
    lists: Shortlists, samplers: Mapping[int, Sampler], noise: Noise | None = None
) -> dict[int, Choice]:
    """The choices, which their samplers have recorded, for those rows that the shortlists settle."""
    rows, taking = list(samplers), list(samplers.values())
    rules = _rules_of(tuple([sampler.rule for sampler in taking]), lists.values.shape[1], lists.vocab_size)
    batch = _Batch(lists, rows, rules)
    if rules.has_random:
        batch.sample(
            noise.uniform if noise and noise.samplers == taking else Noise.of(taking, lists.vocab_size)[1]
        )
    choices = {}
    for at, (row, sampler, is_sure, token, logit) in enumerate(
        zip(rows, taking, *batch.finish(), strict=True)
    ):
        if is_sure and sampler.adopt(token):
            choices[row] = Choice(token, logit, partial(batch.ranking, at))
    return choices


class _Rules:
    """The samplers' settings as arrays. A filter that no row has is None."""

    def __init__(self, rules: tuple[Rule, ...], listed: int, vocab_size: int) -> None:
        scale, top_k, top_p, depth, top_n, is_random = np.array(rules).T
        self.everyone = np.arange(len(rules))
        self.starts = self.everyone * listed  # of each row in a flat array
        self.scale, self.is_random = scale[:, None], is_random > 0
        self.has_random = bool(is_random.any())
        self.has_k, self.has_p = (top_k > 0) & (top_k < vocab_size), top_p < 1
        self.kth = self.starts + np.clip(top_k, 1, listed).astype(np.intp) - 1 if self.has_k.any() else None
        self.top_p = top_p if self.has_p.any() else None
        self.depth = depth if (depth < np.inf).any() else None
        self.is_cut = self.has_k | self.has_p | (depth < np.inf)
        self.greedy, self.uncut = (~self.is_random).nonzero()[0], (self.is_random & ~self.is_cut).nonzero()[0]
        # A row with no filter needs its top n in the list.
        self.needed = np.clip(top_n, 1, listed).astype(np.intp)


_rules_of = lru_cache(16)(_Rules)  # a batch lasts for many steps


class _Listed(NamedTuple):
    """The Ranking of one row."""

    values: Floats  # of the tokens that are kept
    ids: Positions
    scale: float
    mass: float  # where the best token weighs 1

    def logprob(self, logit: float) -> float:
        return min((logit - self.values.item(0)) * self.scale - math.log(self.mass), 0.0)

    def most_likely(self, count: int) -> list[tuple[int, float]]:
        listed = np.count_nonzero(self.values >= self.values[:count][-1])
        ranked = sorted(zip((-self.values[:listed]).tolist(), self.ids.tolist(), strict=False))
        return [(token, self.logprob(-negated)) for negated, token in ranked[: 2 * count]]


class _Batch:
    def __init__(self, lists: Shortlists, rows: list[int], rules: _Rules) -> None:
        some = slice(None) if rows == list(range(len(lists))) else rows
        self._values, self._ids, self._masses = lists.values[some], lists.ids[some], lists.masses[some]
        self._rules, self._vocab_size, self._listed = rules, lists.vocab_size, lists.values.shape[1]
        self._mass = self._masses.sum(1)
        self._is_sure = self._mass > 0  # NaN fails too
        self._count = np.full(len(rows), self._listed)
        self._chosen = rules.starts  # in the flat arrays
        if len(rules.greedy):
            self._order_ties(rules.starts, ~rules.is_random)

    def sample(self, uniform: Doubles) -> None:
        # Rounded as Distribution rounds them, so that the same noise picks the same token.
        peak, scale = self._values[:, :1], self._rules.scale
        shift = np.where(np.abs(peak * scale) > SAFE_EXPONENT, peak, np.float32(0))
        weights = np.exp((self._values - shift) * scale.astype(np.float32)).astype(np.float64)
        self._cut(weights)
        self._draw(weights, uniform)

    def finish(self) -> tuple[list[bool], list[int], list[float]]:
        """Whether each row is settled, its token, and that token's logit."""
        rules, values = self._rules, self._values
        needed = np.where(rules.is_cut, self._count, rules.needed)
        # In 16 bits logits tie, and only some of those that equal the last value are listed.
        is_sure = self._is_sure & (values.take(rules.starts + needed - 1) > values[:, -1])
        return is_sure.tolist(), self._ids.take(self._chosen).tolist(), values.take(self._chosen).tolist()

    def ranking(self, row: int) -> _Listed:
        kept = self._values[row, : self._count.item(row)]
        return _Listed(kept, self._ids[row], self._rules.scale.item(row), self._mass.item(row))

    def _cut(self, weights: Doubles) -> None:
        """Applies the filters. Where none cuts a list, its count stays at the whole list."""
        rules, values = self._rules, self._values
        sums = weights.cumsum(1)
        mass = self._mass * weights[:, 0]
        if rules.kth is not None:
            self._count = np.where(
                rules.has_k, self._leading(values >= values.take(rules.kth)[:, None]), self._count
            )
            self._is_sure &= ~rules.has_k | (self._count < self._listed)
            mass = np.where(rules.has_k, sums.take(rules.starts + self._count - 1), mass)
        if rules.depth is not None:
            floor = (values[:, 0] - rules.depth).astype(np.float32)
            self._count = np.minimum(self._leading(values >= floor[:, None]), self._count)
        if rules.top_p is not None:
            self._cut_nucleus(weights, sums, rules.top_p * mass)
        self._mass = np.where(
            rules.is_cut, sums.take(rules.starts + self._count - 1) / weights[:, 0], self._mass
        )

    def _leading(self, holds: Flags) -> Positions:
        """How many of each row's first flags are set. The very first always is."""
        return (holds.argmin(1) - 1) % self._listed + 1

    def _cut_nucleus(self, weights: Doubles, sums: Doubles, target: Doubles) -> None:
        rules = self._rules
        edge = self._leading(sums - weights < target[:, None]) - 1
        at_edge, cell = weights.take(rules.starts + edge), rules.starts + edge
        # Rounding could move the edge, and Distribution draws in another way if it is deep in the tail.
        excess, doubt = sums.take(cell) - target, _DOUBT * target
        is_clear = (excess > doubt) & (at_edge - excess > doubt) & (at_edge > 2 * NEGLIGIBLE * target)
        self._is_sure &= is_clear | ~rules.has_p | (edge > self._count)
        decides = rules.has_p & (edge < self._count)
        self._count = np.where(decides, edge + 1, self._count)
        is_near = weights.take(cell + 1, mode="clip") > at_edge * (1 - _DOUBT)
        for row in (is_near & decides).nonzero()[0].tolist():
            # Other logits may weigh the same as the edge's once they are rounded.
            near = self._values[row][np.abs(weights[row] - at_edge[row]) <= _DOUBT * at_edge[row]]
            self._is_sure[row] &= len(near) > 0 and near[0] == near[-1]
        self._order_ties(cell, decides)

    def _order_ties(self, cells: Positions, matters: Flags) -> None:
        """The lowest id wins a tie with the value in a row's cell. The device lists ties in any order."""
        values = self._values
        for row in (
            (matters & (values.take(cells) == values.take(cells + 1, mode="clip"))).nonzero()[0].tolist()
        ):
            tied = (values[row] == values.item(cells.item(row))).nonzero()[0]
            self._ids[row, tied[0] : tied[-1] + 1].sort()

    def _draw(self, weights: Doubles, uniform: Doubles) -> None:
        """As Distribution.draw: a block, and then an id in it, each the argmax of weight over noise."""
        rules, uncut = self._rules, self._rules.uncut
        width = max(self._count[rules.is_random].tolist())
        weights = np.where(np.arange(width) < self._count[:, None], weights[:, :width], 0.0)
        blocks, places = np.divmod(self._ids[:, :width], BLOCK)
        starts = rules.everyone[:, None] * uniform.shape[1]
        cells = starts + BLOCK + blocks
        masses = np.bincount(cells.reshape(-1), weights.reshape(-1)).take(cells)
        # The logarithms are negative, so the least quotient wins.
        block = blocks.take(rules.everyone * width + (masses / np.log(uniform.take(cells))).argmin(1))
        if len(uncut):
            block[uncut] = self._draw_blocks(uncut, -np.log(uniform[uncut, BLOCK:]))
        scores = np.where(blocks == block[:, None], weights, 0.0) / np.log(uniform.take(starts + places))
        self._chosen = rules.starts + np.where(rules.is_random, scores.argmin(1), 0)
        if len(uncut):
            peak = weights[uncut, :1]
            best = -(scores[uncut] / peak).min(1)
            self._rule_out_unlisted(uncut, block[uncut], weights[uncut] / peak, best, uniform[uncut, :BLOCK])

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
        self, uncut: Positions, block: Positions, weights: Doubles, best: Doubles, uniform: Doubles
    ) -> None:
        """An unlisted id weighs no more than the last listed one, nor than the rest of its block."""
        blocks, places = np.divmod(self._ids[uncut], BLOCK)
        is_inside = blocks == block[:, None]
        rest = self._masses[uncut, block] * (1 + 2 * _DOUBT) - (weights * is_inside).sum(1)
        uniform[is_inside.nonzero()[0], places[is_inside]] = 0
        rival = np.minimum(weights[:, -1], np.maximum(rest, 0)) / -np.log(uniform.max(1))
        chosen = weights[np.arange(len(uncut)), self._chosen[uncut] % self._listed]
        self._is_sure[uncut] &= (best > rival * (1 + _DOUBT)) & (chosen > 2 * NEGLIGIBLE / self._vocab_size)
