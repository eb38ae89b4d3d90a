"""Regular expressions, respelt for llguidance, which has Rust's syntax. Everything here is linear."""

import re

from shard.limits import MAX_FIXED_LENGTH

_ESCAPE = r"\\(?:[pPxu]\{[^}]{0,64}\}|.)"
_ATOMS = re.compile(
    rf"(?P<escape>{_ESCAPE})|(?P<set>\[\^?\]?[^\]\\]*(?:\\.[^\]\\]*)*\])"
    r"|(?P<count>\{(?=[0-9,])(?P<least>[0-9]*)(?:,(?P<most>[0-9]*))?\}\+?)"
    r"|(?P<look>\(\?<?[=!])|(?P<plain>[^\\\[{}^$.()|]+)|.",
    re.DOTALL,
)
_SET_ATOMS = re.compile(rf"{_ESCAPE}|[\[\]&~]|(?<=-)-", re.DOTALL)
# Rust has no possessive quantifiers, and would repeat the repeat: `a{2}+` would match four letters.
_POSSESSIVE = re.compile(r"(?<=[*+?}])\+")
_ANCHORS = {"^": "^", "$": "$", r"\A": "^", r"\Z": "$"}
_COUNT_DIGITS = 10

# TGI's own shards read a regular expression as Python does, with ASCII classes.
_ASCII = {"d": "0-9", "w": "0-9A-Za-z_", "s": r" \t\n\r\f\v"}
# A schema's pattern is JavaScript's, but many validators use Python's or Rust's idea of white space.
_SPACE_TO_ALL = _ASCII["s"] + r"\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_SPACE_TO_SOME = _SPACE_TO_ALL + r"\x1c-\x1f\x85\ufeff"
_JAVASCRIPT_DOT = r"[^\n\r\u2028\u2029]"


def rust_regex(pattern: str) -> str:
    """A Python-style pattern in Rust's syntax. Anchors go, since the whole output has to match."""
    return _respell(pattern, in_schema=False)


def schema_regex(pattern: str) -> str:
    """A schema's `pattern` in Rust's syntax. It may match anywhere in a string, so anchors stay."""
    return _respell(pattern, in_schema=True)


def without_lookarounds(pattern: str) -> str:
    """A pattern that matches at least as much, with no lookahead, lookbehind or word boundary."""
    kept, depth = [], 0
    for match in _ATOMS.finditer(pattern):
        atom = match[0]
        if depth:
            depth += (atom[0] == "(") - (atom == ")")
        elif match["look"] or atom in (r"\b", r"\B"):
            depth = int(atom[0] == "(")
            kept.append("(?:)")  # a quantifier may follow
        else:
            kept.append(atom)
    return "".join(kept)


def _respell(pattern: str, in_schema: bool) -> str:
    pieces, length = [], _DemandedLength()
    for match in _ATOMS.finditer(pattern):
        if match["look"]:
            raise ValueError(f"the look-around at position {match.start()} of a pattern cannot be enforced")
        length.add(match)
        pieces.append(_translate(match, in_schema))
    return "".join(pieces)


class _DemandedLength:
    """How much text a pattern can insist on. llguidance works through all of it at every token."""

    def __init__(self) -> None:
        self._outer: list[tuple[int, int]] = []
        self._longest_branch = self._branch = self._last = 0

    def add(self, match: re.Match[str]) -> None:
        atom = match[0]
        if atom == "(":
            self._outer.append((self._longest_branch, self._branch))
            self._longest_branch = self._branch = self._last = 0
        elif atom == "|":
            self._longest_branch, self._branch, self._last = max(self._longest_branch, self._branch), 0, 0
        elif atom == ")" and self._outer:
            self._last = max(self._longest_branch, self._branch)
            self._longest_branch, self._branch = self._outer.pop()
            self._branch += self._last
        elif match["count"]:
            if max(len(match["least"]), len(match["most"] or "")) > _COUNT_DIGITS:
                raise ValueError(
                    f"the count at position {match.start()} has more than {_COUNT_DIGITS} digits"
                )
            more = self._last * max(int(match["least"] or 0) - 1, 0)
            self._branch, self._last = self._branch + more, self._last + more
        else:
            self._branch, self._last = self._branch + (len(atom) if match["plain"] else 1), 1
        if self._branch > MAX_FIXED_LENGTH:
            raise ValueError(f"a pattern demands more than {MAX_FIXED_LENGTH} characters, which is the limit")


def _translate(match: re.Match[str], in_schema: bool) -> str:
    atom = match[0]
    if atom in _ANCHORS:
        return _ANCHORS[atom] if in_schema else ""
    if atom == "[":
        raise ValueError(f"the character set at position {match.start()} is never closed")
    if atom == "\\":
        raise ValueError("a pattern ends in a backslash")
    if match["count"] or match["plain"]:
        return _POSSESSIVE.sub("", atom).replace("{,", "{0,")
    if match["set"]:
        negated = atom.startswith("[^")
        inside = _SET_ATOMS.sub(lambda inner: _literal(inner[0], in_schema, negated), atom[1 + negated : -1])
        return f"{atom[: 1 + negated]}{inside}]"
    if atom == "." and in_schema and "(?s" not in match.string[:8]:
        return _JAVASCRIPT_DOT
    return _literal(atom, in_schema) if match["escape"] or atom in ("{", "}") else atom


def _literal(atom: str, in_schema: bool, negated: bool = False) -> str:
    """An escape or a plain character, spelt so that Rust gives it no other meaning."""
    letter = atom[-1]
    if len(atom) == 2 and letter in "dDwWsS":
        members = _ASCII[letter.lower()]
        if in_schema and letter in "sS":
            members = _SPACE_TO_SOME if letter.isupper() != negated else _SPACE_TO_ALL
        return f"[{'^' * letter.isupper()}{members}]"
    if len(atom) > 2 or (letter.isascii() and letter.isalnum()):
        return atom
    return f"\\x{{{ord(letter):x}}}"
