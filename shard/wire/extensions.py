"""The messages of proto/extensions.proto, to records and back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shard.types import (
    AdapterFiles,
    Frame,
    GrammarType,
    Hole,
    Notation,
    Pairs,
    Request,
    RequestError,
    Room,
    ScoredPiece,
    ShardStats,
    Step,
)
from shard.wire import codec
from shard.wire.schema import Message

R = TypeVar("R", AdapterFiles, Frame, Hole, Notation, Pairs, ShardStats)

_OF_REQUEST = (
    *("input_ids", "min_new_tokens", "stop_token_ids", "label"),
    *("prefill_top_tokens", "prefill_in_pieces", "scope"),
)


def options_of(request: Request) -> dict[str, Any]:
    """The fields of its RequestOptions that are set. With none, TGI's own call says it all."""
    sampling = request.sampling
    options = {name: _plain(getattr(request, name)) for name in _OF_REQUEST} | {
        "presence_penalty": sampling.presence_penalty,
        "min_p": sampling.min_p,
        "logit_bias": [{"id": id_, "amount": amount} for id_, amount in sampling.logit_bias],
        "grammar_after": sampling.grammar_after,
        "frames": _plain(sampling.frames),
    }
    is_context_free = sampling.grammar_type == GrammarType.CONTEXT_FREE
    grammar = {"context_free_grammar": sampling.grammar} if is_context_free else {}
    return {name: value for name, value in options.items() if value} | grammar


def read_requests(message: Message) -> list[Request]:
    entries, options = message.batch.requests, message.options
    if len(options) != len(entries):
        raise RequestError(f"There are options for {len(options)} requests, and {len(entries)} requests")
    plain = (codec.read_request(entry, states_special_tokens=True) for entry in entries)
    return list(map(_with_options, plain, options))


def _with_options(request: Request, options: Message) -> Request:
    sampling = replace(
        request.sampling,
        presence_penalty=options.presence_penalty,
        min_p=options.min_p,
        logit_bias=tuple((bias.id, bias.amount) for bias in options.logit_bias),
        grammar_after=options.grammar_after,
        frames=tuple(_record(Frame, each, holes=tuple(map(_hole, each.holes))) for each in options.frames),
    )
    if options.HasField("context_free_grammar"):
        grammar = options.context_free_grammar
        sampling = replace(sampling, grammar=grammar, grammar_type=GrammarType.CONTEXT_FREE)
    own = {name: getattr(options, name) for name in _OF_REQUEST}
    own |= {name: tuple(own[name]) for name in ("input_ids", "stop_token_ids")}
    return replace(request, sampling=sampling, **own)


def _hole(message: Message) -> Hole:
    notation = message.notation
    pairs = _record(Pairs, notation.pairs) if notation.HasField("pairs") else None
    return _record(Hole, message, notation=_record(Notation, notation, pairs=pairs))


def write_step(message: Message, step: Step) -> None:
    codec.write_step(message.step, step)
    if step.room:
        message.room.spare_tokens, message.room.is_awaited = step.room
    for each in step.generations:
        if each.cached_tokens or each.error or each.prefill_top_tokens:
            # A cause may quote half a surrogate pair from a schema, which protobuf would fail everyone for.
            error = (each.error or "").encode(errors="backslashreplace").decode()
            remark = message.remarks.add(
                request_id=each.request_id,
                cached_tokens=each.cached_tokens,
                error=error,
                refused=each.refused,
            )
            for rivals in each.prefill_top_tokens:
                codec.write_tokens(remark.prefill_top_tokens.add(), rivals)
    for piece in step.scored:
        entry = message.scored.add(request_id=piece.request_id)
        codec.write_tokens(entry.tokens, piece.tokens)
        for rivals in piece.top_tokens:
            codec.write_tokens(entry.top_tokens.add(), rivals)


def read_step(message: Message) -> Step:
    step = codec.read_step(message.step)
    if message.HasField("room"):
        step = step._replace(room=Room(message.room.spare_tokens, message.room.is_awaited))
    generations = step.generations
    places: dict[int, list[int]] = {}
    for at, generation in enumerate(generations if message.remarks else ()):
        places.setdefault(generation.request_id, []).append(at)
    for remark in message.remarks:
        first, last = places[remark.request_id][0], places[remark.request_id][-1]
        if remark.cached_tokens or remark.prefill_top_tokens:
            rivals = tuple(map(codec.read_tokens, remark.prefill_top_tokens))
            generations[first] = generations[first]._replace(
                cached_tokens=remark.cached_tokens, prefill_top_tokens=rivals
            )
        if remark.error:
            generations[last] = generations[last]._replace(error=remark.error, refused=remark.refused)
    if not message.scored:
        return step
    scored = (
        ScoredPiece(
            each.request_id, codec.read_tokens(each.tokens), tuple(map(codec.read_tokens, each.top_tokens))
        )
        for each in message.scored
    )
    return step._replace(scored=tuple(scored))


def write_windows(message: Message, windows: Sequence[NDArray[np.int32]]) -> None:
    for window in windows:
        message.windows.add(**dict(zip(("ids", "token_types", "pooled"), window.tolist(), strict=False)))


def read_windows(message: Message) -> list[NDArray[np.int32]]:
    windows = [[each.ids, each.token_types, *[each.pooled] * bool(each.pooled)] for each in message.windows]
    if any(len(row) != len(rows[0]) for rows in windows for row in rows):
        raise RequestError("A window needs one token type for each id, and as many marks for pooling or none")
    return [np.array(list(map(list, rows)), np.int32) for rows in windows]


def read_adapters(message: Message) -> list[AdapterFiles]:
    return [_record(AdapterFiles, each) for each in message.adapters]


def read_stats(message: Message) -> ShardStats:
    return _record(ShardStats, message, adapters=list(message.adapters))


def _record(kind: type[R], message: Message, **nested: Any) -> R:
    return kind(**{name: getattr(message, name) for name in kind._fields} | nested)


def _plain(value: Any) -> Any:
    """As a message's constructor takes it."""
    if hasattr(value, "_asdict"):
        return {name: _plain(part) for name, part in value._asdict().items() if part is not None}
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value
