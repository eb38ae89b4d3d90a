"""A text's tokens for the routes that only tokenise: their places in it, or their number."""

from array import array
from contextlib import suppress
from functools import partial
from itertools import accumulate

from tokenizers import Tokenizer
from typing_extensions import TypedDict

from launcher.front.core.callers import Caller
from launcher.front.core.errors import invalid
from launcher.front.core.reply_writer import Reply, to_json
from launcher.front.core.service import Service
from launcher.limits import LEAST_TOKENIZE_BYTES, TOKENIZE_BYTES_PER_TOKEN
from shard.text import PromptTooLongError

_SPANS_AT_ONCE = 1000
_CHARACTERS_AT_ONCE = LEAST_TOKENIZE_BYTES // 4


class TokenSpan(TypedDict):
    """`start` and `stop` count bytes of UTF-8."""

    id: int
    text: str
    start: int
    stop: int


async def token_spans(
    service: Service,
    caller: Caller,
    adapter: str | None,
    text: str,
    add_special_tokens: bool,
    reply: Reply,
    kept: int | None = None,
) -> str:
    """A list of TokenSpan, as JSON: all, or the last `kept`.

    The work counts as a sequence, and the result against `reply`.
    """
    # At worst each byte is a token, for which the tokenizer takes about 500 bytes.
    most = max(LEAST_TOKENIZE_BYTES, TOKENIZE_BYTES_PER_TOKEN * service.limits.max_input_tokens)
    if (size := len(text.encode())) > most:
        raise invalid(f"a text to tokenize must have at most {most} bytes: send it in parts. Given: {size}")
    tokenizer = service.model.texts(adapter).vocabulary.tokenizer
    with service.places.hold(caller):
        # With their offsets and JSON, tokens cost about four times as much.
        spans = await service.compute(4 * size, partial(_as_json, tokenizer, text, add_special_tokens, kept))
    reply.reserve(len(spans))
    return spans


async def token_count(service: Service, caller: Caller, adapter: str | None, prompt: str) -> int:
    """A prompt that is far too long is counted in parts, to bound the memory. Each cut may add a token."""
    encode = partial(service.model.texts(adapter).vocabulary.encode, add_special_tokens=False)
    with service.places.hold(caller):
        with suppress(PromptTooLongError):
            whole = partial(encode, prompt, limit=service.limits.max_input_tokens)
            return len(await service.compute(len(prompt), whole))
        count = 0
        for start in range(0, len(prompt), _CHARACTERS_AT_ONCE):
            part = prompt[start : start + _CHARACTERS_AT_ONCE]
            count += len(await service.compute(len(part), partial(encode, part)))
        return count


def _as_json(tokenizer: Tokenizer, text: str, add_special_tokens: bool, kept: int | None) -> str:
    [encoding] = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
    ids, offsets = encoding.ids, encoding.offsets
    byte_at = array("q", accumulate((len(character.encode()) for character in text), initial=0))

    def span(index: int) -> TokenSpan:
        start, stop = offsets[index]
        return {"id": ids[index], "text": text[start:stop], "start": byte_at[start], "stop": byte_at[stop]}

    # One call for a whole long list would hold the interpreter's lock, and with it the event loop.
    indices = range(len(ids))[-(kept or len(ids)) :]
    parts = (indices[first : first + _SPANS_AT_ONCE] for first in range(0, len(indices), _SPANS_AT_ONCE))
    return "[" + ",".join(to_json([*map(span, part)])[1:-1] for part in parts) + "]"
