"""One request's choice of tokens, in TGI's order of processors."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from shard.backends.columns import GROUPS
from shard.backends.shortlists import Ask
from shard.sampling import filters
from shard.sampling.checks import check_sampling
from shard.sampling.distribution import Distribution, tail_floor
from shard.sampling.filters import Floats, Positions
from shard.sampling.penalties import Penalties, Watermark
from shard.types import LogitsError, RequestError, Sampling

_TEMPERATURES_ON_DEVICE = (1e-4, 1e4)  # beyond them, float32 might turn a weight into NaN
_CROWDED = 0.98  # a floor that this share of the groups reach has some 8,000 logits above it


class Shortlist(NamedTuple):
    """Adjusted logits: all that can matter to the choice, or with no `ids` the whole row."""

    values: Floats
    ids: Positions | None
    vocab_size: int
    whole_row: Callable[[], Floats]

    @classmethod
    def of_row(cls, row: Floats) -> "Shortlist":
        return cls(row, None, len(row), lambda: row)

    def only(self, allowed: Positions | None) -> "Shortlist":
        """Of a whole row."""
        return self if allowed is None else self._replace(values=self.values[allowed], ids=allowed)


class Rule(NamedTuple):
    """What `choose_listed` needs to know of a sampler."""

    scale: float  # 1 / temperature
    top_k: int
    top_p: float
    depth: float  # how far below the best logit min-p cuts
    top_n: int
    is_random: bool


class Ranking(Protocol):
    """The distribution that a token was chosen from."""

    def logprob(self, logit: float) -> float: ...

    def most_likely(self, count: int) -> list[tuple[int, float]]: ...


class Choice(NamedTuple):
    """A chosen token. A greedy one is normalised only on demand, so the device need not wait for that."""

    token: int
    logit: float
    distribution: Callable[[], Ranking]

    def logprobs(self, top_n: int) -> tuple[float, list[tuple[int, float]]]:
        """The token's logprob after all processors, and the `top_n` likeliest ids with theirs."""
        distribution = self.distribution()
        return distribution.logprob(self.logit), distribution.most_likely(top_n) if top_n else []


class Restriction(Protocol):
    """A grammar's say in each token."""

    is_masking: bool  # if not, the model's own token stands wherever it is allowed

    def takes(self, token: int) -> bool:
        """Advances by the token, if it is allowed."""

    def allowed_ids(self, wish: int) -> Positions:
        """Those to choose from, for a model that wants this token."""


class Sampler:
    """`endings` cannot be among the first `min_new_tokens`, unless a grammar allows nothing else."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        max_new_tokens: int,
        watermark: Watermark | None = None,
        constraint: Restriction | None = None,
        top_n: int = 0,
        endings: Collection[int] = (),
        min_new_tokens: int = 0,
    ) -> None:
        check_sampling(sampling)
        self._sampling = sampling
        self._watermark = watermark
        self._constraint = constraint
        self._failure: RequestError | None = None  # met by `adopt`, for `choose` to raise
        self._previous = prompt[-1]
        self._peeked = 0  # random numbers that have been drawn and not used
        self._rng = np.random.default_rng(sampling.seed) if sampling.is_random else None
        # A grammar has to see the logits of the endings, so there the penalties do not ban them.
        banned_for, self._endings_wait = (0, min_new_tokens) if constraint else (min_new_tokens, 0)
        self._endings = list(endings)
        self._penalties = None
        repetition, frequency = sampling.repetition_penalty, sampling.frequency_penalty
        presence, bias = sampling.presence_penalty, sampling.logit_bias
        if repetition != 1 or frequency or presence or bias or banned_for:
            self._penalties = Penalties(
                repetition, frequency, prompt, max_new_tokens, presence, bias, endings, banned_for
            )
        depth = -math.log(sampling.min_p) * sampling.temperature if sampling.min_p else math.inf
        # Top-n can reach any token, and from a temperature of 1 too many tokens matter.
        is_narrow = 0 < sampling.top_k <= GROUPS // 4 or sampling.temperature < 1 or self._rng is None
        self._is_narrow = is_narrow and not top_n
        scale, (coldest, hottest) = 1 / sampling.temperature, _TEMPERATURES_ON_DEVICE
        self.rule = Rule(scale, sampling.top_k, sampling.top_p, depth, top_n, sampling.is_random)
        self._ask = None
        if not watermark and sampling.typical_p == 1 and coldest <= sampling.temperature <= hottest:
            self._ask = Ask(scale, self._penalties, max(sampling.top_k, top_n, 1))

    @property
    def _is_free(self) -> bool:
        """Whether a token is first chosen as if there were no grammar."""
        return not self._constraint or not (self._constraint.is_masking or self._endings_wait > 0)

    @property
    def takes_shortlists(self) -> bool:
        return self._is_narrow and self._is_free

    @property
    def ask(self) -> Ask | None:
        """For a device's shortlist, unless the next token needs its whole row."""
        return self._ask if self._is_free else None

    def peek(self, uniform: NDArray[np.float64]) -> None:
        """Fill in the random numbers of the next token. Only `adopt` uses them up."""
        if self._rng:
            self._rewind()
            self._rng.random(out=uniform)
            self._peeked = len(uniform)

    def adopt(self, token: int) -> bool:
        """Record a token that was chosen from a shortlist, unless the whole row has to decide after all."""
        try:
            if self._constraint and not (self.ask and self._constraint.takes(token)):
                return False
        except RequestError as error:
            self._failure = error
            return False
        self._peeked = 0
        self._record(token)
        return True

    def _rewind(self) -> None:
        if self._rng and self._peeked:
            cast(np.random.PCG64, self._rng.bit_generator).advance(-self._peeked)
            self._peeked = 0

    def adjust(self, logits: Floats) -> None:
        if self._watermark:
            self._watermark.apply(logits, self._previous)
        if self._penalties:
            self._penalties.apply(logits)

    def floor(self, maxima: Floats, vocab_size: int) -> float | None:
        """The lowest logit that can matter, given those that are largest in their groups.

        None asks for the whole row.
        """
        peak = float(maxima[maxima.argmax()])
        if not (self.takes_shortlists and math.isfinite(peak)):
            return None
        if self._rng is None:
            return peak
        top_k = self._sampling.top_k
        if 0 < top_k <= GROUPS // 4:
            return float(np.partition(maxima, -top_k)[-top_k])  # k groups reach it
        floor = tail_floor(peak, self._sampling.temperature, vocab_size)
        return floor if np.count_nonzero(maxima >= floor) < _CROWDED * GROUPS else None

    def choose(self, logits: Floats | Shortlist) -> Choice:
        """Choose the next token and record it. A row of logits is overwritten."""
        if self._failure:
            raise self._failure
        self._rewind()
        if not isinstance(logits, Shortlist):
            self.adjust(logits)
            logits = Shortlist.of_row(logits)
        choice = self._constrained(self._constraint, logits) if self._constraint else self._select(logits)
        self._record(choice.token)
        return choice

    def _constrained(self, constraint: Restriction, logits: Shortlist) -> Choice:
        if constraint.is_masking:
            allowed = constraint.allowed_ids(int(logits.values.argmax()))
            choice = self._select(logits, self._without_endings(allowed))
        else:
            waiting = self._without_endings(np.arange(logits.vocab_size)) if self._endings_wait > 0 else None
            choice = self._select(logits, waiting)
            if constraint.takes(choice.token):
                return choice
            allowed = self._without_endings(constraint.allowed_ids(choice.token))
            choice = self._after_veto(Shortlist.of_row(logits.whole_row()), waiting, allowed)
        if not constraint.takes(choice.token):
            raise RequestError("The grammar cannot be used: it refused a token that it had offered")
        return choice

    def _after_veto(self, row: Shortlist, offered: Positions | None, allowed: Positions) -> Choice:
        """Draws among what the filters had kept, so both draws together are one from the masked result."""
        sampling = self._sampling
        if sampling.top_k or sampling.min_p or sampling.top_p < 1 or sampling.typical_p < 1:
            first = row.only(offered)
            kept = self._filtered(first, float(first.values.max()), is_short=False).kept_ids()
            if len(both := allowed if kept is None else np.intersect1d(allowed, kept, assume_unique=True)):
                return self._select(row, both, is_cut=False)
        return self._select(row, allowed)

    def _record(self, token: int) -> None:
        self._previous = token
        self._endings_wait -= 1
        if self._penalties:
            self._penalties.record(token)

    def _without_endings(self, ids: Positions) -> Positions:
        if self._endings_wait <= 0:
            return ids
        others = ids[~np.isin(ids, self._endings)]
        return others if len(others) else ids

    def _select(self, shortlist: Shortlist, allowed: Positions | None = None, is_cut: bool = True) -> Choice:
        values, ids, vocab_size, whole_row = offered = shortlist.only(allowed)
        best = int(values.argmax())  # a NaN, if there is one
        peak = float(values[best])
        if not math.isfinite(peak):
            raise LogitsError.of_nan()
        if self._rng is None:

            def normalise() -> Distribution:
                candidates = (whole_row(), None) if allowed is None else (values, ids)
                return Distribution(*candidates, vocab_size, peak)

            return Choice(best if ids is None else int(ids[best]), peak, normalise)

        if is_cut:
            distribution = self._filtered(offered, peak, is_short=shortlist.ids is not None)
        else:
            distribution = Distribution(values, ids, vocab_size, peak, self._sampling.temperature)
        token = distribution.draw(self._rng)
        logit = values[token if ids is None else ids.searchsorted(token)]
        return Choice(token, float(logit), lambda: distribution)

    def _filtered(self, offered: Shortlist, peak: float, is_short: bool) -> Distribution:
        sampling = self._sampling
        values, ids, vocab_size, whole_row = offered
        if 0 < sampling.top_k < len(values):
            kept = filters.top_k(values, sampling.top_k)
            values, ids = values[kept], kept if ids is None else ids[kept]
        distribution = Distribution(values, ids, vocab_size, peak, sampling.temperature)
        if sampling.top_p < 1:
            lacks_tail = is_short and not 0 < sampling.top_k <= len(values)
            distribution.keep_top_p(
                sampling.top_p, partial(self._top_k_of, whole_row) if lacks_tail else None
            )
        if sampling.min_p:
            distribution.keep_at_least(peak - self.rule.depth)
        if sampling.typical_p < 1:
            distribution.keep_typical(sampling.typical_p)
        return distribution

    def _top_k_of(self, whole_row: Callable[[], Floats]) -> Floats:
        row = whole_row()
        return row[filters.top_k(row, self._sampling.top_k)] if self._sampling.top_k else row


def logprobs_of(logits: Floats, tokens: Sequence[int]) -> list[float]:
    """The raw logprob of each token under its own row of `logits`, or NaN where the row has overflowed."""
    return [
        Distribution(row, None, len(row), peak).logprob(float(row[token]))
        if math.isfinite(peak := float(row.max()))
        else math.nan
        for row, token in zip(logits, tokens, strict=False)
    ]


def likeliest_of(logits: Floats, count: int) -> list[list[tuple[int, float]]]:
    """Each row's likeliest ids with their raw logprobs, or none where the row has overflowed."""
    return [
        Distribution(row, None, len(row), peak).most_likely(count)
        if math.isfinite(peak := float(row.max()))
        else []
        for row in logits
    ]
