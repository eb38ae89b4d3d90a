"""Settles what depends on the characters beside it: atomic groups, and the anchors of lines.

llguidance has neither. Each is dropped where it provably changes nothing, and is otherwise refused.
Neighbours are known by their first bytes, as the bits of a number.
"""

import functools
import itertools
import operator

from shard.grammar.regex.characters import first_bytes
from shard.grammar.regex.expressions import (
    EMPTY,
    Anchor,
    Atomic,
    Characters,
    Choice,
    Expression,
    Literal,
    Repeat,
    Sequence,
    anchor,
    choice,
    repeat,
    sequence,
)

_NEWLINE = 1 << ord("\n")


def settled(node: Expression, before: int = 0, after: int = 0, within: Atomic | None = None) -> Expression:
    """The same texts, with no atomic group and with only the anchors of the whole text."""
    if node.is_plain and not within:
        return node
    if isinstance(node, Atomic):
        return settled(node.item, before, after, node)
    _check(node, after, within)
    if isinstance(node, Sequence):
        befores = itertools.accumulate(node.items, lambda bits, item: _last(item, bits), initial=before)
        afters = [
            *itertools.accumulate(node.items[:0:-1], lambda bits, item: _first(item, bits), initial=after)
        ]
        places = zip(node.items, befores, afters[::-1], strict=False)
        return sequence([settled(*place, within) for place in places])
    if isinstance(node, Choice):
        return choice([settled(branch, before, after, within) for branch in node.branches])
    if isinstance(node, Repeat):
        return repeat(_settled_round(node, before, after, within), node.least, node.most)
    if isinstance(node, Anchor) and node.of_line:
        return _settled_line(node, before if node.is_start else after)
    return node


def _settled_round(node: Repeat, before: int, after: int, within: Atomic | None) -> Expression:
    """One round of a repeat, which may have others beside it."""
    item = node.item
    if node.most == 1:
        return settled(item, before, after, within)
    before, again = before | _last(item, 0), _first(item, 0)
    if not isinstance(item, Choice) or node.least > 1 or node.most is not None:
        return settled(item, before, after | again, within)
    # In `(?:[^"]++|"")*+`, two rounds of the first branch are as good as one, so it need not follow itself.
    _check(item, after | again, within)
    firsts, seen, shared = [_first(branch, 0) for branch in item.branches], 0, 0
    for first in firsts:
        seen, shared = seen | first, shared | seen & first
    return choice(
        settled(branch, before, after | again & ~(first & ~shared if _is_run(branch) else 0), within)
        for branch, first in zip(item.branches, firsts, strict=True)
    )


def _is_run(node: Expression) -> bool:
    node = node.item if isinstance(node, Atomic) else node
    return isinstance(node, Repeat) and node.most is None and node.is_plain


def _settled_line(node: Anchor, beside: int) -> Expression:
    if not beside & ~_NEWLINE:
        return EMPTY
    if beside & _NEWLINE:
        raise ValueError(f"the anchor at position {node.position} cannot be enforced for lines: write \\n")
    return anchor(node.is_start, node.position)


def _check(node: Expression, after: int, within: Atomic | None) -> None:
    if within and not _never_gives_back(node, after):
        raise ValueError(
            f"the possessive quantifier or atomic group at position {within.position} cannot be enforced, "
            "since it could take text that what follows it needs: use a plain one"
        )


def _never_gives_back(node: Expression, after: int) -> bool:
    """Whether the next character decides this node's choice, so that the first try is the right one."""
    if isinstance(node, Repeat) and node.least != node.most:
        return not (node.is_lazy or node.item.may_be_empty or _first(node.item, 0) & after)
    if not isinstance(node, Choice):
        return True
    words = sorted(branch.value for branch in node.branches if isinstance(branch, Literal))
    if len(words) == len(node.branches):
        return not any(longer.startswith(word) for word, longer in itertools.pairwise(words))
    earlier = 0
    for branch in node.branches:
        if earlier & (first := _first(branch, after)):
            return False
        earlier |= first
    return not any(branch.may_be_empty for branch in node.branches[:-1])


def _first(node: Expression, after: int) -> int:
    return _edge(node, after, 1)


def _last(node: Expression, before: int) -> int:
    return _edge(node, before, -1)


def _edge(node: Expression, beyond: int, direction: int) -> int:
    """What one can meet first on entering the node, which is what lies beyond if it is empty."""
    if isinstance(node, Literal):
        return 1 << node.value[0 if direction > 0 else -1].encode()[0]
    if isinstance(node, Characters):
        return first_bytes(node.wide)
    if isinstance(node, Anchor):
        return beyond & _NEWLINE if node.is_start == (direction < 0) else beyond
    if isinstance(node, Atomic):
        return _edge(node.item, beyond, direction)
    if isinstance(node, Repeat):
        return _edge(node.item, beyond, direction) | (0 if node.least else beyond)
    if isinstance(node, Choice):
        return functools.reduce(operator.or_, [_edge(each, beyond, direction) for each in node.branches], 0)
    assert isinstance(node, Sequence)
    items = node.items[::direction]
    reach = next((place for place, item in enumerate(items, 1) if not item.may_be_empty), len(items))
    for item in reversed(items[:reach]):
        beyond = _edge(item, beyond, direction)
    return beyond
