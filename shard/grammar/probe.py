"""The questions about a schema's small parts that only llguidance can answer."""

import functools
import random
import time

from llguidance import LLMatcher

from shard.grammar.lark import grammar_of, terminal_grammar
from shard.grammar.matcher import STEP_FUEL, gives_up, says_empty, start, take
from shard.grammar.numbers import in_decimals, in_one_piece
from shard.grammar.spelling import Quoting
from shard.grammar.values import Numbers, Strings

_TOO_INVOLVED = "its pattern is too involved to follow, with its counts and bounds on length; simplify it"
_WALKS = (16, 16, 16, 240)  # bytes: short ones to try the branches, and a long one to run up the counts
_REHEARSAL_SECONDS = 0.4  # of CPU
_BYTE_FUEL = STEP_FUEL // 10  # a model's tokens lead to many more states than single bytes do


def grammar_for(values: Numbers | Strings) -> str:
    if isinstance(values, Numbers):
        terminal = in_one_piece(values.schema, is_full=False)
        return terminal_grammar(terminal) if terminal else grammar_of(in_decimals(values.schema))
    return terminal_grammar(Quoting().strings(values))


class Probe:
    """For one request. It raises ValueError if llguidance cannot read a part, or gives up on it."""

    def __init__(self) -> None:
        self._of_strings = functools.cache(grammar_for)
        self._is_empty = functools.cache(_is_empty)
        self._can_follow = functools.cache(_can_follow)
        self._matcher = functools.cache(lambda regex: start(LLMatcher.grammar_from_regex(regex or "(?:)")))

    def is_empty(self, values: Numbers | Strings) -> bool:
        return self._is_empty(
            self._of_strings(values) if isinstance(values, Strings) else grammar_for(values)
        )

    def rehearse(self, strings: Strings) -> None:
        """Tries a set that has members. llguidance meets a pattern's hard parts only on reaching them."""
        if not self._can_follow(self._of_strings(strings)):
            raise ValueError(_TOO_INVOLVED)

    def matches(self, regex: str, text: str) -> bool:
        matcher, tokens = self._matcher(regex).deep_copy(), list(text.encode())
        is_match = take(matcher, tokens) == len(tokens) and matcher.is_accepting()
        return not says_empty(matcher.get_error()) and is_match


def _is_empty(grammar: str) -> bool:
    error = start(grammar).get_error()
    if gives_up(error):
        raise ValueError(_TOO_INVOLVED)
    return says_empty(error)


def _can_follow(grammar: str) -> bool:
    first, rng = start(grammar, fuel=_BYTE_FUEL), random.Random(0)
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
