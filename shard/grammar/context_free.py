"""A client's context-free grammar, in GBNF or Lark, as a part of one of ours."""

import json
import re

from llguidance import LLMatcher

from shard.grammar import gbnf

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


def nested(text: str) -> str:
    """The body of a rule. The names inside it are its own. ValueError says why there is none."""
    text = text.removeprefix("\ufeff")
    is_converted = gbnf.is_gbnf(text)
    lark = gbnf.as_lark(text) if is_converted else _checked(text)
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
