"""The questions about a schema's small parts that only llguidance can answer."""

import functools
import json
from typing import Any

from llguidance import LLMatcher

from shard.grammar.dialects import Schema
from shard.grammar.matcher import start

_EMPTY = ("Unsatisfiable schema", "NoExtension")
_UNDECIDED = "Unable to determine if regex is empty"
_SHORT_ESCAPES = 'nrbtf\\"'


def json_grammar(schema: str, has_control_characters: bool) -> str:
    # Bounded white space, or a model may pad until it runs out of tokens. With \u a model could spell a
    # listed name anew, and so give it a value that its schema forbids.
    escapes = _SHORT_ESCAPES + "u" * has_control_characters
    options: Any = {"whitespace_pattern": " ", "json_allowed_escapes": escapes}
    return LLMatcher.grammar_from_json_schema(schema, defaults=options)


class Probe:
    """For one schema. It raises ValueError if llguidance cannot read a part, or gives up on it."""

    def __init__(self, has_control_characters: bool) -> None:
        self._is_empty = functools.cache(functools.partial(_is_empty, has_control_characters))
        self._matcher = functools.cache(lambda regex: start(LLMatcher.grammar_from_regex(regex)))

    def is_empty(self, schema: Schema) -> bool:
        """Whether no value can be written. An object counts only if it has a property."""
        return self._is_empty(json.dumps(schema), b'{"' if schema.get("type") == "object" else b"")

    def matches(self, regex: str, text: str) -> bool:
        matcher, tokens = self._matcher(regex).deep_copy(), list(text.encode())
        is_match = matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
        return not _says_empty(matcher.get_error()) and is_match


def _is_empty(has_control_characters: bool, schema: str, opening: bytes) -> bool:
    matcher = start(json_grammar(schema, has_control_characters))
    can_open = matcher.validate_tokens(list(opening)) == len(opening)
    return _says_empty(matcher.get_error()) or not can_open


def _says_empty(error: str) -> bool:
    if error.startswith(_UNDECIDED):
        raise ValueError("its pattern is too involved to combine with its other rules; simplify it")
    if error and not error.startswith(_EMPTY):
        raise ValueError(error)
    return bool(error)
