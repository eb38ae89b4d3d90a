"""The questions about a schema's small parts that only llguidance can answer."""

import functools
import json
import random
import time
from typing import Any

from llguidance import LLMatcher

from shard.grammar.dialects import Schema
from shard.grammar.matcher import STEP_FUEL, says_empty, start, take

_UNDECIDED = "Unable to determine if regex is empty"
_TOO_INVOLVED = "its pattern is too involved to follow, with its counts and bounds on length; simplify it"
_WALKS = (16, 16, 16, 240)  # bytes: short ones to try the branches, and a long one to run up the counts
_REHEARSAL_SECONDS = 0.4  # of CPU
_BYTE_FUEL = STEP_FUEL // 10  # a model's tokens lead to many more states than single bytes do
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
        self._can_follow = functools.cache(functools.partial(_can_follow, has_control_characters))
        self._matcher = functools.cache(lambda regex: start(LLMatcher.grammar_from_regex(regex)))

    def is_empty(self, schema: Schema) -> bool:
        """Whether no value can be written. An object counts only if it has a property."""
        return self._is_empty(json.dumps(schema), b'{"' if schema.get("type") == "object" else b"")

    def rehearse(self, schema: Schema) -> None:
        """Tries a string that has values. llguidance meets a pattern's hard parts only on reaching them."""
        if not self._can_follow(json.dumps(schema)):
            raise ValueError(_TOO_INVOLVED)

    def matches(self, regex: str, text: str) -> bool:
        matcher, tokens = self._matcher(regex).deep_copy(), list(text.encode())
        is_match = take(matcher, tokens) == len(tokens) and matcher.is_accepting()
        return not says_empty(matcher.get_error()) and is_match


def _is_empty(has_control_characters: bool, schema: str, opening: bytes) -> bool:
    matcher = start(json_grammar(schema, has_control_characters))
    if matcher.get_error().startswith(_UNDECIDED):
        raise ValueError(_TOO_INVOLVED)
    can_open = take(matcher, list(opening)) == len(opening)
    return says_empty(matcher.get_error()) or not can_open


def _can_follow(has_control_characters: bool, schema: str) -> bool:
    first, rng = start(json_grammar(schema, has_control_characters), fuel=_BYTE_FUEL), random.Random(0)
    deadline = time.thread_time() + _REHEARSAL_SECONDS
    for length in _WALKS:
        matcher = first.deep_copy()
        for _ in range(length):
            bits = int.from_bytes(matcher.compute_bitmask()[:32], "little")
            if matcher.is_error() or time.thread_time() > deadline:
                return False
            if matcher.is_accepting():
                break
            bits = bits & ~(1 << ord('"')) or bits  # which would end the string
            turn = rng.randrange(128)
            bits = bits >> turn << turn or bits
            matcher.consume_token((bits & -bits).bit_length() - 1)
    return True
