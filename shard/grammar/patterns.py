"""A client's regular expression, or a schema's pattern, as a plain expression in Rust's syntax."""

import functools
import re

from shard.grammar.regex.anchors import allowing_last_newline, without_anchors
from shard.grammar.regex.characters import ANY, IN_SCHEMA, WHOLE_OUTPUT, Dialect, first_bytes
from shard.grammar.regex.expressions import (
    ANY_TEXT,
    NOTHING,
    Characters,
    Choice,
    Expression,
    Literal,
    Repeat,
    Sequence,
    characters,
    choice,
    repeat,
    sequence,
    with_leaves,
)
from shard.grammar.regex.neighbours import settled
from shard.grammar.regex.syntax import SET, TOKEN, parse
from shard.types import MAX_FIXED_LENGTH

_SHORT, _FEW_COUNTS = 32, 100
_LATE_FLAGS = re.compile(r"\A\^(\(\?[is]+\))")  # pydantic, Go and Java allow `^(?i)`
_OBJECT_OR_ARRAY = re.compile(r"[(?:]*\\[{\[]\(*\[ \]\?.*\[ \]\?\\[}\]]", re.DOTALL)
_PASTED = re.compile(
    rf'(?<!\\)\("(?:\(\?(?P<flags>[aimsux]+)\))?(?P<pattern>(?:[^"\\\[]|\\.|{SET})*)"\)', re.DOTALL
)


def rust_regex(pattern: str) -> str:
    """Only texts that pass Python's `re.fullmatch`. ValueError says why that cannot be enforced."""
    if is_from_a_schema(pattern):
        node = anchored_in_strings(_read(with_patterns_grouped(pattern), WHOLE_OUTPUT))
    else:
        node = _read(pattern, WHOLE_OUTPUT)
    node = without_anchors(settled(node))
    if node is NOTHING:
        raise ValueError("no text can match it, since a `^` has text before it or a `$` has text after it")
    return node.text or "(?:)"


class Pattern:
    """A schema's pattern, which may match anywhere in a string. Validators differ on some strings."""

    def __init__(self, pattern: str) -> None:
        anything = first_bytes(ANY)
        self._node = settled(_read(_LATE_FLAGS.sub(r"\1^", pattern), IN_SCHEMA), anything, anything)
        self.narrow = _anywhere(self._node)  # the strings that match for every validator

    def may_be_hard(self, least: int, has_other_rules: bool) -> bool:
        """Whether llguidance must search far to know that a string can end, or keep many counts at once."""
        is_long = has_other_rules and max(least, self._node.demand) > _SHORT
        return is_long or _counts(self._node) > _FEW_COUNTS

    @functools.cached_property
    def wide(self) -> Expression:
        """At least the strings that match for any validator."""
        widened = with_leaves(
            self._node, lambda leaf: characters(leaf.wide) if isinstance(leaf, Characters) else leaf
        )
        return _anywhere(allowing_last_newline(widened))


def without_lookarounds(pattern: str) -> str:
    """A pattern that matches at least as much, with no lookahead, lookbehind or word boundary."""
    kept, depth = [], 0
    for token in TOKEN.finditer(pattern):
        opens = token[0][0] == "(" and token[0][-1] != ")"
        if depth:
            depth += opens - (token[0] == ")")
        elif token["look"]:
            depth = int(opens)
            kept.append("(?:)")  # a quantifier may follow
        else:
            kept.append(token[0])
    return "".join(kept)


def _read(pattern: str, dialect: Dialect) -> Expression:
    node = parse(pattern, dialect)
    if node.demand > MAX_FIXED_LENGTH:
        raise ValueError(f"a pattern demands more than {MAX_FIXED_LENGTH} characters, which is the limit")
    return node


def _anywhere(node: Expression) -> Expression:
    return without_anchors(sequence([ANY_TEXT, node, ANY_TEXT]))


def _counts(node: Expression, rounds: int = 1) -> int:
    """The largest product of counts that lie one inside another. A set that is counted alone is easy."""
    if isinstance(node, Repeat) and (rounds > 1 or not isinstance(node.item, Characters)):
        return _counts(node.item, rounds * (node.most or node.least or 1))
    inner = node.items if isinstance(node, Sequence) else node.branches if isinstance(node, Choice) else []
    return max((_counts(each, rounds) for each in inner), default=rounds)


def is_from_a_schema(regex: str) -> bool:
    """Whether one of TGI's routers made it of a schema. They spell white space `[ ]?` inside each bracket.

    They paste each `pattern` into `("...")`, and remove its anchors only if it has `^` first and `$` last.
    Any other anchor is meant for the string, and could never hold between quotes.
    """
    return bool(_OBJECT_OR_ARRAY.match(regex))


def with_patterns_grouped(regex: str) -> str:
    """Keeps the quotes out of the branches and flags of a pattern that cannot be read as it was pasted."""

    def grouped(pasted: re.Match[str]) -> str:
        flags, pattern = pasted["flags"] or "", pasted["pattern"]
        if flags or any(token["anchor"] for token in TOKEN.finditer(pattern)):
            return f'("(?{flags}:{pattern})")'
        return pasted[0]

    return _PASTED.sub(grouped, regex)


def anchored_in_strings(node: Expression) -> Expression:
    """Reads each of those groups as a text of its own."""
    if node.is_plain:
        return node
    if isinstance(node, Sequence):
        match node.items:
            case [Literal(value='"') as quote, pattern, Literal(value='"')]:
                return sequence([quote, without_anchors(settled(pattern)), quote])
        return sequence([anchored_in_strings(item) for item in node.items])
    if isinstance(node, Choice):
        return choice([anchored_in_strings(branch) for branch in node.branches])
    if isinstance(node, Repeat):
        return repeat(anchored_in_strings(node.item), node.least, node.most, node.is_lazy)
    return node
