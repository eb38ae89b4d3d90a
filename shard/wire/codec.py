"""TGI's messages to plain records and back, for both protocol versions."""

from collections.abc import Sequence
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
    Step,
    Token,
)
from shard.wire.schema import Message

_GRAMMAR_TYPES = (GrammarType.NONE, GrammarType.JSON, GrammarType.REGEX)


def _has(message: Message, field: str) -> bool:
    return field in message.DESCRIPTOR.fields_by_name


def read_request(message: Message, *, states_special_tokens: bool) -> Request:
    chooser, stopping = message.parameters, message.stopping_parameters
    chunks = message.input_chunks.chunks if _has(message, "input_chunks") else ()
    if chooser.grammar_type not in _GRAMMAR_TYPES:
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
    has_own_grammar = request.sampling.grammar_type not in _GRAMMAR_TYPES
    for name in message.parameters.DESCRIPTOR.fields_by_name:
        if not (has_own_grammar and name.startswith("grammar")):
            setattr(message.parameters, name, getattr(request.sampling, name))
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


def read_tokens(message: Message) -> tuple[Token, ...]:
    specials = chain(message.is_special, repeat(False))  # other shards leave it out of prompt tokens
    return tuple(map(Token, message.ids, message.logprobs, message.texts, specials))


def write_tokens(message: Message, tokens: Sequence[Token]) -> None:
    ids, logprobs, texts, specials = zip(*tokens, strict=True) if tokens else ((),) * 4
    message.ids.extend(ids)
    message.logprobs.extend(logprobs)
    message.texts.extend(texts)
    message.is_special.extend(specials)


def _read_generations(message: Message) -> list[Generation]:
    """One for each token. The prompt goes with the first, and the ending with the last."""
    tops = chain(map(read_tokens, message.top_tokens), repeat(()))
    generations = [
        Generation(message.request_id, token, None, next(tops)) for token in read_tokens(message.tokens)
    ]
    if generations and message.HasField("prefill_tokens"):
        generations[0] = generations[0]._replace(prefill_tokens=read_tokens(message.prefill_tokens))
    if generations and message.HasField("generated_text"):
        end = message.generated_text
        seed = end.seed if end.HasField("seed") else None
        ending = GeneratedText(end.text, end.generated_tokens, FinishReason(end.finish_reason), seed)
        generations[-1] = generations[-1]._replace(generated_text=ending)
    return generations


def _write_generation(message: Message, generation: Generation) -> None:
    message.request_id = generation.request_id
    tokens, token = message.tokens, generation.token
    tokens.ids.append(token.id)
    tokens.logprobs.append(token.logprob)
    tokens.texts.append(token.text)
    tokens.is_special.append(token.special)
    if generation.top_tokens:
        write_tokens(message.top_tokens.add(), generation.top_tokens)
    if generation.prefill_tokens:
        write_tokens(message.prefill_tokens, generation.prefill_tokens)
    if ending := generation.generated_text:
        message.generated_text.text = ending.text
        message.generated_text.generated_tokens = ending.generated_tokens
        message.generated_text.finish_reason = ending.finish_reason
        if ending.seed is not None:
            message.generated_text.seed = ending.seed


def read_step(message: Message) -> Step:
    read = [(entry.request_id, _read_generations(entry)) for entry in message.generations]
    return Step(
        [generation for _, generations in read for generation in generations],
        read_batch(message.batch) if message.HasField("batch") else None,
        message.forward_ns,
        message.decode_ns,
        message.total_ns,
        tuple(request_id for request_id, generations in read if not generations),
    )


def write_step(message: Message, step: Step) -> None:
    add, request_id = message.generations.add, None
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
