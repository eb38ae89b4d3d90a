"""The sets of values that a schema comes down to, whatever notation they are then written in."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shard.grammar.dialects import Schema
from shard.grammar.regex.expressions import Expression


class Constants(NamedTuple):
    values: list[Any]  # all of one kind


class Numbers(NamedTuple):
    schema: Schema  # a type, bounds and a step


class Strings(NamedTuple):
    least: int = 0
    most: int | None = None
    patterns: tuple[Expression, ...] = ()  # each matches the whole string
    unwanted: tuple[Expression, ...] = ()  # and none of these does
    is_hard: bool = False  # llguidance can follow it, but with little to spare


Scalar = Constants | Numbers | Strings


@dataclass(eq=False)
class Node:
    """The values that one place in the output may have. Once translated, each can be finished."""

    options: "list[Scalar | Arrays | Objects]" = field(default_factory=list)
    is_anything: bool = False
    can_finish: bool = False


class Arrays(NamedTuple):
    first: list[Node]
    rest: Node
    least: int
    most: int | None


class Objects(NamedTuple):
    listed: dict[str, Node]
    required: list[str]
    unlisted: list[tuple[Strings, Node]]  # the names that the model chooses, with their values
    needs_another: bool  # beyond the required properties
    room: int | None  # for so many beyond them
    is_tacitly_open: bool  # the schema lists properties, and says nothing of others
