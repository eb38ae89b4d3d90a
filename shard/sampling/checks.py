"""Refuses sampling options that are out of range."""

import math
from collections.abc import Sequence

from shard.types import RequestError, Sampling

MAX_BIASED_TOKENS = 1024
MAX_BIAS = 100


def check_sampling(sampling: Sampling) -> None:
    # Written so that NaN fails each test.
    rules = {
        "temperature": (0 < sampling.temperature < math.inf, "finite and above 0"),
        "top_p": (0 < sampling.top_p <= 1, "above 0 and at most 1"),
        "typical_p": (0 < sampling.typical_p <= 1, "above 0 and at most 1"),
        "repetition_penalty": (sampling.repetition_penalty > 0, "above 0"),
        "frequency_penalty": (math.isfinite(sampling.frequency_penalty), "finite"),
        "presence_penalty": (math.isfinite(sampling.presence_penalty), "finite"),
        "min_p": (0 <= sampling.min_p <= 1, "from 0 to 1"),
    }
    for name, (holds, rule) in rules.items():
        if not holds:
            raise RequestError(f"`{name}` must be {rule}, not {getattr(sampling, name)}")
    _check_bias(sampling.logit_bias)
    if sampling.grammar_after and not sampling.has_grammar:
        raise RequestError("`grammar_after` says when a grammar starts, and the request has no grammar")


def _check_bias(biases: Sequence[tuple[int, float]]) -> None:
    if len(biases) > MAX_BIASED_TOKENS:
        raise RequestError(f"`logit_bias` names {len(biases)} tokens, and the limit is {MAX_BIASED_TOKENS}")
    named = set()
    for token, bias in biases:
        if not abs(bias) <= MAX_BIAS:
            raise RequestError(
                f"`logit_bias` must be from -{MAX_BIAS} to {MAX_BIAS}, not {bias} for token {token}"
            )
        if token in named:
            raise RequestError(f"`logit_bias` names token {token} twice")
        named.add(token)
