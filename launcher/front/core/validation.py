"""From a client's parameters to a request for the shard. The refusals are worded as TGI's clients expect."""

import ctypes
import math
import secrets
from collections.abc import Callable
from dataclasses import replace

from launcher.chat.demands import schema_text
from launcher.front.core.bodies import Grammar, Options, Parameters, Prompt
from launcher.front.core.errors import ApiError, LongPromptError, invalid
from launcher.http_config import HttpConfig
from launcher.limits import read_json
from shard.text import PromptTooLongError, Vocabulary
from shard.types import (
    MAX_GRAMMAR_CHARACTERS,
    MAX_PROMPT_CHARACTERS,
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    GrammarType,
    Limits,
    Request,
    Sampling,
)


def check_options(parameters: Parameters, config: HttpConfig, limits: Limits) -> None:
    _check_best_of(parameters, config.max_best_of)
    if parameters.max_new_tokens == 0:
        raise invalid("`max_new_tokens` must be strictly positive")
    check_stops("stop", parameters.stop, config)
    if (count := parameters.top_n_tokens) > config.max_top_n_tokens:
        name = "`top_n_tokens`" + (" (`logprobs`, `top_logprobs`)" if isinstance(parameters, Options) else "")
        raise invalid(f"{name} must be >= 0 and <= {config.max_top_n_tokens}. Given: {count}")
    truncate, longest = parameters.truncate, limits.max_input_tokens
    if truncate is not None and not 0 < truncate <= longest:
        raise invalid(f"`truncate` must be strictly positive and less than {longest}. Given: {truncate}")
    if config.disable_grammar_support and parameters.has_grammar:
        raise invalid("grammar is not supported")


def _check_length(what: str, text: str, most: int, refusal: Callable[[str], ApiError] = invalid) -> None:
    if len(text) > most:
        raise refusal(f"{what} must have at most {most} characters. Given: {len(text)}")


def check_stops(key: str, stops: list[str], config: HttpConfig) -> None:
    if len(stops) > (most := min(config.max_stop_sequences, MAX_STOP_STRINGS)):
        raise invalid(f"`{key}` supports up to {most} stop sequences. Given: {len(stops)}")
    for stop in stops:
        if not stop:
            raise invalid(f"`{key}` must not hold an empty string")
        _check_length("a `stop` sequence", stop, MAX_STOP_CHARACTERS)


def _check_best_of(parameters: Parameters, most: int) -> None:
    best_of = parameters.best_of
    if best_of == 1:
        return
    if most == 1:
        raise invalid("`best_of` != 1 is not allowed for this endpoint")
    if not 0 < best_of <= most:
        raise invalid(f"`best_of` must be > 0 and <= {most}. Given: {best_of}")
    if not sampling_of(parameters.model_copy(update={"grammar": None})).is_random:
        raise invalid("you must use sampling when `best_of` is > 1")
    if parameters.seed is not None:
        raise invalid("`seed` must not be set when `best_of` > 1")


def shard_request(
    vocabulary: Vocabulary,
    limits: Limits,
    parameters: Parameters,
    sampling: Sampling,
    add_special_tokens: bool,
    prompt: Prompt,
) -> tuple[Request, int]:
    """The request, and the length of its prompt."""
    longest, truncate, asked = (
        limits.max_input_tokens,
        kept_tokens(parameters, limits),
        parameters.max_new_tokens,
    )
    if isinstance(prompt, str):
        length = prompt_length(vocabulary, prompt, add_special_tokens, truncate, longest)
    elif not (length := min(len(prompt), truncate or len(prompt))):
        raise invalid("a `prompt` of token ids cannot be empty")
    if isinstance(parameters, Options) and parameters.may_be_cut and asked:
        asked = asked if length + asked <= limits.max_total_tokens else None
    request = Request(
        id=0,
        inputs=prompt if isinstance(prompt, str) else "",
        input_ids=() if isinstance(prompt, str) else tuple(prompt),
        adapter_id=parameters.adapter_id,
        max_new_tokens=token_budget(length, asked, limits),
        sampling=sampling,
        truncate=truncate or longest,
        stop_sequences=tuple(parameters.stop),
        prefill_logprobs=parameters.decoder_input_details,
        prefill_in_pieces=parameters.decoder_input_details,
        top_n_tokens=parameters.top_n_tokens,
        add_special_tokens=add_special_tokens,
    )
    return _with_options(request, parameters) if isinstance(parameters, Options) else request, length


def kept_tokens(parameters: Parameters, limits: Limits) -> int | None:
    """How many of a prompt's last tokens are kept, if not all."""
    if not isinstance(parameters, Options) or (kept := parameters.kept_tokens) is None:
        return parameters.truncate
    if kept < 0:
        room = limits.max_total_tokens - (parameters.max_new_tokens or 1)
        return max(min(room, limits.max_input_tokens), 1)
    return min(kept, limits.max_input_tokens)


def _with_options(request: Request, options: Options) -> Request:
    if options.min_tokens > request.max_new_tokens:
        most = f"`max_tokens` or the room left, which is {request.max_new_tokens}"
        raise invalid(f"`min_tokens` must be at most {most}. Given: {options.min_tokens}")
    sampling = replace(
        request.sampling,
        presence_penalty=options.presence_penalty,
        min_p=options.min_p,
        logit_bias=tuple(options.logit_bias.items()),
        grammar_after=options.grammar_after,
        frames=options.frames,
    )
    return replace(
        request,
        sampling=sampling,
        stop_sequences=tuple(options.stop if options.shard_stops is None else options.shard_stops),
        ignore_eos_token=options.ignore_eos,
        prefill_top_tokens=options.top_n_tokens if options.decoder_input_details else 0,
        min_new_tokens=options.min_tokens,
        stop_token_ids=tuple(options.stop_token_ids),
    )


def reseeded(request: Request, seed: int | None = None) -> Request:
    seed = secrets.randbits(64) if seed is None else seed % 2**64
    return replace(request, sampling=replace(request.sampling, seed=seed))


def prompt_length(
    vocabulary: Vocabulary,
    prompt: str,
    add_special_tokens: bool,
    truncate: int | None,
    longest: int,
) -> int:
    """In tokens, once truncated."""
    if not prompt:
        raise invalid("`inputs` cannot be empty")
    _check_length("`inputs`", prompt, MAX_PROMPT_CHARACTERS, LongPromptError)
    try:
        return len(vocabulary.encode(prompt, add_special_tokens, truncate or 0, limit=longest))
    except PromptTooLongError as error:
        given = f"{error.tokens} in the first {error.characters} characters"
        raise LongPromptError(f"`inputs` must have less than {longest} tokens. Given: {given}") from None


def token_budget(input_length: int, max_new_tokens: int | None, limits: Limits) -> int:
    """How many tokens to generate at most."""
    room = limits.max_total_tokens - input_length
    if max_new_tokens is not None and max_new_tokens > room:
        raise invalid(
            f"`inputs` tokens + `max_new_tokens` must be <= {limits.max_total_tokens}. "
            f"Given: {input_length} `inputs` tokens and {max_new_tokens} `max_new_tokens`"
        )
    if input_length > limits.max_input_tokens:
        raise LongPromptError(
            f"`inputs` must have less than {limits.max_input_tokens} tokens. Given: {input_length}"
        )
    return max_new_tokens or room


def sampling_of(parameters: Parameters) -> Sampling:
    """Each call draws a new seed, unless the client gave one."""
    frequency_penalty = parameters.frequency_penalty or 0.0
    if not -2 <= frequency_penalty <= 2:
        raise invalid("`frequency_penalty` must be >= -2.0 and <= 2.0")
    if parameters.top_k is not None and parameters.top_k <= 0:
        raise invalid("`top_k` must be strictly positive")
    grammar_type, grammar = _grammar_of(parameters.grammar)
    return Sampling(
        temperature=_positive("temperature", parameters.temperature),
        top_k=parameters.top_k or 0,
        top_p=_fraction("top_p", parameters.top_p),
        typical_p=_fraction("typical_p", parameters.typical_p),
        do_sample=parameters.do_sample,
        seed=secrets.randbits(64) if parameters.seed is None else parameters.seed,
        repetition_penalty=_positive("repetition_penalty", parameters.repetition_penalty),
        frequency_penalty=frequency_penalty,
        watermark=parameters.watermark,
        grammar=grammar,
        grammar_type=grammar_type,
    )


def _as_sent(value: float | None) -> float:
    """The protocol carries 32-bit floats, in which 1e-50 is zero. 1 turns each of these settings off."""
    return 1.0 if value is None else ctypes.c_float(value).value


def _positive(name: str, value: float | None) -> float:
    sent = _as_sent(value)
    if sent <= 0:
        raise invalid(f"`{name}` must be strictly positive")
    if math.isinf(sent):
        raise invalid(f"`{name}` must fit in a 32-bit float")
    return sent


def _fraction(name: str, value: float | None) -> float:
    sent = _as_sent(value)
    if value is not None and not 0 < sent < 1:
        raise invalid(f"`{name}` must be > 0.0 and < 1.0")
    return sent


def _grammar_of(grammar: Grammar | None) -> tuple[GrammarType, str]:
    if grammar is None or grammar.type == "text":
        return GrammarType.NONE, ""
    text = schema_text(schema_of(grammar)) if grammar.kind is GrammarType.JSON else grammar.value
    if not text or not isinstance(text, str):
        raise invalid("grammar is not valid: `value` must be a regular expression")
    _check_length("a grammar", text, MAX_GRAMMAR_CHARACTERS)
    return grammar.kind, text


def schema_of(grammar: Grammar) -> dict[str, object]:
    schema: object = grammar.json_schema if grammar.value is None else grammar.value
    if schema is None and grammar.type == "json_object":
        return {"type": "object", "additionalProperties": True}
    if grammar.type == "json_schema":
        schema = schema.get("schema") if isinstance(schema, dict) else None
    if isinstance(schema, str):
        try:
            schema, _ = read_json(schema.encode())
        except ValueError as error:
            raise invalid(f"grammar is not valid: {error}") from None
    if not isinstance(schema, dict):
        place = "`json_schema.schema` or `value.schema`" if grammar.type == "json_schema" else "`value`"
        raise invalid(f"grammar is not valid: {place} must be a JSON schema")
    return schema
