"""Reads a client's JSON, once it is known not to be too costly."""

import re

from pydantic_core import from_json

from launcher.limits import MAX_JSON_VALUES

_STRING = re.compile(rb'"[^"]*"')


class TooManyValuesError(ValueError):
    pass


def count_values(text: bytes) -> int:
    """Without building them. An empty array or object counts twice."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = _STRING.sub(b"", unescaped, count=2 * MAX_JSON_VALUES)
    return 1 + sum(map(structure.count, (b",", b"[", b"{")))


def read_json(text: bytes) -> tuple[object, int]:
    """The value, and how many it holds. Raises ValueError, also for nesting deeper than 200.

    The parser holds the interpreter throughout, and 2 MB of empty arrays would take 100 MB.
    """
    if (values := count_values(text)) > MAX_JSON_VALUES:
        raise TooManyValuesError(f"the JSON must have at most {MAX_JSON_VALUES} values")
    # json.loads would let in half a character, which no tokenizer takes.
    return from_json(text, allow_inf_nan=False, cache_strings=False), values
