r"""Python 3.11's syntax. Python's own parser is private, and that of 3.10 has no possessive quantifiers.

A few spellings that Python refuses are read too, since schemas have them and all other engines agree on
them: \p{...}, \x{...}, \u{...}, \z, (?<name>...), and a hyphen beside a class in a set.
"""

import contextlib
import functools
import re
import sys
import unicodedata
from dataclasses import dataclass, field

from shard.grammar.regex.characters import ANY, ASCII, WHOLE_OUTPUT, Dialect, Members, spellings
from shard.grammar.regex.expressions import (
    Expression,
    anchor,
    atomic,
    characters,
    choice,
    literal,
    repeat,
    sequence,
)
from shard.types import MAX_GRAMMAR_DEPTH

_ESCAPE = (
    r"\\(?:[pPxuN]\{[^{}]{0,100}\}|[pP][A-Z]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}"
    r"|[0-7]{3}|0[0-7]?|.)"
)
SET = r"\[(?:\^|(?!\^))(?:\]|(?!\]))[^\]\\]*(?:\\.[^\]\\]*)*\]"
_TOKENS = (
    rf"(?P<set>{SET})|(?P<close>\))|(?P<bar>\|)"
    r"|(?P<count>(?:[*+?]|\{(?=[0-9,])[0-9]*(?:,[0-9]*)?\})[?+]?)"
    r"|(?P<comment>\(\?\#[^)\\]*(?:\\.[^)\\]*)*\))|(?P<look>\(\?<?[=!]|\\[bB])"
    r"|(?P<flags>\(\?[a-zA-Z]*(?:-[a-zA-Z]+)?[:)])|(?P<open>\((?:\?P?<[^\W\d]\w*>|\?>|(?!\?)))"
    rf"|(?P<anchor>[$^]|\\[AZz])|(?P<escape>{_ESCAPE})|(?P<other>.)"
)
_SPECIAL = r"\\\[{$^.()|*+?"
TOKEN = re.compile(rf"(?P<plain>[^{_SPECIAL}]+)|{_TOKENS}", re.DOTALL)
_VERBOSE_TOKEN = re.compile(
    rf"(?P<plain>[^{_SPECIAL}#\s]+)|(?P<space>\s+|\#[^\n\\]*(?:\\.[^\n\\]*)*)|{_TOKENS}", re.DOTALL | re.ASCII
)
_MEMBER = rf"\\[0-7]{{1,3}}|{_ESCAPE}|."
_RANGE = re.compile(rf"({_MEMBER})(?:-({_MEMBER}))?", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROLS = dict(zip("abfnrtv", b"\a\b\f\n\r\t\v", strict=True))
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_COUNT_DIGITS = 10
_LARGEST_COUNT = 2**32 - 2


class _Fault(ValueError):
    """Its message has a place for the position."""


@dataclass
class _Group:
    flags: frozenset[str]
    position: int
    is_atomic: bool = False
    branches: list[Expression] = field(default_factory=list)
    items: list[Expression] = field(default_factory=list)

    def whole(self) -> Expression:
        node = choice([*self.branches, sequence(self.items)]) if self.branches else sequence(self.items)
        return atomic(node, self.position) if self.is_atomic else node


def parse(pattern: str, dialect: Dialect) -> Expression:
    """ValueError says what is wrong, and where."""
    atom = functools.cache(functools.partial(_atom, dialect=dialect))  # a long pattern has few distinct ones
    outer: list[_Group] = []
    group, end, last_kind, run = _Group(frozenset(), 0), 0, None, ""
    while token := (_VERBOSE_TOKEN if "x" in group.flags else TOKEN).match(pattern, end):
        kind, text, position, end = token.lastgroup, token[0], end, token.end()
        try:
            if kind in ("comment", "space"):
                continue
            if kind in ("plain", "set", "escape", "other"):
                group.items.append(atom(text, kind == "plain", group.flags))
                run = text
            elif kind == "count":
                if last_kind not in ("plain", "set", "escape", "other", "close"):
                    raise _Fault("the quantifier at position {} has nothing to repeat")
                if last_kind == "plain" and len(run) > 1:
                    group.items[-1:] = [atom(part, True, group.flags) for part in (run[:-1], run[-1])]
                group.items[-1] = _repeated(group.items[-1], text, position)
            elif kind == "bar":
                group.branches.append(sequence(group.items))
                group.items = []
            elif kind == "close":
                if not outer:
                    raise _Fault("the `)` at position {} closes no group")
                outer[-1].items.append(group.whole())
                group = outer.pop()
            elif kind == "anchor":
                of_line = "m" in group.flags and len(text) == 1
                group.items.append(anchor(text in ("^", r"\A"), position, of_line, text == "$"))
            elif kind == "look":
                raise _Fault("the look-around or word boundary at position {} cannot be enforced")
            elif text[-1] == ")":
                if outer or group.branches or group.items or "-" in text or text == "(?)":
                    raise _Fault(
                        "the flags at position {} must start the pattern, or enclose a part as (?i:...)"
                    )
                group.flags = _flags(text, group.flags)
            elif len(outer) < MAX_GRAMMAR_DEPTH:
                outer.append(group)
                flags = _flags(text, group.flags) if kind == "flags" else group.flags
                group = _Group(flags, position, is_atomic=text == "(?>")
            else:
                raise ValueError(f"groups are nested more than {MAX_GRAMMAR_DEPTH} deep, which is the limit")
        except _Fault as fault:
            raise ValueError(str(fault).format(position)) from None
        last_kind = kind
    if outer:
        raise ValueError(f"there is an unclosed group at position {group.position}")
    return group.whole()


def _flags(opening: str, flags: frozenset[str]) -> frozenset[str]:
    added, _, removed = map(set, opening[2:-1].partition("-"))
    if added - set("aimsux") or removed - set("imsx") or added & removed or added >= set("au"):
        raise _Fault("the flags at position {} are not Python's: a or u, i, m, s and x")
    return (flags - {"a"} if "u" in added else flags) - removed | added


def _repeated(item: Expression, quantifier: str, position: int) -> Expression:
    count, mode = (quantifier[:-1], quantifier[-1]) if quantifier[1:][-1:] in ("?", "+") else (quantifier, "")
    least, most = _SIGNS.get(count) or _bounds(count[1:-1])
    node = repeat(item, least, most, is_lazy=mode == "?")
    return atomic(node, position) if mode == "+" else node


def _bounds(count: str) -> tuple[int, int | None]:
    numbers = count.split(",")
    if max(map(len, numbers)) > _COUNT_DIGITS:
        raise _Fault(f"the count at position {{}} has more than {_COUNT_DIGITS} digits")
    least, most = int(numbers[0] or 0), int(numbers[-1]) if numbers[-1] else None
    if not least <= (least if most is None else most) <= _LARGEST_COUNT:
        raise _Fault(f"the counts at position {{}} must be in order, and at most {_LARGEST_COUNT}")
    return least, most


def _atom(text: str, is_plain: bool, flags: frozenset[str], dialect: Dialect) -> Expression:
    if is_plain or text == "{":
        return _literal(text, flags)
    if text == ".":
        return characters(ANY) if "s" in flags else characters(f"[^{dialect.line_ends}]", r"[^\n]")
    if text[0] == "\\":
        if len(text) == 2 and text[1] in "123456789":
            raise _Fault("the back-reference at position {} cannot be enforced")
        member = _member(text)
        if isinstance(member, Members):
            return _set(member, False, flags, dialect)
        return _literal(chr(member), flags)
    if text == "[":
        raise _Fault("the character set at position {} is never closed")
    if text == "(":
        raise _Fault("the group at position {} refers back to another, or is of no kind that Python has")
    is_negated = text.startswith("[^")
    return _set(_members(text[1 + is_negated : -1]), is_negated, flags, dialect)


def _literal(text: str, flags: frozenset[str]) -> Expression:
    if _SURROGATE.search(text):
        raise _Fault("the surrogate at position {} is half a character: write the character itself")
    if "i" not in flags:
        return literal(text)
    return sequence([_in_any_case(code, flags) for code in map(ord, text)])


@functools.lru_cache(maxsize=1024)
def _in_any_case(code: int, flags: frozenset[str]) -> Expression:
    return _set(Members(((code, code),)), False, flags, WHOLE_OUTPUT)  # dialects differ only in classes


def _set(members: Members, is_negated: bool, flags: frozenset[str], dialect: Dialect) -> Expression:
    return characters(*spellings(members, is_negated, "i" in flags, ASCII if "a" in flags else dialect))


def _members(inside: str) -> Members:
    ranges, named = [], []
    for first, last in _RANGE.findall(inside):
        ends = [_member(text) for text in (first, last) if text]
        codes = [end for end in ends if isinstance(end, int)]
        if codes != ends:
            named += [end for end in ends if isinstance(end, Members)]
            ranges += [(code, code) for code in [*codes, *b"-"[: bool(last)]]]
        elif codes[0] > codes[-1]:
            raise _Fault("a range in the character set at position {} runs backwards")
        else:
            ranges.append((codes[0], codes[-1]))
    classes, properties = "".join(each.classes for each in named), "".join(each.properties for each in named)
    return Members(tuple(ranges), classes, properties)


def _member(text: str) -> int | Members:
    """A character's number, or the class that an escape names."""
    if text[0] != "\\":
        return ord(text)
    if text == "\\":
        raise ValueError("a pattern ends in a backslash")
    letter, rest = text[1], text[2:].strip("{}")
    if letter in "dDwWsS":
        return Members(classes=letter)
    if letter in "pP" and re.fullmatch(r"[\w =]+", rest):
        return Members(properties=f"\\{letter}{{{rest}}}")
    if letter in "xuU" and re.fullmatch("[0-9a-fA-F]+", rest) and int(rest, 16) <= sys.maxunicode:
        return int(rest, 16)
    if letter in "01234567" and int(text[1:], 8) <= 0xFF:
        return int(text[1:], 8)
    if letter == "N":
        with contextlib.suppress(
            KeyError, TypeError, UnicodeError
        ):  # a name may stand for several characters
            return ord(unicodedata.lookup(rest))
    if letter in _CONTROLS or not (letter.isascii() and letter.isalnum()):
        return _CONTROLS.get(letter, ord(letter))
    raise _Fault(f"Python has no such escape as the \\{letter} at position {{}}")
