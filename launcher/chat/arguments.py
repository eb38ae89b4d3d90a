"""Reads a call's arguments in the model's notation, and gives them as JSON text while they are written."""

import json
from collections.abc import Callable
from contextlib import suppress

import regex

from launcher.chat.marks import compiled, exact
from launcher.chat.unread import Ended, Reading, Unread
from shard.grammar.kinds import LOOKS_LIKE, Kinds
from shard.grammar.lark import WHITE
from shard.grammar.numbers import NUMBER
from shard.grammar.rules import BARE_NAME
from shard.types import Notation, Pairs

Write = Callable[[str], object]

_SPACE = regex.compile(r"[ \t\r\n]*")
_JSON_EVENT = regex.compile(r"[^\s0-9truefalsnE.+\-:,\[\]]")  # outside a string
_IN_JSON_STRING = regex.compile(r'["\\]')
_ONE = regex.compile(r"(?s:.)")
_SCALAR = regex.compile(f"{NUMBER}|true|false|null|True|False|None")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"[": "]", "{": "}", "(": ")"}
_NAME = regex.compile(f"({BARE_NAME}){WHITE}:")
_HEX = "[0-9a-fA-F]"
_ESCAPE = regex.compile(
    rf"\\(?:u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|u(?![dD][89a-fA-F]){_HEX}{{4}}|x{_HEX}{{2}}"
    rf"|U00(?:0{_HEX}|10){_HEX}{{4}}(?<!0000[dD][89a-fA-F]..)|[0-7]{{1,3}}|(?s:.))"
)
_SHORT = dict(zip("abfnrtv\\'\"\n", [*"\a\b\f\n\r\t\v\\'\"", ""], strict=True))


class MalformedError(Exception):
    """The text is no value. That can be so only where no grammar held it."""


def read_arguments(
    unread: Unread, notation: Notation, kinds: Callable[[], Kinds], write: Write
) -> Reading[None]:
    if notation.pairs:
        yield from _Transcriber(unread, notation, write).pairs(notation.pairs, kinds)
    else:
        yield from unread.match(_SPACE)
        yield from read_json_object(unread, write)


def read_json_object(unread: Unread, write: Write) -> Reading[None]:
    """As it is written. Only its strings and braces are followed."""
    depth, is_in_string = 0, False
    while (yield from unread.until(_IN_JSON_STRING if is_in_string else _JSON_EVENT, write)):
        write(sign := unread.take(1))
        if sign == '"':
            is_in_string = not is_in_string
        elif is_in_string:
            if not (yield from unread.until(_ONE, write)):
                break
            write(unread.take(1))
        elif sign not in "{}":
            raise MalformedError
        elif not (depth := depth + (1 if sign == "{" else -1)):
            return
    raise Ended


def _inside_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _unescaped(escape: str, quote: str) -> str:
    """As Python reads it, with JSON's further escapes between double quotes."""
    letter = escape[1]
    if letter in "01234567":
        return chr(int(escape[1:], 8))
    if len(escape) > 2:
        return json.loads(f'"{escape}"') if letter == "u" else chr(int(escape[2:], 16))
    return "/" if (letter, quote) == ("/", '"') else _SHORT.get(letter, escape)


class _Transcriber:
    def __init__(self, unread: Unread, notation: Notation, write: Write) -> None:
        self._unread, self._notation, self._write = unread, notation, write
        self._opening_quote = compiled(exact(notation.quote).pattern or "'{3}|\"{3}|[\"']")

    def pairs(self, pairs: Pairs, kinds: Callable[[], Kinds]) -> Reading[None]:
        closing = compiled(pairs.closing)
        named = compiled(f"(?:{pairs.between})?{pairs.before_name}({pairs.name}){pairs.after_name}")
        opening = "{"
        while not (yield from self._unread.match(closing)):
            if self._unread.may_become(closing):
                raise Ended
            name = (yield from self._expect(named))[1]
            self._write(f'{opening}"{_inside_string(name)}": ')
            opening = ", "
            yield from self._bare(pairs, kinds().of(name)) if pairs.value_end else self.value()
        self._write("{}" if opening == "{" else "}")

    def value(self) -> Reading[None]:
        """Any depth of it, and so with no recursion."""
        closers: list[str] = []
        comma, needs_name, has_value = "", False, False
        while True:
            yield from self._unread.match(_SPACE)
            sign = yield from self._next()
            if closers and sign == closers[-1]:  # with no comma before it, as Python allows one
                self._write(self._unread.take(1).replace(")", "]"))
                comma, needs_name, has_value = "", False, True
                closers.pop()
            elif has_value:
                if self._unread.take(1) != ",":
                    raise MalformedError
                comma, needs_name, has_value = ", ", closers[-1] == "}", False
            else:
                self._write(comma)
                comma = ""
                if needs_name:
                    needs_name = False
                    yield from self._name()
                elif sign in "[{" or (sign == "(" and self._notation.has_tuples):
                    self._write(self._unread.take(1).replace("(", "["))
                    closers.append(_CLOSERS[sign])
                    needs_name = sign == "{"
                else:
                    has_value = True
                    if not (yield from self._string()):
                        scalar = (yield from self._expect(_SCALAR))[0]
                        self._write(_CONSTANTS.get(scalar, scalar))
            if not closers:
                return

    def _next(self) -> Reading[str]:
        if found := (yield from self._unread.peek(_ONE)):
            return str(found[0])
        raise Ended

    def _expect(self, pattern: regex.Pattern) -> Reading[regex.Match]:
        if found := (yield from self._unread.match(pattern)):
            return found
        raise Ended if self._unread.may_become(pattern) else MalformedError

    def _name(self) -> Reading[None]:
        if (yield from self._string()):
            yield from self._expect(compiled(f"{WHITE}:"))
        elif self._notation.quote:
            self._write(f'"{_inside_string((yield from self._expect(_NAME))[1])}"')
        else:
            raise MalformedError
        self._write(": ")

    def _string(self) -> Reading[bool]:
        if not (opening := (yield from self._unread.match(self._opening_quote))):
            return False
        self._write('"')
        if self._notation.quote:
            yield from self._up_to(self._opening_quote, self._write_text)
        else:
            yield from self._with_escapes(opening[0])
        self._write('"')
        return True

    def _with_escapes(self, quote: str) -> Reading[None]:
        # LFM2's template does not escape an apostrophe, and no string of Python's ends before a letter.
        event, apostrophe = compiled(rf"\\|{quote}"), compiled("'[A-Za-z]" if quote == "'" else "(?!)")
        while (yield from self._unread.until(event, self._write_text)):
            if inside := (yield from self._unread.match(apostrophe)):
                self._write_text(inside[0])
            elif (yield from self._next()) == quote[0]:
                self._unread.take(len(quote))
                return
            else:
                self._write_text(_unescaped((yield from self._expect(_ESCAPE))[0], quote))
        raise Ended

    def _write_text(self, text: str) -> None:
        self._write(_inside_string(text))

    def _up_to(self, end: regex.Pattern, passed: Write) -> Reading[None]:
        if not (yield from self._unread.until(end, passed)):
            raise Ended
        yield from self._unread.match(end)

    def _bare(self, pairs: Pairs, kinds: frozenset[str]) -> Reading[None]:
        padding = r"\n?" * pairs.is_padded
        end = compiled(padding + exact(pairs.value_end).pattern)
        yield from self._unread.match(compiled(padding))
        if kinds == {"string"}:
            self._write('"')
            yield from self._up_to(end, self._write_text)
            self._write('"')
        else:
            parts: list[str] = []
            yield from self._up_to(end, parts.append)
            self._write(self._typed("".join(parts), kinds))

    def _typed(self, text: str, kinds: frozenset[str]) -> str:
        """Where a string is allowed, it is one unless it looks like another kind that is."""
        if "string" not in kinds or any(
            compiled(LOOKS_LIKE[kind]).fullmatch(text) for kind in kinds - {"string"}
        ):
            with suppress(ValueError, RecursionError):  # most are JSON, which this reads far faster
                json.loads(text, parse_int=float, parse_constant=int)
                return text.strip()
            whole, parts = Unread(), list[str]()
            whole.add(text)
            whole.has_ended = True
            with suppress(Ended, MalformedError, ValueError, RecursionError):
                next(_Transcriber(whole, self._notation, parts.append).value(), None)
                json.loads(value := "".join(parts), parse_int=float)
                if not whole.rest.strip():
                    return value
        return f'"{_inside_string(text)}"'
