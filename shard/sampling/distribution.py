"""The distribution that one token is drawn from, narrowed step by step.

Weights are probabilities before normalising. Everything works on one row at a time, because a row fits
the CPU's cache and a batch does not. Exponentials are the main cost, so a tail too light to matter gets none.
"""

import math
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shard.backends.base import BLOCK
from shard.sampling import filters
from shard.sampling.filters import Floats, Positions

# Exponents this small neither overflow nor lose precision, which saves the pass that subtracts the peak.
SAFE_EXPONENT = 50.0
# The most that a skipped tail can weigh, as a share of the whole. It bounds a logprob's error.
NEGLIGIBLE = 5e-5
_ROUNDING = 5e-6  # how far float32 weights may be from the true ones, as a share
_FEW = 1024  # for so few tokens, a shortcut costs more than it saves

_buffers = threading.local()


def _blocks(vocab_size: int) -> Floats:
    """This thread's [blocks, BLOCK] buffer. Entries past the vocabulary stay 0."""
    if getattr(_buffers, "vocab_size", None) != vocab_size:
        _buffers.blocks = np.zeros((-(-vocab_size // BLOCK), BLOCK), np.float32)
        _buffers.vocab_size = vocab_size
    return _buffers.blocks


def tail_floor(peak: float, temperature: float, vocab_size: int) -> float:
    """A logit so low that a whole vocabulary below it would be negligible."""
    return max(peak - temperature * math.log(vocab_size / NEGLIGIBLE), -3e38)


class Distribution:
    """softmax(logits / temperature) over `ids`, or over the whole vocabulary if that is None.

    A whole-vocabulary distribution lives in the shared buffer: draw from it before making the next.
    """

    def __init__(
        self, logits: Floats, ids: Positions | None, vocab_size: int, peak: float, temperature: float = 1.0
    ) -> None:
        self._candidates = logits, ids  # with the tail, which top-n may reach into
        self._scale = min(1 / temperature, 1e30)  # float32 has to hold it
        if len(logits) > _FEW:
            matters = logits >= tail_floor(peak, temperature, vocab_size)
            if np.count_nonzero(matters) < len(logits) // 3:
                head = matters.nonzero()[0]
                logits, ids = logits.take(head), head if ids is None else ids[head]
        self._logits, self._ids, self._vocab_size = logits, ids, vocab_size
        self._shift = peak if abs(peak * self._scale) > SAFE_EXPONENT else 0.0
        self._nucleus_is_implicit = False
        if ids is None:
            self._blocks = _blocks(len(logits))
            self._weights = self._exponentiate(logits, self._blocks.reshape(-1)[: len(logits)])
            self._block_masses = np.einsum("ij->i", self._blocks)
            self._mass = float(self._block_masses.sum())
        else:
            self._weights = self._exponentiate(logits, np.empty_like(logits))
            self._mass = float(self._weights.sum())

    def _exponentiate(self, exponents: Floats, out: Floats) -> Floats:
        if self._shift:
            exponents = np.subtract(exponents, np.float32(self._shift), out=out)
        if self._scale != 1:
            exponents = np.multiply(exponents, np.float32(self._scale), out=out)
        return np.exp(exponents, out=out)

    def _keep(self, positions: Positions) -> None:
        self._ids = positions if self._ids is None else self._ids[positions]
        self._logits, self._weights = self._logits[positions], self._weights[positions]
        self._candidates = self._logits, self._ids
        self._mass = float(self._weights.sum())
        self._nucleus_is_implicit = False

    def keep_top_p(self, top_p: float, all_logits: Callable[[], Floats] | None = None) -> None:
        """`all_logits` gives every candidate, if the logits that this was made from already lack a tail."""
        target = top_p * self._mass
        if self._ids is not None:
            # Lighter tokens cannot together outweigh what top-p leaves out, so they need no sorting.
            spare = self._mass * (1 - 2 * NEGLIGIBLE) - target
            heavy = (self._weights >= 0.99 * spare / len(self._ids)).nonzero()[0]
            self._keep_nucleus(heavy, top_p, all_logits)
            return
        heavy = self._heavier_than(NEGLIGIBLE * target)
        if self._weights[heavy].sum(dtype=np.float64) >= target:
            self._keep_nucleus(heavy, top_p, all_logits)
        else:
            # The nucleus ends deep in the tail. Testing the token drawn is cheaper than listing it.
            self._mass, self._nucleus_is_implicit = target, True

    def _keep_nucleus(self, heavy: Positions, top_p: float, all_logits: Callable[[], Floats] | None) -> None:
        """A skipped tail or rounding could move the edge by a token, so a close call is made exactly."""
        weights, target = self._weights[heavy], top_p * self._mass
        kept = filters.top_mass(weights, target)
        inside = weights[kept]
        excess, edge = float(inside.sum(dtype=np.float64)) - target, float(inside.min())
        lacks_tail = all_logits is not None or len(self._candidates[0]) > len(self._logits)
        doubt = target * (_ROUNDING + NEGLIGIBLE * lacks_tail)
        if edge > NEGLIGIBLE / 2 * target and not doubt < excess < edge - _ROUNDING * target:
            everything = self._weights
            if lacks_tail:
                logits = all_logits() if all_logits else self._candidates[0]
                everything = self._exponentiate(logits, np.empty_like(logits))
            exact = np.exp((self._logits[heavy].astype(np.float64) - self._shift) * self._scale)
            light = everything.sum(dtype=np.float64) - weights.sum(dtype=np.float64)
            kept = filters.top_mass(exact, top_p * float(exact.sum() + light))
        self._keep(heavy[kept])

    def keep_at_least(self, floor: float) -> None:
        """Drop the logits below `floor`."""
        self._list_nucleus()
        self._logits, self._ids = self._candidates  # the floor may lie in a tail that was skipped
        kept = (self._logits >= np.float32(floor)).nonzero()[0]
        self._logits, self._ids = self._logits[kept], kept if self._ids is None else self._ids[kept]
        self._weights = self._exponentiate(self._logits, np.empty_like(self._logits))
        self._keep(np.arange(len(kept)))

    def keep_typical(self, typical_p: float) -> None:
        self._list_nucleus()
        self._keep(filters.typical(self._weights, typical_p))

    def kept_ids(self) -> Positions | None:
        """None if the filters have kept the whole vocabulary."""
        self._list_nucleus()
        return self._candidates[1]

    def _list_nucleus(self) -> None:
        if self._nucleus_is_implicit:
            self._keep(filters.top_mass(self._weights, self._mass))

    def _heavier_than(self, floor: float) -> Positions:
        blocks = (self._block_masses > floor).nonzero()[0]
        if len(blocks) > len(self._blocks) // 4:
            return (self._weights > floor).nonzero()[0]
        found = (self._blocks[blocks].reshape(-1) > floor).nonzero()[0]
        return blocks[found // BLOCK] * BLOCK + found % BLOCK

    def _in_nucleus(self, token: int) -> bool:
        weights, weight = self._weights, self._weights[token]
        if weight > NEGLIGIBLE * self._mass:
            return True
        ahead = weights > weight
        np.greater_equal(weights[:token], weight, out=ahead[:token])
        return float(np.einsum("i,i->", weights, ahead)) < self._mass

    def draw(self, rng: np.random.Generator) -> int:
        """Pick a block of ids, then an id in it, each as the argmax of weight over Exp(1) noise.

        Noise belongs to ids, not to ranks, so rounding in the logits rarely changes a seed's token.
        """
        while True:
            uniform = rng.random(BLOCK + -(-self._vocab_size // BLOCK))  # used or not, to keep in step
            if self._ids is not None and len(self._ids) == 1:
                return int(self._ids[0])
            noise = -np.log(uniform)
            token = self._pick(noise[BLOCK:], noise[:BLOCK])
            if not self._nucleus_is_implicit or self._in_nucleus(token):
                return token

    def _pick(self, block_noise: NDArray[np.float64], id_noise: NDArray[np.float64]) -> int:
        ids = self._ids
        if ids is None:
            block = int((self._block_masses / block_noise).argmax())
            return block * BLOCK + int((self._blocks[block] / id_noise).argmax())
        blocks = ids // BLOCK
        block = int((np.bincount(blocks, self._weights, len(block_noise)) / block_noise).argmax())
        first, end = blocks.searchsorted(block), blocks.searchsorted(block, "right")
        inside = ids[first:end]
        if len(inside) == 1:
            return int(inside[0])
        return int(inside[(self._weights[first:end] / id_noise[inside % BLOCK]).argmax()])

    def logprob(self, logit: float) -> float:
        return min((logit - self._shift) * self._scale - math.log(self._mass), 0.0)

    def most_likely(self, count: int) -> list[tuple[int, float]]:
        """Ids and logprobs, best first. Ties with the last are included, up to `count` more."""
        logits, ids = self._candidates
        positions = filters.top_k(logits, count)
        positions = positions[np.argsort(-logits[positions], kind="stable")[: 2 * count]]
        ids = positions if ids is None else ids[positions]
        ranked, mass_ahead = [], 0.0
        for token, logit in zip(ids.tolist(), logits[positions].tolist(), strict=True):
            logprob = self.logprob(logit)
            if logprob == -math.inf or (self._nucleus_is_implicit and mass_ahead >= 1):
                break
            ranked.append((token, logprob))
            mass_ahead += math.exp(logprob)
        return ranked
