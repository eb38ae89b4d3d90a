"""A client's context-free grammar, in GBNF or Lark, as a part of one of ours."""

import json
import re

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import GbnfToLarkError, gbnf_to_lark

# What llguidance's lexer takes as one piece, so that nothing inside it is syntax.
_OPAQUE = re.compile(r"""(?:\#|//)[^\n]*|"(?:[^"\\\n]|\\.)*"?|/(?:[^/\\]|\\.)*/?""")
_NO_OPTIONS = re.compile(r"%llguidance[ \t]*\{[ \t]*\}")  # which only marks a text as Lark
_REFUSED = {
    r"%json": "write its rules out, or send the schema in place of the grammar",
    r"%(?!ignore|import|if)\w*": "the directives are %import and %ignore",
    r"<[^<>\s]{0,40}>?": "a grammar is about text, so put a token's text in quotes",
    r"@[\w-]*": "no other grammar can be referred to",
    r"\[(?![ \t]*lazy[ \t]*\])[^\[\]]*\][ \t]*(?=:)": "the only option of a rule is [lazy]",
}
_PIECE = re.compile(
    r"""(?P<comment>\#[^\n]*)
    | "(?P<text>(?:[^"\\]|\\.)*)"
    | \[(?P<negation>\^?)(?P<members>(?:[^\]\\]|\\.)*)\]
    | (?P<counts>\{[\s0-9,]*\})
    | (?P<name>[\w-]+)(?P<definition>[ \t]*::=)?
    | (?P<space>\s+)
    | .""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."
_MEMBER = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_SHORT = {"n": "\n", "r": "\r", "t": "\t"}
_ANY = "[\\x00-\U0010ffff]"  # the converter's `.` lacks the line break


def nested(text: str) -> str:
    """The body of a rule. The names inside it are its own. ValueError says why there is none."""
    text = text.removeprefix("\ufeff")
    is_converted = is_gbnf(text)
    lark = as_lark(text) if is_converted else _checked(text)
    # What can be read alone closes no brace but its own.
    if error := LLMatcher.validate_grammar(json.dumps({"grammars": [{"lark_grammar": lark}]})):
        if error.startswith("no start rule"):
            error = "it has neither a rule `root ::= ...` in GBNF nor a rule `start: ...` in Lark"
        raise ValueError(
            re.sub(r"\A(?:at )?([0-9]+)\([0-9]+\): ", "" if is_converted else r"line \1: ", error)
        )
    return f"%lark {{\n{lark}\n}}"


def _checked(lark: str) -> str:
    """llguidance's Lark can also set its options, and name tokens that have no text."""
    syntax = _OPAQUE.sub(lambda found: re.sub(".", " ", found[0]), lark)
    syntax = _NO_OPTIONS.sub(lambda found: " " * len(found[0]), syntax)
    for pattern, advice in _REFUSED.items():
        if found := re.search(pattern, syntax):
            line, written = syntax.count("\n", 0, found.start()) + 1, lark[found.start() : found.end()]
            raise ValueError(f"line {line} has {written!r:.40}, which is not supported: {advice}")
    return lark


def is_gbnf(text: str) -> bool:
    return bool(re.match(r"(?:\s|#[^\n]*\n)*[\w-]+\s*::=", text))


def as_lark(text: str) -> str:
    """GBNF as Lark. llguidance converts it, once it is in a form that its converter gets right.

    ValueError says why there is none.
    """
    # Below a root of ours, a grammar with no recursion becomes one terminal, which is followed exactly.
    plain = f"root ::= g0\n{_Rewriter().rewritten(text)}\n"
    try:
        return gbnf_to_lark(plain)
    except GbnfToLarkError as error:
        line = plain.count("\n", 0, min(error.pos.pos, len(plain) - 1))
        raise ValueError(f"line {line} is not GBNF: {str(error).partition(' at line ')[0]}") from None


class _Rewriter:
    """Keeps each line's number."""

    def __init__(self) -> None:
        self._names = {"root": "g0"}  # the converter would confuse `a-b` with `a_b`, and needs `start` itself
        self._defined: set[str] = set()

    def rewritten(self, text: str) -> str:
        pieces: list[str] = []
        space = ""
        for found in _PIECE.finditer(text):
            if found["space"] or found["comment"]:
                space += "\n" * found[0].count("\n")
                continue
            try:
                piece = self._piece(found, pieces[-1] if pieces else "")
            except ValueError as error:
                line = text.count("\n", 0, found.start()) + 1
                raise ValueError(f"line {line} is not GBNF: {error}") from None
            # A bar may start a line, but the converter reads it only at the end of one.
            pieces += [piece, space] if piece == "|" else [space + " ", piece]
            space = ""
        for name in self._names:
            if name not in self._defined:
                raise ValueError(f"it has no rule named {name!r:.40}")
        return "".join(pieces)

    def _piece(self, found: re.Match[str], previous: str) -> str:
        if name := found["name"]:
            if found["definition"]:
                if name in self._defined:
                    raise ValueError(f"the rule {name!r:.40} is defined twice; join the two with |")
                self._defined.add(name)
            return self._names.setdefault(name, f"g{len(self._names)}") + " ::=" * bool(found["definition"])
        if found["text"] is not None:
            return '"' + "".join(map(_spelt, re.findall(_CHARACTER, found["text"], re.DOTALL))) + '"'
        if found["members"] is not None:
            ranges = ("-".join(map(_spelt, filter(None, ends))) for ends in _MEMBER.findall(found["members"]))
            return f"[{found['negation']}{''.join(ranges)}]"
        if found[0] in '"[':
            raise ValueError(f"a {found[0]} is never closed")
        if found[0] == ")" and previous.endswith(("*", "+", "?", "}")):
            return '"")'  # or the converter would drop the parentheses of (a+)?
        return _ANY if found[0] == "." else found[0]


def _spelt(written: str) -> str:
    """One character, in a way that means the same in a string and in a set."""
    character = written[-1]
    if len(written) > 2:
        if (code := int(written[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            raise ValueError(f"{written} is not a character")
        character = chr(code)
    elif len(written) == 2 and character.isalnum():
        if character not in _SHORT:
            raise ValueError(f"the escape {written} is unknown")
        character = _SHORT[character]
    return character if character.isalnum() or not character.isascii() else f"\\x{ord(character):02x}"
