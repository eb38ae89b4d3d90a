"""What TGI's messages have no field for. It travels on a service of our own, so those stay untouched.

Prefill takes a line of JSON with each request's further options, and then generate.v3's PrefillRequest.
Stats takes nothing and returns JSON.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from shard.types import Frame, GrammarType, Request, RequestError, Sampling, ShardStats

SERVICE = "neuron_shard.Extensions"
TGI_GRAMMAR_TYPES = (GrammarType.NONE, GrammarType.JSON, GrammarType.REGEX)


@with_config(ConfigDict(extra="forbid"))
class _SamplingOptions(TypedDict, total=False):
    presence_penalty: float
    min_p: float
    logit_bias: tuple[tuple[int, float], ...]
    grammar_after: str
    frames: tuple[Frame, ...]
    grammar: str  # these two only for a type that TGI lacks
    grammar_type: GrammarType


@with_config(ConfigDict(extra="forbid"))
class _RequestOptions(TypedDict, total=False):
    input_ids: tuple[int, ...]
    min_new_tokens: int
    stop_token_ids: tuple[int, ...]
    label: str
    prefill_top_tokens: int
    prefill_in_pieces: bool
    scope: str


_BESIDE_A_GRAMMAR = _SamplingOptions.__annotations__.keys() - {"grammar", "grammar_type"}
_OPTIONS = TypeAdapter(list[tuple[_RequestOptions, _SamplingOptions]])
_PLAIN = Request(0, "", 0)


def sampling_options(sampling: Sampling) -> Collection[str]:
    """The names of its fields that TGI's messages cannot carry."""
    return (
        _BESIDE_A_GRAMMAR if sampling.grammar_type in TGI_GRAMMAR_TYPES else _SamplingOptions.__annotations__
    )


def _changed(record: Request | Sampling, plain: Request | Sampling, names: Collection[str]) -> dict[str, Any]:
    values = {name: getattr(record, name) for name in names}
    return {name: value for name, value in values.items() if value != getattr(plain, name)}


def write_options(requests: Sequence[Request]) -> bytes | None:
    """The line that precedes the PrefillRequest, or None if TGI's own call says it all."""
    options = [
        (
            _changed(each, _PLAIN, _RequestOptions.__annotations__),
            _changed(each.sampling, _PLAIN.sampling, sampling_options(each.sampling)),
        )
        for each in requests
    ]
    return json.dumps(options).encode() + b"\n" if any(map(any, options)) else None


def with_options(requests: Sequence[Request], line: bytes) -> list[Request]:
    try:
        options = _OPTIONS.validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(f"The options {first['loc']!r:.80} cannot be read: {first['msg']}") from None
    if len(options) != len(requests):
        raise RequestError(f"There are options for {len(options)} requests, and {len(requests)} requests")
    return [
        replace(request, **own, sampling=replace(request.sampling, **sampling))
        for request, (own, sampling) in zip(requests, options, strict=True)
    ]


def write_stats(stats: ShardStats) -> bytes:
    return json.dumps(stats._asdict()).encode()


def read_stats(reply: bytes) -> ShardStats:
    return ShardStats(**json.loads(reply))
