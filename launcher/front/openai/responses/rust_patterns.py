r"""A custom tool's regular expression, which has Rust's syntax, as a schema's pattern for the same texts.

In a schema `\w` is ASCII, `.` leaves out more than `\n`, sets do not nest, and flags cannot stand anywhere.
"""

import re
from dataclasses import dataclass

_ESCAPE = r"\\(?:[pPxuU]\{[^{}]*\}|[pP].|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.?)"
_TOKEN = re.compile(
    r"(?P<flags>\(\?[a-zA-Z-]*[:)])|(?P<open>\((?:\?P?<[\w.\[\]]+>|(?!\?)))"
    rf"|(?P<count>(?:[*+?]|\{{[0-9,\s]+\}})\??)|(?P<anchor>[$^]|\\[Az])|\(\?<?.|{_ESCAPE}|.",
    re.DOTALL,
)
_MEMBER = re.compile(rf"\[:\^?[a-z]+:\]|&&|--|~~|{_ESCAPE}|.", re.DOTALL)
_COMMENTS = re.compile(r"(?:\s+|#.*)*")
_CODE = re.compile(r"\\[xuU]\{?([0-9a-fA-F]{1,8})\}?")
_PROPERTY = re.compile(r"\\([pP])\{?([\w =:-]+)\}?")

_CONTROLS = {"\\" + letter: control for letter, control in zip("afnrtv", "\a\f\n\r\t\v", strict=True)}
_CLASSES = {
    r"\d": r"\p{Nd}", r"\D": r"\P{Nd}", r"\s": r"\p{Space}", r"\S": r"\P{Space}",
    r"\w": r"\p{Alpha}\p{M}\p{Nd}\p{Pc}\u200c\u200d",
    "[:alnum:]": "0-9A-Za-z", "[:alpha:]": "A-Za-z", "[:ascii:]": r"\x00-\x7f", "[:blank:]": r"\t ",
    "[:cntrl:]": r"\x00-\x1f\x7f", "[:digit:]": "0-9", "[:graph:]": "!-~", "[:lower:]": "a-z",
    "[:print:]": " -~", "[:punct:]": r"!-/:-@\[-`{-~", "[:space:]": r"\t-\r ", "[:upper:]": "A-Z",
    "[:word:]": "0-9A-Za-z_", "[:xdigit:]": "0-9A-Fa-f",
}  # fmt: skip


def schema_pattern(definition: str) -> str:
    """ValueError names what cannot be enforced, and where."""
    return _Translation(definition).whole()


@dataclass
class _Group:
    flags: set[str]
    began_caseless: bool

    @property
    def switch(self) -> str:
        """Opens the group that stands for a `(?i)` or `(?-i)` in its midst, if one is in force."""
        if ("i" in self.flags) == self.began_caseless:
            return ""
        return "(?-i:" if self.began_caseless else "(?i:"

    @property
    def end_of_switch(self) -> str:
        return ")" * bool(self.switch)


class _Translation:
    def __init__(self, definition: str) -> None:
        self._definition = definition
        self._start = self._end = 0  # of the last token
        self._groups = [_Group(set(), began_caseless=False)]

    def whole(self) -> str:
        parts, can_repeat = [], False
        while token := self._next(_TOKEN):
            kind, text = token.lastgroup, token[0]
            if kind == "count" and not can_repeat:
                raise self._fault("must follow a character, a set or a group")
            parts.append(self._part(kind, text))
            can_repeat = kind is None and text != "|"
        if len(self._groups) > 1:
            raise ValueError("a group is never closed")
        return f"^(?:{''.join(parts)}{self._groups[0].end_of_switch})$"

    @property
    def _flags(self) -> set[str]:
        return self._groups[-1].flags

    def _next(self, tokens: re.Pattern[str]) -> re.Match[str] | None:
        if "x" in self._flags and (skipped := _COMMENTS.match(self._definition, self._end)):
            self._end = skipped.end()
        if token := tokens.match(self._definition, self._end):
            self._start, self._end = token.span()
        return token

    def _skip(self, text: str) -> bool:
        before = self._start, self._end
        if (token := self._next(_MEMBER)) and token[0] == text:
            return True
        self._start, self._end = before
        return False

    def _fault(self, why: str = "cannot be enforced: write it in another way") -> ValueError:
        return ValueError(
            f"`{self._definition[self._start : self._end][:50]}` at position {self._start} {why}"
        )

    def _part(self, kind: str | None, text: str) -> str:
        group = self._groups[-1]
        if kind in ("flags", "open"):
            return self._opening(text if kind == "flags" else "(?:")
        if kind == "count":
            return "".join(text.split())
        if kind == "anchor":
            return f"(?m:{text})" if "m" in group.flags and len(text) == 1 else text.replace("z", "Z")
        if text == "|":
            return f"{group.end_of_switch}|{group.switch}"
        if text == ")":
            if len(self._groups) == 1:
                raise self._fault("closes no group")
            return self._groups.pop().end_of_switch + ")"
        if text == ".":
            return "(?s:.)" if "s" in group.flags else r"[^\n]"
        if text == "[":
            return self._set()
        if text == r"\W":
            return "[^" + _CLASSES[r"\w"] + "]"
        if text[0] in "({":
            raise self._fault()
        return f"[{members}]" if (members := self._class(text)) else re.escape(self._character(text))

    def _opening(self, text: str) -> str:
        group = self._groups[-1]
        added, _, removed = map(set, text[2:-1].partition("-"))
        if added - set("imsuxU") or removed - set("imsxU"):
            raise self._fault("has a flag that cannot be enforced: use only i, m, s, x and U")
        flags = (group.flags | added) - removed
        if text[-1] == ")":
            ending, group.flags = group.end_of_switch, flags
            return ending + group.switch
        self._groups.append(_Group(flags, "i" in flags))
        return _Group(flags, "i" in group.flags).switch or "(?:"

    def _set(self) -> str:
        parts, depth, is_first = ["[^" if self._skip("^") else "["], 1, True
        while depth:
            if not (token := self._next(_MEMBER)):
                raise ValueError("a set of characters is never closed")
            text = token[0]
            if text == "[":
                depth += 1
                if self._skip("^"):
                    raise self._fault("negates a set inside another: list the characters in one set")
            elif text == "]" and not is_first:
                depth -= 1
            else:
                parts.append(self._class(text) or self._range(text))
            is_first = text == "["
        return "".join(parts) + "]"

    def _range(self, text: str) -> str:
        first, before = re.escape(self._character(text)), self._end
        if self._skip("-") and (last := self._next(_MEMBER)) and last[0] != "]":
            return f"{first}-{re.escape(self._character(last[0]))}"
        self._end = before
        return first

    def _class(self, text: str) -> str:
        """The members of the class that this names, if it names one."""
        if not (found := _PROPERTY.fullmatch(text)):
            return _CLASSES.get(text, "")
        if "i" in self._flags:  # Rust would add its members' other cases
            raise self._fault("cannot be enforced under the flag i: put it inside `(?-i:...)`")
        return f"\\{found[1]}{{{found[2].replace(':', '=').replace('-', '_')}}}"

    def _character(self, text: str) -> str:
        if (code := _CODE.fullmatch(text)) and (number := int(code[1], 16)) < 0x110000:
            if not 0xD800 <= number < 0xE000:
                return chr(number)
        elif len(text) == 1 or text in _CONTROLS:
            return _CONTROLS.get(text, text)
        elif len(text) == 2 and text[0] == "\\" and not (text[1].isalnum() or text[1] in "<>"):
            return text[1]
        raise self._fault()
