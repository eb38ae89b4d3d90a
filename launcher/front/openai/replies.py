"""The shapes of OpenAI-style replies, which also document the API, and their two forms of logprobs."""

import re
from collections.abc import Sequence
from typing import Literal

from tokenizers import Tokenizer, decoders
from typing_extensions import NotRequired, TypedDict  # before Python 3.12, pydantic reads only these

from launcher.front.core.reply_writer import logprob_of
from launcher.front.core.token_spans import TokenSpan
from launcher.front.openai.token_ids import LogprobsById
from shard.text import BYTE_OF
from shard.types import Generation, Token

_UNLIKELY = -9999.0  # what OpenAI gives for minus infinity, which JSON lacks
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class ChatTokenizeReply(TypedDict):
    tokenize_response: list[TokenSpan]
    templated_text: str


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Envelope(TypedDict):
    object: str
    id: str
    created: int
    model: str
    system_fingerprint: str


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TokenIds(TypedDict, total=False):
    """Of a choice, with `return_token_ids`."""

    token_ids: list[int]
    logprobs_by_id: LogprobsById  # where logprobs are asked for too


class CompletionChoice(TokenIds):
    prompt_token_ids: NotRequired[list[int]]  # in a stream, only in the choice's first chunk
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str


class CompletionReply(Envelope):
    choices: list[CompletionChoice]
    usage: NotRequired[Usage]


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class Logprobs(TypedDict):
    content: list[TokenLogprob]


class CalledFunction(TypedDict):
    description: None
    name: str
    arguments: str


class OutputToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class OutputMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[OutputToolCall]]


class ChatChoice(TokenIds):
    index: int
    message: OutputMessage
    logprobs: Logprobs | None
    finish_reason: str


class ChatEnvelope(Envelope, total=False):
    """With `return_token_ids`. In a stream, only the first chunk has them."""

    prompt_token_ids: list[int]
    prompt_text: str


class ChatReply(ChatEnvelope):
    choices: list[ChatChoice]
    usage: Usage


class FunctionDelta(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCallDelta(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class Delta(TypedDict, total=False):
    """Clients join the deltas' strings, so the role and a call's id and name come only in the first."""

    role: Literal["assistant"]
    content: str
    reasoning_content: str
    tool_calls: list[ToolCallDelta]


class ChatEventChoice(TokenIds):
    index: int
    delta: Delta
    logprobs: Logprobs | None
    finish_reason: str | None


class ChatEvent(ChatEnvelope):
    choices: list[ChatEventChoice]
    usage: Usage | None


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    context_length: int  # of a prompt and its reply together
    max_model_len: int  # the same, as vLLM's clients look for it
    max_input_tokens: int
    parent: NotRequired[str]  # of an adapter
    type: Literal["model"]  # this and the rest are for Anthropic's clients
    display_name: str
    created_at: str
    lifecycle: Literal["active"]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool  # Anthropic's clients read the list in pages
    first_id: str
    last_id: str


def token_bytes(tokenizer: Tokenizer, token: Token) -> list[int]:
    """A token may hold part of a character. Its text cannot show that, but its bytes can."""
    if not (token.text and token.text.isascii()):
        spelling = tokenizer.id_to_token(token.id) or ""
        if byte := _FALLBACK_BYTE.fullmatch(spelling):
            return [int(byte[1], 16)]
        if isinstance(tokenizer.decoder, decoders.ByteLevel) and BYTE_OF.keys() >= set(spelling):
            return [BYTE_OF[letter] for letter in spelling]
    return list(token.text.encode())


def chat_logprob(tokenizer: Tokenizer, generation: Generation) -> TokenLogprob:
    def entry(token: Token) -> TopLogprob:
        logprob = token.logprob if token.logprob > _UNLIKELY else _UNLIKELY
        return {"token": token.text, "logprob": logprob, "bytes": token_bytes(tokenizer, token)}

    return {**entry(generation.token), "top_logprobs": [*map(entry, generation.top_tokens)]}


def completion_logprobs(
    tokens: Sequence[Token], rivals: Sequence[Sequence[Token]], offsets: list[int]
) -> CompletionLogprobs:
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [*map(logprob_of, tokens)],
        "top_logprobs": [*map(_likeliest, tokens, rivals)],
        "text_offset": offsets,
    }


def _likeliest(token: Token, rivals: Sequence[Token]) -> dict[str, float] | None:
    """With the token itself. Of two that read alike, the likelier is kept."""
    if logprob_of(token) is None:
        return None
    by_text: dict[str, float] = {}
    for each in sorted(
        [token, *(rival for rival in rivals if rival.id != token.id)], key=lambda each: -each.logprob
    ):
        if (logprob := logprob_of(each)) is not None:
            by_text.setdefault(each.text, logprob)
    return by_text


def offsets_in(text: str, tokens: Sequence[Token]) -> list[int]:
    """Where each of a prompt's tokens starts. One that the tokenizer added takes no room."""
    offsets, place = [], 0
    for token in tokens:
        offsets.append(place)
        spellings = (token.text, token.text.removeprefix(" "))
        unmatched = 0 if token.special else len(token.text)
        length = next((len(each) for each in spellings if text.startswith(each, place)), unmatched)
        place = min(place + length, len(text))
    return offsets
