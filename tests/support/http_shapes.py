"""The shapes of TGI's replies, and a check of a reply against one.

A shape is a type, a constant, a pattern, a dict with exactly a reply's keys, or a list of its items' shape.
"""

import re
from types import UnionType


class Stream:
    """The shapes of a stream's events in order. Each stands for one event or several in a row."""

    def __init__(self, *shapes):
        self.shapes = shapes


class AnyOf:
    def __init__(self, *shapes):
        self.shapes = shapes


def without_additions(reply):
    """Without the keys that other APIs have and TGI's router lacks."""
    if reply.get("object") in ("model", "list"):
        return {key: reply[key] for key in ("object", "data", "id", "created", "owned_by") if key in reply}
    return {key: value for key, value in reply.items() if key not in ("bytes", "prompt_tokens_details")}


def matches(value, shape):
    if isinstance(shape, AnyOf):
        return any(matches(value, each) for each in shape.shapes)
    if isinstance(shape, type | UnionType):
        return isinstance(value, shape)
    if isinstance(shape, re.Pattern):
        return isinstance(value, str) and bool(shape.search(value))
    if isinstance(shape, Stream):
        rest = list(value)
        for each in shape.shapes:
            before = len(rest)
            while rest and matches(rest[0], each):
                rest.pop(0)
            if len(rest) == before:
                return False
        return not rest
    if isinstance(shape, dict):
        value = without_additions(value) if isinstance(value, dict) else value
        same_keys = isinstance(value, dict) and value.keys() == shape.keys()
        return same_keys and all(matches(value[key], shape[key]) for key in shape)
    if isinstance(shape, list) and shape:
        return isinstance(value, list) and bool(value) and all(matches(item, shape[0]) for item in value)
    return value == shape


def error(words, error_type="validation"):
    return {"error": re.compile(re.escape(words)), "error_type": error_type}


TEXT = {"generated_text": str}
TOKEN = {"id": int, "text": str, "logprob": float, "special": bool}
_ENDING = {"finish_reason": re.compile("^(length|eos_token)$"), "generated_tokens": int, "seed": None}
DETAILS = {**_ENDING, "prefill": [], "tokens": [TOKEN]}
TOKEN_EVENT = {"index": int, "token": TOKEN, "generated_text": None, "details": None}
LAST_EVENT = {**TOKEN_EVENT, **TEXT}
STREAM_DETAILS = {**_ENDING, "input_length": int}
SPAN = {"id": int, "text": str, "start": int, "stop": int}

DONE = "[DONE]"
USAGE = {"prompt_tokens": int, "completion_tokens": int, "total_tokens": int}
LOGPROBS = {"content": [{"token": str, "logprob": float, "top_logprobs": [{"token": str, "logprob": float}]}]}
MODELS = {"object": "list", "data": [{"id": str, "object": "model", "created": 0, "owned_by": str}]}
_ENVELOPE = {"id": str, "created": int, "model": str, "system_fingerprint": str}
_MESSAGE = {"role": "assistant", "content": str}
COMPLETION = {
    **_ENVELOPE,
    "object": "text_completion",
    "choices": [{"index": int, "text": str, "logprobs": None, "finish_reason": str}],
}
CHAT_EVENT = {
    **_ENVELOPE,
    "object": "chat.completion.chunk",
    "choices": [
        {
            "index": 0,
            "delta": AnyOf(_MESSAGE, {"content": str}),
            "logprobs": None,
            "finish_reason": str | None,
        }
    ],
    "usage": None,
}


def chat_shape(**choice):
    usual = {"index": 0, "message": _MESSAGE, "logprobs": None, "finish_reason": str}
    return {**_ENVELOPE, "object": "chat.completion", "choices": [{**usual, **choice}], "usage": USAGE}


CHAT = chat_shape()
