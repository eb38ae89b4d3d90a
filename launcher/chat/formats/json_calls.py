"""The parts that formats share if a call is one JSON object: {"name": NAME, "arguments": {...}}."""

import json
import re
from dataclasses import replace
from typing import Any

from launcher.chat.call_format import CallFormat
from launcher.chat.marks import NAME, Mark, anything, either, mark, maybe, optional

ARGUMENT_KEYS = ("arguments", "parameters")
OTHER_KEYS = ("type", "id")

_LABEL = anything(r"[0-9A-Za-z_.:\-]{0,64}")
_TYPE = mark('"type"~: "', either("function", _LABEL), '"')
_ID = mark('"id"~: "', _LABEL, '"')
_OTHERS = Mark(f"(?:{mark('~, ', either(_TYPE, _ID)).pattern}){{0,2}}")
_START = mark("{~", maybe(_ID, "~, "), optional(_TYPE, "~, "), maybe(_ID, "~, "))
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
    decoder, written, place = json.JSONDecoder(parse_int=float, object_pairs_hook=list), [], 0
    for key, value in decoder.decode(text):
        _, place = decoder.raw_decode(text, _past_punctuation(text, place, r"\s*[{,]\s*"))
        start = _past_punctuation(text, place, r"\s*:\s*")
        _, place = decoder.raw_decode(text, start)
        written += [(key, value if key == "name" else text[start:place])] * (key not in OTHER_KEYS)
    names = [value for key, value in written if key == "name"]
    key, arguments = next((each for each in written if each[0] != "name"), (ARGUMENT_KEYS[0], "{}"))
    is_call = len(names) == 1 and len(written) <= 2 and key in ARGUMENT_KEYS and arguments.startswith("{")
    if not (is_call and isinstance(names[0], str)):
        raise ValueError
    return names[0], arguments


def _past_punctuation(text: str, place: int, pattern: str) -> int:
    found = re.compile(pattern).match(text, place)
    assert found, "the text is JSON"
    return found.end()
