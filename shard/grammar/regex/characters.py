"""Sets of characters in Rust's syntax. Engines differ on some, so each has a narrow and a wide spelling."""

import bisect
import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from llguidance import LLMatcher

from shard.grammar.matcher import says_empty, start

ANY = r"[\x00-\x{10ffff}]"
NONE = r"[^\x00-\x{10ffff}]"
_NOT_ITSELF = re.compile(r"[^0-9A-Za-z_\"',:=]")
_SURROGATES = range(0xD800, 0xE000)
_CASED_PLANES = 0x20000


class Dialect(NamedTuple):
    r"""The least and the most that \d, \w and \s hold for those who will read the output."""

    least: Mapping[str, str]
    most: Mapping[str, str]
    line_ends: str = r"\n"  # what `.` leaves out for any of them


_ASCII = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\t-\r\x20"}
_WIDE_SPACES = r"\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
# Rust's own \w lacks some of Python's, such as a half.
_PYTHON = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": rf"\t-\r\x1c-\x20\x85{_WIDE_SPACES}"}

ASCII = Dialect(_ASCII, _ASCII)
# TGI's own shards have ASCII classes, and a client that checks the output in Python has Unicode ones.
WHOLE_OUTPUT = Dialect(_ASCII, _PYTHON)
# A schema's pattern is JavaScript's by the standard, and Python's to jsonschema.
IN_SCHEMA = Dialect(
    _ASCII | {"s": _ASCII["s"] + _WIDE_SPACES},
    _PYTHON | {"s": _PYTHON["s"] + r"\ufeff"},
    line_ends=r"\n\r\u2028\u2029",
)


class Members(NamedTuple):
    """What stands between a set's brackets."""

    ranges: tuple[tuple[int, int], ...] = ()
    classes: str = ""  # the letters of \d, \D and their like
    properties: str = ""  # \p{...} as it was written, since only Rust has them


def spelt(text: str) -> str:
    return _NOT_ITSELF.sub(lambda match: _escape(ord(match[0])), text)


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x100 else f"\\x{{{code:x}}}"


def spellings(members: Members, is_negated: bool, ignores_case: bool, dialect: Dialect) -> tuple[str, str]:
    """The characters that every reader takes to be in the set, and those that any does."""
    listed = _spelt_ranges(members.ranges) + members.properties
    if ignores_case:
        listed += spelt(_other_cases(members.ranges, dialect is ASCII))

    def reading(classes: Mapping[str, str]) -> str:
        named = "".join(
            classes[letter] if letter.islower() else f"[^{classes[letter.lower()]}]"
            for letter in members.classes
        )
        return f"[{'^' * is_negated}{listed + named or NONE}]"

    least, most = reading(dialect.least), reading(dialect.most)
    if least == most or members.classes.islower():
        return (most, least) if is_negated else (least, most)
    return f"[{least}&&{most}]", f"[{least}{most}]"


def _spelt_ranges(ranges: Iterable[tuple[int, int]]) -> str:
    """Without surrogates, which no text holds and Rust cannot name."""
    pieces = []
    for first, last in ranges:
        first = _SURROGATES.stop if first in _SURROGATES else first
        last = _SURROGATES.start - 1 if last in _SURROGATES else last
        if first <= last:
            pieces.append(spelt(chr(first)) + f"-{spelt(chr(last))}" * (first < last))
    return "".join(pieces)


def _other_cases(ranges: tuple[tuple[int, int], ...], is_ascii: bool) -> str:
    codes, cases = _cases()
    listed = {
        chr(code)
        for first, last in ranges
        for code in codes[bisect.bisect_left(codes, first) : bisect.bisect_right(codes, last)]
    }
    if is_ascii:
        others = {each.swapcase() for each in listed if each.isascii()}
    else:
        others = {other for each in listed for other in cases[_folded(each)]}
    return "".join(sorted(others - listed))


@functools.cache
def _cases() -> tuple[list[int], dict[str, list[str]]]:
    """The letters that have a case, and those that are alike when it is ignored."""
    letters = [each for each in map(chr, range(_CASED_PLANES)) if each.lower() != each.upper()]
    cases: dict[str, list[str]] = {}
    for letter in letters:
        cases.setdefault(_folded(letter), []).append(letter)
    return list(map(ord, letters)), cases


def _folded(letter: str) -> str:
    """As Python's `re` pairs letters. Rust would keep the Turkish i's apart."""
    return letter.lower()[0].upper()


@functools.lru_cache(maxsize=1024)
def first_bytes(members: str) -> int:
    """A bit for each byte with which a character of the set can start."""
    matcher = start(LLMatcher.grammar_from_regex(members))
    return 0 if says_empty(matcher.get_error()) else int.from_bytes(matcher.compute_bitmask()[:32], "little")


@functools.lru_cache(maxsize=1024)
def holds(members: str, character: str) -> bool:
    encoded = character.encode()
    if not first_bytes(members) >> encoded[0] & 1:
        return False
    return len(encoded) == 1 or start(LLMatcher.grammar_from_regex(members)).consume_tokens(list(encoded))
