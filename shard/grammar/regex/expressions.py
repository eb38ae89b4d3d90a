"""A regular expression as a tree. Each node carries its spelling in Rust's syntax."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shard.grammar.regex.characters import ANY, NONE, spelt
from shard.types import MAX_GRAMMAR_CHARACTERS

_LONGEST_SPELLING = 8 * MAX_GRAMMAR_CHARACTERS


@dataclass(slots=True, eq=False)
class Expression:
    text: str
    may_be_empty: bool
    demand: int  # how much text it can insist on. llguidance works through all of it at every token
    is_plain: bool  # it holds no anchor and no atomic group, and so `text` says all that it means


@dataclass(slots=True, eq=False)
class Literal(Expression):
    value: str


@dataclass(slots=True, eq=False)
class Characters(Expression):
    wide: str


@dataclass(slots=True, eq=False)
class Sequence(Expression):
    items: list[Expression]


@dataclass(slots=True, eq=False)
class Choice(Expression):
    branches: list[Expression]


@dataclass(slots=True, eq=False)
class Repeat(Expression):
    item: Expression
    least: int
    most: int | None
    is_lazy: bool


@dataclass(slots=True, eq=False)
class Atomic(Expression):
    """An atomic group or a possessive quantifier."""

    item: Expression
    position: int


@dataclass(slots=True, eq=False)
class Anchor(Expression):
    is_start: bool
    of_line: bool
    allows_last_newline: bool  # as `$` does in Python alone
    position: int


EMPTY: Expression = Sequence("", True, 0, True, [])
NOTHING: Expression = Choice(NONE, False, 0, True, [])


def literal(value: str) -> Expression:
    return Literal(spelt(value), False, len(value), True, value) if value else EMPTY


def characters(narrow: str, wide: str | None = None) -> Expression:
    return Characters(narrow, False, 1, True, wide or narrow)


def atomic(item: Expression, position: int) -> Expression:
    return Atomic(item.text, item.may_be_empty, item.demand, False, item, position)


def anchor(
    is_start: bool, position: int, of_line: bool = False, allows_last_newline: bool = False
) -> Expression:
    return Anchor("", True, 0, False, is_start, of_line, allows_last_newline, position)


def sequence(items: Iterable[Expression]) -> Expression:
    kept, texts, may_be_empty, demand, is_plain = [], [], True, 0, True
    for item in items:
        if item is NOTHING:
            return NOTHING
        if item is not EMPTY:
            kept.append(item)
            texts.append(item.text)
            may_be_empty &= item.may_be_empty
            demand += item.demand
            is_plain &= item.is_plain
    if len(kept) < 2:
        return kept[0] if kept else EMPTY
    _check_length(sum(map(len, texts)))
    return Sequence("".join(texts), may_be_empty, demand, is_plain, kept)


def choice(branches: Iterable[Expression]) -> Expression:
    kept, texts, may_be_empty, demand, is_plain, length = [], [], False, 0, True, 0
    for branch in branches:
        if branch is not NOTHING:
            kept.append(branch)
            texts.append(branch.text)
            may_be_empty |= branch.may_be_empty
            demand = max(demand, branch.demand)
            is_plain &= branch.is_plain
            _check_length(length := length + len(branch.text))
    if len(kept) < 2:
        return kept[0] if kept else NOTHING
    return Choice(f"(?:{'|'.join(texts)})", may_be_empty, demand, is_plain, kept)


def repeat(item: Expression, least: int, most: int | None, is_lazy: bool = False) -> Expression:
    if item is NOTHING and least:
        return NOTHING
    if item is NOTHING or item is EMPTY or most == 0:
        return EMPTY
    if least == most == 1:
        return item
    body = item.text if isinstance(item, Characters | Choice) else f"(?:{item.text})"
    text = f"{body}{{{least},{'' if most is None else most}}}"
    demand = item.demand * max(least, 1)
    return Repeat(text, item.may_be_empty or not least, demand, item.is_plain, item, least, most, is_lazy)


ANY_TEXT = repeat(characters(ANY), 0, None)


def _check_length(length: int) -> None:
    if length > _LONGEST_SPELLING:
        raise ValueError("a pattern is too large once it is spelt out; simplify it")


def with_leaves(node: Expression, change: Callable[[Expression], Expression]) -> Expression:
    """A copy of a tree without atomic groups, in which each literal, set and anchor is changed."""
    if isinstance(node, Sequence):
        return sequence([with_leaves(item, change) for item in node.items])
    if isinstance(node, Choice):
        return choice([with_leaves(branch, change) for branch in node.branches])
    if isinstance(node, Repeat):
        return repeat(with_leaves(node.item, change), node.least, node.most)
    return change(node)
