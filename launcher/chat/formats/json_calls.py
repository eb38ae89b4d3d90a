"""The parts that formats share if a call is one JSON object: {"name": NAME, "arguments": {...}}."""

import json
import re
from dataclasses import replace
from typing import Any

from launcher.chat.call_format import CallFormat
from launcher.chat.marks import NAME, Mark, anything, either, mark, maybe

ARGUMENT_KEYS = ("arguments", "parameters")
OTHER_KEYS = ("type", "id")

_OTHER = mark('"', either(*OTHER_KEYS), '"~: "', anything(r"[0-9A-Za-z_.:\-]{0,64}"), '"')
_OTHERS = Mark(f"(?:{mark('~, ', _OTHER).pattern}){{0,2}}")
_START = mark("{~", maybe(_OTHER, "~, "), maybe(_OTHER, "~, "))
_NAMED = mark('"name"~: "', NAME, '"')
_ARGUMENTS = mark('"', either(*ARGUMENT_KEYS), '"~:')

# However the rest is laid out, a call starts so. The group `object` is where it does.
OBJECT_START = mark(Mark("(?P<object>)"), _START, either(_NAMED, _ARGUMENTS))


def json_calls(name: str, opening: Mark, key: str, **fields: Any) -> CallFormat:
    arguments = mark('"', either(key, *ARGUMENT_KEYS), '"~:')._replace(written=f'"{key}": ')
    plain = CallFormat(
        name,
        opening,
        head=mark(_START, _NAMED, _OTHERS, "~, ", arguments),
        tail=mark(_OTHERS, "~}"),
        name_character=r"[^\x22\\\n]|\\.",
        name_last=(mark(_START, arguments), mark(_OTHERS, "~, ", _NAMED)),
    )
    return replace(plain, **fields)


def name_in(spelling: str) -> str | None:
    try:
        return str(json.loads(f'"{spelling}"'))
    except ValueError:
        return None


def call_in(text: str) -> tuple[str, str]:
    """The name, and the arguments as they are written, of an object that is a call. Otherwise ValueError."""
    decoder = json.JSONDecoder(parse_int=float)
    whole, written, place = decoder.decode(text), {}, 0
    for _ in whole:
        key, place = decoder.raw_decode(text, _past_punctuation(text, place, r"\s*[{,]\s*"))
        start = _past_punctuation(text, place, r"\s*:\s*")
        _, place = decoder.raw_decode(text, start)
        written[key] = text[start:place]
    keys = [key for key in whole if key not in ("name", *OTHER_KEYS)]
    is_one_object = len(keys) == 1 and keys[0] in ARGUMENT_KEYS and isinstance(whole[keys[0]], dict)
    if (
        not isinstance(whole.get("name"), str)
        or (keys and not is_one_object)
        or written.keys() != whole.keys()
    ):
        raise ValueError
    return whole["name"], written[keys[0]] if keys else "{}"


def _past_punctuation(text: str, place: int, pattern: str) -> int:
    found = re.compile(pattern).match(text, place)
    assert found, "the text is JSON"
    return found.end()
