"""Logprobs in the two forms of OpenAI's API."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders

from launcher.front.core.reply_parts import logprob_of
from launcher.front.openai.replies import CompletionLogprobs, TokenLogprob, TopLogprob
from shard.byte_level import BYTE_OF
from shard.types import Generation, Token

_UNLIKELY = -9999.0  # what OpenAI gives for minus infinity, which JSON lacks
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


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
