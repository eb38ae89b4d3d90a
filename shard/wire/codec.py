"""Protobuf messages to plain records and back, for both protocol versions."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import chain, repeat

from shard.types import (
    CachedBatch,
    FinishReason,
    GeneratedText,
    Generation,
    GrammarType,
    Request,
    RequestError,
    Sampling,
    ScoredPiece,
    Step,
    Token,
)
from shard.wire.extensions import TGI_GRAMMAR_TYPES, sampling_options
from shard.wire.schema import Message

# The protocol has no field for one request's error. Clients that send this metadata key get the
# causes back under it, as trailing metadata, and the counts of reused tokens under the second.
ERRORS_KEY = "request-errors-bin"
_CACHED_KEY = "cached-tokens-bin"


def _has(message: Message, field: str) -> bool:
    return field in message.DESCRIPTOR.fields_by_name


def read_request(message: Message, *, states_special_tokens: bool) -> Request:
    chooser, stopping = message.parameters, message.stopping_parameters
    chunks = message.input_chunks.chunks if _has(message, "input_chunks") else ()
    if chooser.grammar_type not in TGI_GRAMMAR_TYPES:
        raise RequestError(f"grammar_type {chooser.grammar_type} is unknown; use JSON or REGEX")
    return Request(
        id=message.id,
        inputs="".join(chunk.text for chunk in chunks) if chunks else message.inputs,
        max_new_tokens=stopping.max_new_tokens,
        sampling=Sampling(
            temperature=chooser.temperature or 1.0,
            top_k=chooser.top_k,
            top_p=chooser.top_p or 1.0,
            typical_p=chooser.typical_p or 1.0,
            do_sample=chooser.do_sample,
            seed=chooser.seed,
            repetition_penalty=chooser.repetition_penalty or 1.0,
            frequency_penalty=chooser.frequency_penalty,
            watermark=chooser.watermark,
            grammar=chooser.grammar,
            grammar_type=GrammarType(chooser.grammar_type),
        ),
        truncate=message.truncate,
        stop_sequences=tuple(stopping.stop_sequences),
        ignore_eos_token=stopping.ignore_eos_token,
        prefill_logprobs=message.prefill_logprobs,
        top_n_tokens=message.top_n_tokens,
        add_special_tokens=message.add_special_tokens if states_special_tokens else None,
        adapter_id=getattr(message, "adapter_id", "") or None,
        has_image=any(chunk.HasField("image") for chunk in chunks),
    )


def write_request(message: Message, request: Request) -> None:
    message.id = request.id
    message.inputs = request.inputs
    message.truncate = request.truncate
    message.prefill_logprobs = request.prefill_logprobs
    message.top_n_tokens = request.top_n_tokens
    options = sampling_options(request.sampling)
    for field in fields(Sampling):
        if field.name not in options:
            setattr(message.parameters, field.name, getattr(request.sampling, field.name))
    message.stopping_parameters.max_new_tokens = request.max_new_tokens
    message.stopping_parameters.stop_sequences.extend(request.stop_sequences)
    message.stopping_parameters.ignore_eos_token = request.ignore_eos_token
    if _has(message, "add_special_tokens"):
        message.add_special_tokens = request.add_special_tokens is not False
        if request.adapter_id is not None:
            message.adapter_id = request.adapter_id


def read_batch(message: Message) -> CachedBatch:
    return CachedBatch(message.id, tuple(message.request_ids), message.max_tokens)


def write_batch(message: Message, batch: CachedBatch) -> None:
    message.id = batch.id
    message.request_ids.extend(batch.request_ids)
    message.size = len(batch.request_ids)
    message.max_tokens = batch.max_tokens
    if _has(message, "current_tokens"):
        message.current_tokens = len(batch.request_ids)


def _read_tokens(message: Message) -> tuple[Token, ...]:
    specials = chain(message.is_special, repeat(False))  # other shards leave it out of prompt tokens
    return tuple(map(Token, message.ids, message.logprobs, message.texts, specials))


def _write_tokens(message: Message, tokens: Sequence[Token]) -> None:
    ids, logprobs, texts, specials = zip(*tokens, strict=True) if tokens else ((),) * 4
    message.ids.extend(ids)
    message.logprobs.extend(logprobs)
    message.texts.extend(texts)
    message.is_special.extend(specials)


def _read_generations(
    message: Message, cached: int, error: str | None = None, refused: bool = False
) -> list[Generation]:
    """One for each token. The prompt goes with the first, and the ending with the last."""
    tokens, ranked = _read_tokens(message.tokens), tuple(map(_read_tokens, message.top_tokens))
    of_prompt = len(message.prefill_tokens.ids) - 1 if len(ranked) > len(tokens) else 0
    tops = chain(ranked[of_prompt:], repeat(()))
    generations = [Generation(message.request_id, token, None, next(tops)) for token in tokens]
    if generations and cached:
        generations[0] = generations[0]._replace(cached_tokens=cached)
    if generations and message.HasField("prefill_tokens"):
        generations[0] = generations[0]._replace(
            prefill_tokens=_read_tokens(message.prefill_tokens), prefill_top_tokens=ranked[:of_prompt]
        )
    if generations and message.HasField("generated_text"):
        end = message.generated_text
        seed = end.seed if end.HasField("seed") else None
        ending = GeneratedText(end.text, end.generated_tokens, FinishReason(end.finish_reason), seed)
        generations[-1] = generations[-1]._replace(generated_text=ending, error=error, refused=refused)
    return generations


def _write_generation(message: Message, generation: Generation) -> None:
    message.request_id = generation.request_id
    tokens, token = message.tokens, generation.token
    tokens.ids.append(token.id)
    tokens.logprobs.append(token.logprob)
    tokens.texts.append(token.text)
    tokens.is_special.append(token.special)
    for rivals in generation.prefill_top_tokens:  # only an option of ours asks for them
        _write_tokens(message.top_tokens.add(), rivals)
    if generation.top_tokens:
        _write_tokens(message.top_tokens.add(), generation.top_tokens)
    if generation.prefill_tokens:
        _write_tokens(message.prefill_tokens, generation.prefill_tokens)
    if ending := generation.generated_text:
        message.generated_text.text = ending.text
        message.generated_text.generated_tokens = ending.generated_tokens
        message.generated_text.finish_reason = ending.finish_reason
        if ending.seed is not None:
            message.generated_text.seed = ending.seed


def read_step(message: Message, trailers: Iterable[tuple[str, bytes]] = ()) -> Step:
    notes = {key: dict(json.loads(value)) for key, value in trailers if key in (ERRORS_KEY, _CACHED_KEY)}
    errors, cached = notes.get(ERRORS_KEY, {}), notes.get(_CACHED_KEY, {})
    read = [
        (id_ := entry.request_id, _read_generations(entry, cached.get(id_, 0), *errors.get(id_, ())))
        for entry in message.generations
        if not _is_scored_piece(entry)
    ]
    return Step(
        [generation for _, generations in read for generation in generations],
        read_batch(message.batch) if message.HasField("batch") else None,
        message.forward_ns,
        message.decode_ns,
        message.total_ns,
        tuple(request_id for request_id, generations in read if not generations),
        tuple(map(_read_scored_piece, filter(_is_scored_piece, message.generations))),
    )


def _is_scored_piece(entry: Message) -> bool:
    return entry.HasField("prefill_tokens") and not entry.HasField("tokens")


def _read_scored_piece(entry: Message) -> ScoredPiece:
    rivals = tuple(map(_read_tokens, entry.top_tokens))
    return ScoredPiece(entry.request_id, _read_tokens(entry.prefill_tokens), rivals)


def write_step(message: Message, step: Step) -> None:
    add, request_id = message.generations.add, None
    for piece in step.scored:  # only an option of ours asks for them
        entry = add(request_id=piece.request_id)
        _write_tokens(entry.prefill_tokens, piece.tokens)
        for rivals in piece.top_tokens:
            _write_tokens(entry.top_tokens.add(), rivals)
    for generation in step.generations:
        if generation.request_id != request_id:  # a request's tokens of one step share a message
            entry, request_id = add(), generation.request_id
        _write_generation(entry, generation)
    # A router notices that a client has hung up only when its request gets a Generation.
    for request_id in step.waiting:
        add(request_id=request_id).tokens.SetInParent()
    if step.batch is not None:
        write_batch(message.batch, step.batch)
    message.forward_ns = step.forward_ns
    message.decode_ns = step.decode_ns
    message.total_ns = step.total_ns


def error_trailers(step: Step) -> list[tuple[str, bytes]]:
    errors = [(entry.request_id, (entry.error, entry.refused)) for entry in step.generations if entry.error]
    return [(ERRORS_KEY, json.dumps(errors).encode())] if errors else []


def trailers(step: Step) -> list[tuple[str, bytes]]:
    cached = [(entry.request_id, entry.cached_tokens) for entry in step.generations if entry.cached_tokens]
    return error_trailers(step) + ([(_CACHED_KEY, json.dumps(cached).encode())] if cached else [])
