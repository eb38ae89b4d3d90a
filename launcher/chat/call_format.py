"""How a model writes its calls:

opening head ARGUMENTS tail (separator head ARGUMENTS tail)* closing
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import regex

from launcher.chat.marks import NAME, Mark, compiled, either, exact, mark
from launcher.chat.sandbox import template_json
from launcher.limits import MAX_NAME_CHARACTERS
from shard.grammar.lark import WHITE
from shard.types import Notation, Pairs

T = TypeVar("T")
Call = tuple[str, Any]  # a tool's name and its arguments

WORD = r"[^\s<>\[\]{}()\x22\x27]"


class Members(NamedTuple):
    """Arguments that are no JSON object. `Pairs` says what the fields mean."""

    before_name: Mark
    name: str
    after_name: Mark
    between: Mark
    closing: Mark
    value_end: str = ""
    is_padded: bool = False


@dataclass(frozen=True)
class CallFormat:
    name: str
    opening: Mark  # may hold NAME too
    head: Mark  # holds NAME, and ends with text that nothing could extend
    tail: Mark = Mark()  # noqa: RUF009 (it is immutable)
    separator: Mark | None = None  # None: each call has an opening of its own
    closing: Mark = Mark()  # noqa: RUF009
    bare_opening: Mark | None = None  # will do in place of the opening, at the start of a reply
    unopened_end: Mark | None = None  # after words, a call that lacks its opening needs this and its closing
    is_only_at_start: bool = False
    lists_several: bool = False  # one call is written bare, and several in brackets
    name_character: str = WORD
    reserved_names: tuple[str, ...] = ()
    doubles_names: bool = False  # the model may call `f` as `f.f`
    name_last: tuple[Mark, Mark] | None = None  # for a JSON object: its parts around the arguments

    members: Members | None = None  # None: the arguments are a JSON object
    is_python: bool = False  # these two are as in `Notation`
    quote: str = ""
    write_value: Callable[[Any], str] = template_json

    @cached_property
    def notation(self) -> Notation:
        fields: Any = [each.pattern if isinstance(each, Mark) else each for each in self.members or ()]
        return Notation(self.is_python, self.quote, Pairs(*fields) if fields else None)

    @property
    def is_json(self) -> bool:
        """Whether a whole call is one JSON object, with the name among its strings."""
        return self.name_last is not None

    @cached_property
    def first_opening(self) -> Mark:
        """At the start of a reply."""
        if self.bare_opening is None:
            return mark("~", self.opening)
        usual = self.bare_opening if self.is_json else self.opening
        return mark("~", usual._replace(pattern=f"(?:{self.opening.pattern}|{self.bare_opening.pattern})"))

    @cached_property
    def link(self) -> Mark:
        """From one call's arguments to the next one's head."""
        anew = mark(self.closing, "\n", self.opening)
        return mark(self.tail, anew if self.separator is None else either(self.separator, anew))

    def can_spell(self, name: str) -> bool:
        is_word = self.is_json or bool(compiled(f"{self.name_character}+").fullmatch(name))
        return is_word and name not in self.reserved_names

    def by_spelling(self, named: Mapping[str, T]) -> dict[str, T]:
        """With the further names by which the model may call these tools."""
        doubled = {f"{name}.{name}": each for name, each in named.items() if self.doubles_names}
        return {**named, **{name: each for name, each in doubled.items() if name not in named}}

    def reading(self, *parts: Mark) -> regex.Pattern:
        """A pattern for these marks, in which the group `name` takes any name."""
        name = f"(?P<name>(?:{self.name_character}){{1,{MAX_NAME_CHARACTERS}}}+)"
        return compiled(mark(*parts).pattern.replace(NAME.pattern, name))

    def is_used_in(self, text: str, name: str) -> bool:
        """Whether the text has a call of this tool, up to its first argument."""
        first = mark(self.members.before_name).pattern if self.members else WHITE + r"\{"
        opening = self.first_opening if self.is_only_at_start else self.opening
        pattern = self.reading(opening, self.head, Mark(first))
        return any(found["name"] == name for found in pattern.finditer(text))

    def write(self, calls: Sequence[Call]) -> str:
        is_list = self.lists_several and len(calls) > 1
        opening, closing = (exact("["), exact("]")) if is_list else (self.first_opening, self.closing)
        written = (self._call(self.link if place else opening, *call) for place, call in enumerate(calls))
        return ("".join(written) + self.tail.written + closing.written).strip()

    def _call(self, lead: Mark, name: str, arguments: Any) -> str:
        name = json.dumps(name, ensure_ascii=False)[1:-1] if self.is_json else name
        return mark(lead, self.head).written.replace(NAME.written, name) + self._arguments(arguments)

    def _arguments(self, arguments: Any) -> str:
        if not (members := self.members):
            return template_json(arguments)
        padding, pairs = "\n" * members.is_padded, []
        for name, value in arguments.items() if isinstance(arguments, dict) else [("arguments", arguments)]:
            text = value if members.value_end and isinstance(value, str) else self.write_value(value)
            named = members.before_name.written + name + members.after_name.written
            pairs.append(named + padding + text + padding + members.value_end)
        ending = members.between.written if pairs and members.value_end else ""
        return members.between.written.join(pairs) + ending + members.closing.written
