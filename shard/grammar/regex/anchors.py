"""Turns the anchors of the whole text, wherever they stand, into an expression that has none."""

import itertools

from shard.grammar.regex.expressions import (
    EMPTY,
    NOTHING,
    Anchor,
    Choice,
    Expression,
    Repeat,
    Sequence,
    choice,
    literal,
    repeat,
    sequence,
)

_FREE, _FIRST, _LAST, _ALONE = range(4)  # bits: no text may come before, and none may come after
_GROWTH, _SPARE_LENGTH = 16, 200_000  # of the spellings that are built for a node, against its own

_Ways = dict[int, Expression]  # what a node matches, by what it then demands of the text around it


def without_anchors(node: Expression) -> Expression:
    return choice(_ways(node).values())


def allowing_last_newline(node: Expression, is_last: bool = True) -> Expression:
    """At least what Python matches, where `$` also holds before a newline that ends the text."""
    if node.is_plain:
        return node
    if isinstance(node, Sequence):
        *earlier, last = node.items
        return sequence(
            [*(allowing_last_newline(item, False) for item in earlier), allowing_last_newline(last, is_last)]
        )
    if isinstance(node, Choice):
        return choice([allowing_last_newline(branch, is_last) for branch in node.branches])
    if isinstance(node, Repeat):
        return repeat(allowing_last_newline(node.item, is_last and node.most == 1), node.least, node.most)
    assert isinstance(node, Anchor)
    if not node.allows_last_newline:
        return node
    return sequence([repeat(literal("\n"), 0, 1), node]) if is_last else EMPTY


def _ways(node: Expression) -> _Ways:
    if node.is_plain:
        return {_FREE: node}
    if isinstance(node, Anchor):
        return {_FIRST if node.is_start else _LAST: EMPTY}
    if isinstance(node, Choice):
        return _merged([way for branch in node.branches for way in _ways(branch).items()])
    if isinstance(node, Repeat):
        ways = _rounds(_ways(node.item), node.least, node.most)
        _spend(node, 0, ways)
        return ways
    assert isinstance(node, Sequence)
    ways, spent = {_FREE: EMPTY}, 0
    for is_plain, items in itertools.groupby(node.items, lambda item: item.is_plain):
        for item in [sequence(items)] if is_plain else items:
            ways = _followed(ways, _ways(item))
            spent = _spend(node, spent, ways)
    return ways


def _spend(node: Expression, spent: int, ways: _Ways) -> int:
    """Each anchor copies what stands beside it, and all the copies stay in memory."""
    spent += sum(len(way.text) for way in ways.values())
    if spent > _GROWTH * len(node.text) + _SPARE_LENGTH:
        raise ValueError("a pattern has too many anchors inside it; keep `^` and `$` to its ends")
    return spent


def _followed(earlier: _Ways, later: _Ways) -> _Ways:
    return _merged(
        [
            (ours | theirs, sequence([_unless(theirs & _FIRST, head), _unless(ours & _LAST, tail)]))
            for ours, head in earlier.items()
            for theirs, tail in later.items()
        ]
    )


def _rounds(ways: _Ways, least: int, most: int | None) -> _Ways:
    """One round may hold the start, and one the end. Only empty rounds can lie outside those."""
    free, first, last, alone = (ways.get(demand, NOTHING) for demand in range(4))

    def between(taken: int, is_padded: bool) -> Expression:
        if most is not None and most < taken:
            return NOTHING
        return repeat(free, 0 if is_padded else max(least - taken, 0), None if most is None else most - taken)

    is_padded = first.may_be_empty or last.may_be_empty
    return _merged(
        [
            (_FREE, between(0, False)),
            (_FIRST, sequence([first, between(1, first.may_be_empty)])),
            (_LAST, sequence([between(1, last.may_be_empty), last])),
            (_ALONE, sequence([first, between(2, is_padded), last])),
            (_ALONE, _unless(least > 1 and not (is_padded or free.may_be_empty), alone)),
        ]
    )


def _unless(must_be_empty: int, node: Expression) -> Expression:
    if not must_be_empty:
        return node
    return EMPTY if node.may_be_empty else NOTHING


def _merged(ways: list[tuple[int, Expression]]) -> _Ways:
    merged = {wanted: choice([node for demand, node in ways if demand == wanted]) for wanted in range(4)}
    return {demand: node for demand, node in merged.items() if node is not NOTHING}
