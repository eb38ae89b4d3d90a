"""The ways to write a set of strings, as expressions for Lark's terminals."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import regex

from shard.grammar.regex.characters import ANY, first_bytes, spelt
from shard.grammar.regex.expressions import (
    ANY_TEXT,
    Expression,
    Literal,
    characters,
    repeat,
    with_leaves,
)
from shard.grammar.values import Strings

Ranges = Sequence[tuple[int, int]]

_CONTROLS = "".join(map(chr, range(0x20)))
_SHORT = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\\": "\\"}
_PLANE = 0x10000
_LAST = 0x10FFFF
_BESIDE_LETTERS = ((0, 0x2F), (0x3A, 0x40), (0x5B, 0x60), (0x7B, _LAST))


class Quoting(NamedTuple):
    """Strings in quotes, with JSON's escapes."""

    quote: str = '"'
    is_python: bool = False  # with Python's escapes too
    is_full: bool = False  # any character may be escaped, and not only those that must be
    spares_letters: bool = False  # but not the letters and digits of ASCII, which keeps a grammar short

    def strings(self, strings: Strings) -> str:
        quote = self.quote
        if self.is_python and strings == Strings():  # where an escape that Python lacks is a backslash
            apostrophe = "|'[A-Za-z]" * (quote == "'")  # as LFM2's template leaves it
            triple = rf"{quote * 3}(?:{quote}{{0,2}}(?s:[^{quote}\\]|\\.))*{quote * 3}"
            return rf"/{quote}(?s:[^{quote}\\]|\\.{apostrophe})*{quote}|{triple}/"
        spell = (self._replace(is_full=False) if strings.is_hard else self)._escaped
        wanted = f"/{quote}/ ({_all_of(strings._replace(unwanted=()), spell)}) /{quote}/"
        if not strings.unwanted:
            return wanted
        # Only in this form can llguidance allow most of a vocabulary without trying each token.
        return f"({wanted} & ~/{quote}(?:{'|'.join(map(spell, strings.unwanted))}){quote}/)"

    def constants(self, texts: Sequence[str]) -> str:
        return f"/{self.quote}{self.contents(texts)}{self.quote}/"

    def contents(self, texts: Sequence[str]) -> str:
        return f"(?:{'|'.join(spelling for text in texts for spelling in self._spellings(text))})"

    def _spellings(self, text: str) -> Iterator[str]:
        if text.isascii() or not (self.is_full and self.spares_letters):
            yield "".join(_character(self, each) for each in text)
            return
        # llguidance is quick over many values only if they are literal, so each is escaped all over or not.
        for beyond_ascii in (spelt, _in_units):
            yield "".join(_character(self, each) if each.isascii() else beyond_ascii(each) for each in text)

    def _escaped(self, node: Expression) -> str:
        def spelling(leaf: Expression) -> Expression:
            if isinstance(leaf, Literal):
                return characters(f"(?:{''.join(_character(self, each) for each in leaf.value)})")
            return characters(_set(self, leaf.text))

        return with_leaves(node, spelling).text

    def _must_escape(self) -> str:
        return self.quote + "\\" + ("" if self.is_python and self.is_full else _CONTROLS)

    def _escapes(self, ranges: Ranges) -> Iterator[str]:
        """What may follow a backslash, for the characters of these ranges."""
        short = {**_SHORT, self.quote: self.quote}
        if self.is_full:
            short |= {'"': '"'} | ({"/": "/"} if self.quote == '"' else {})
            short |= {"'": "'", "\a": "a", "\v": "v"} if self.is_python else {}
        else:
            ranges = _within(ranges, 0, 0x7F)
        for character, letter in short.items():
            if _within(ranges, ord(character), ord(character)):
                yield spelt(letter)
        if not self.is_full:
            ranges = [each for span in ((0, 7), (11, 11), (14, 31)) for each in _within(ranges, *span)]
        elif self.spares_letters:
            ranges = [each for span in _BESIDE_LETTERS for each in _within(ranges, *span)]
        yield from _numbered("u", _within(ranges, 0, _PLANE - 1), 4)
        yield from _surrogates(_within(ranges, _PLANE, _LAST))
        if self.is_python:
            yield from _numbered("x", _within(ranges, 0, 0xFF), 2)
            yield from _numbered("U", ranges, 8)


def unquoted(strings: Strings) -> str:
    """The strings as they are."""
    return _all_of(strings, lambda node: node.text)


def _all_of(strings: Strings, spell: Callable[[Expression], str]) -> str:
    wanted = list(strings.patterns)
    if strings.least or strings.most is not None:
        wanted.append(repeat(characters(ANY), strings.least, strings.most))
    parts = [f"/(?:{spell(node)})/" for node in wanted or [ANY_TEXT]]
    return " & ".join(parts + [f"~/(?:{spell(node)})/" for node in strings.unwanted])


@functools.lru_cache(maxsize=4096)
def _character(quoting: Quoting, character: str) -> str:
    itself = [] if character in quoting._must_escape() else [spelt(character)]
    if not (quoting.is_full or character.isascii()):  # a short cut, for enums of thousands
        return itself[0]
    return _either(itself, quoting._escapes([(ord(character), ord(character))]))


@functools.lru_cache(maxsize=1024)
def _set(quoting: Quoting, members: str) -> str:
    itself = f"[{members}--[{spelt(quoting._must_escape())}]]"
    return _either([itself], quoting._escapes(_ranges(members, quoting.is_full)))


def _in_units(character: str) -> str:
    return json.dumps(character)[1:-1].replace("\\", "\\\\")


def _either(itself: list[str], escapes: Iterator[str]) -> str:
    escaped = "|".join(escapes)
    return "(?:" + "|".join([*itself, rf"\\(?:{escaped})"]) + ")" if escaped else itself[0]


def _ranges(members: str, is_beyond_ascii: bool) -> Ranges:
    """The numbers of a set's characters, without the surrogates."""
    if members == ANY:
        return [(0, 0xD7FF), (0xE000, _LAST)]
    bits = first_bytes(members)
    if not (is_beyond_ascii and bits >> 0x80):
        return [(run.start(), run.end() - 1) for run in regex.finditer("1+", f"{bits:0256b}"[:-0x81:-1])]
    readable = regex.sub(r"\\x\{(\w+)\}", lambda number: rf"\U{number[1]:0>8}", members)
    runs = [(run.start(), run.end() - 1) for run in regex.finditer(f"(?V1){readable}+", _every_character())]
    return [*_within(runs, 0, 0xD7FF), *_within(runs, 0xE000, _LAST)]


@functools.cache
def _every_character() -> str:
    return "".join("".join(map(chr, range(first, first + _PLANE))) for first in range(0, _LAST, _PLANE))


def _within(ranges: Ranges, least: int, most: int) -> Ranges:
    return [(max(first, least), min(last, most)) for first, last in ranges if first <= most and last >= least]


def _numbered(letter: str, ranges: Ranges, width: int) -> Iterator[str]:
    if ranges:
        yield letter + _hexadecimal(ranges, width)


def _by_lead(ranges: Ranges, size: int) -> dict[tuple[tuple[int, int], ...], list[int]]:
    """Divides each number by `size`, and gathers the quotients that have the same remainders."""
    remainders: dict[int, list[tuple[int, int]]] = {}
    for first, last in ranges:
        for lead in range(first // size, last // size + 1):
            start = lead * size
            remainders.setdefault(lead, []).append((max(first - start, 0), min(last - start, size - 1)))
    leads: dict[tuple[tuple[int, int], ...], list[int]] = {}
    for lead, rests in remainders.items():
        leads.setdefault(tuple(rests), []).append(lead)
    return leads


def _hexadecimal(ranges: Ranges, width: int) -> str:
    if not width:
        return ""
    branches = []
    for rests, leads in _by_lead(ranges, 16 ** (width - 1)).items():
        digits = "".join(sorted({f"{lead:{case}}" for lead in leads for case in "xX"}))
        branches.append((f"[{digits}]" if digits[1:] else digits) + _hexadecimal(rests, width - 1))
    return f"(?:{'|'.join(branches)})" if branches[1:] else branches[0]


def _surrogates(ranges: Ranges) -> Iterator[str]:
    for rests, leads in _by_lead([(first - _PLANE, last - _PLANE) for first, last in ranges], 0x400).items():
        high = _hexadecimal([(0xD800 + lead, 0xD800 + lead) for lead in leads], 4)
        low = _hexadecimal([(0xDC00 + first, 0xDC00 + last) for first, last in rests], 4)
        yield rf"u{high}\\u{low}"
