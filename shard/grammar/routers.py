"""The regular expression that TGI's routers make of a schema, which they send as if a client wrote it.

They paste each `pattern` into `("...")`, and remove its anchors only if it has `^` first and `$` last. Any
other anchor is meant for the string, and could never hold between quotes.
"""

import re

from shard.grammar.regex.anchors import without_anchors
from shard.grammar.regex.expressions import (
    Choice,
    Expression,
    Literal,
    Repeat,
    Sequence,
    choice,
    repeat,
    sequence,
)
from shard.grammar.regex.neighbours import settled
from shard.grammar.regex.syntax import SET, TOKEN

_OBJECT_OR_ARRAY = re.compile(r"[(?:]*\\[{\[]\(*\[ \]\?.*\[ \]\?\\[}\]]", re.DOTALL)
_PASTED = re.compile(
    rf'(?<!\\)\("(?:\(\?(?P<flags>[aimsux]+)\))?(?P<pattern>(?:[^"\\\[]|\\.|{SET})*)"\)', re.DOTALL
)


def is_from_a_schema(regex: str) -> bool:
    """Known by the routers' spelling of white space, which is `[ ]?` inside each bracket."""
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
