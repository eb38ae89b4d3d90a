"""One request's choice of tokens, in TGI's order of processors."""

import math
from collections.abc import Sequence

import numpy as np

from shard.sampling import filters
from shard.sampling.distribution import Distribution
from shard.sampling.filters import Floats, Positions
from shard.sampling.grammar import Constraint
from shard.sampling.penalties import Penalties
from shard.sampling.watermark import Watermark
from shard.types import LogitsError, RequestError, Sampling


class Choice:
    """A chosen token. A greedy one is normalised only on demand, so the device need not wait for that."""

    def __init__(
        self, token: int, logit: float, source: Distribution | tuple[Floats, Positions | None]
    ) -> None:
        self.token = token
        self._logit = logit
        self._source = source

    def logprobs(self, top_n: int) -> tuple[float, list[tuple[int, float]]]:
        """The token's logprob after all processors, and the `top_n` likeliest ids with theirs."""
        source = self._source
        if not isinstance(source, Distribution):
            source = Distribution(*source, peak=self._logit, temperature=1.0)
        return source.logprob(self._logit), source.most_likely(top_n) if top_n else []


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        max_new_tokens: int,
        watermark: Watermark | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        _check(sampling)
        self._sampling = sampling
        self._watermark = watermark
        self._constraint = constraint
        self._previous = prompt[-1]
        self._rng = np.random.default_rng(sampling.seed) if sampling.is_random else None
        self._penalties = None
        if sampling.repetition_penalty != 1 or sampling.frequency_penalty:
            self._penalties = Penalties(
                sampling.repetition_penalty, sampling.frequency_penalty, prompt, max_new_tokens
            )

    def choose(self, logits: Floats) -> Choice:
        """Choose the next token and record it. `logits` is overwritten."""
        if self._watermark:
            self._watermark.apply(logits, self._previous)
        if self._penalties:
            self._penalties.apply(logits)
        choice = self._select(logits)
        self._previous = choice.token
        if self._penalties:
            self._penalties.record(choice.token)
        if self._constraint:
            self._constraint.advance(choice.token)
        return choice

    def _select(self, logits: Floats) -> Choice:
        ids = self._constraint.allowed_ids() if self._constraint else None
        values = logits if ids is None else logits[ids]
        best = int(values.argmax())  # a NaN, if there is one
        peak = float(values[best])
        if not math.isfinite(peak):
            raise LogitsError(
                "The model gave non-finite logits. If it runs in float16, serve it with --dtype bfloat16"
            )
        if self._rng is None:
            return Choice(best if ids is None else int(ids[best]), peak, (values, ids))

        sampling = self._sampling
        if 0 < sampling.top_k < len(values):
            kept = filters.top_k(values, sampling.top_k)
            values, ids = values[kept], kept if ids is None else ids[kept]
        distribution = Distribution(values, ids, peak, sampling.temperature)
        if sampling.top_p < 1:
            distribution.keep_top_p(sampling.top_p)
        if sampling.typical_p < 1:
            distribution.keep_typical(sampling.typical_p)
        token = distribution.draw(self._rng, len(logits))
        return Choice(token, float(logits[token]), distribution)


def logprobs_of(logits: Floats, tokens: Sequence[int]) -> list[float]:
    """The raw logprob of each token under its own row of `logits`."""
    return [
        Distribution(row, None, float(row.max()), 1.0).logprob(float(row[token]))
        for row, token in zip(logits, tokens, strict=False)
    ]


def _check(sampling: Sampling) -> None:
    # Written so that NaN fails each test.
    rules = {
        "temperature": (0 < sampling.temperature < math.inf, "finite and above 0"),
        "top_p": (0 < sampling.top_p <= 1, "above 0 and at most 1"),
        "typical_p": (0 < sampling.typical_p <= 1, "above 0 and at most 1"),
        "repetition_penalty": (sampling.repetition_penalty > 0, "above 0"),
        "frequency_penalty": (math.isfinite(sampling.frequency_penalty), "finite"),
    }
    for name, (holds, rule) in rules.items():
        if not holds:
            raise RequestError(f"`{name}` must be {rule}, not {getattr(sampling, name)}")
