"""Writes the rules for a schema's values in one notation.

llguidance's lexer takes the longest match and never goes back. So white space belongs to the punctuation
beside it, and is a terminal of its own only around the outermost value.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

import regex

from shard.grammar import numbers
from shard.grammar.kinds import LOOKS_LIKE, Kinds
from shard.grammar.lark import WHITE, Lark
from shard.grammar.members import Member, Outline, members_rule
from shard.grammar.regex.characters import spelt
from shard.grammar.regex.expressions import choice, literal
from shard.grammar.spelling import Quoting, unquoted
from shard.grammar.values import Arrays, Constants, Node, Numbers, Objects, Scalar, Strings
from shard.types import Notation, Pairs

BARE_NAME = r"[^\s:,<{}\[\]](?:[^:,<{}\[\]]*[^\s:,<{}\[\]])?"

_FEW_CHARACTERS = 2000  # in an enum whose letters may all be escaped
_KINDS: dict[type, str] = {
    type(None): "null", bool: "boolean", int: "number", float: "number", Numbers: "number",
    str: "string", Strings: "string", Arrays: "array", Objects: "object",
}  # fmt: skip


class Style(NamedTuple):
    is_full: bool  # every spelling of a value is allowed, and not only the usual one
    was_shown: bool  # the prompt holds the schema
    is_large: bool  # too large for the letters of its names to have escapes


class Rules:
    def __init__(self, lark: Lark, notation: Notation, style: Style) -> None:
        self._lark, self._notation, self._style = lark, notation, style
        self._quotings = [
            Quoting(each, notation.is_python, style.is_full) for each in "\"'"[: 1 + notation.is_python]
        ]
        self._names: dict[Node, str] = {}
        self._unwritten: list[Node] = []
        self._scalars: dict[object, str] = {}  # a large schema repeats its formats and ranges

    def whole(self, root: Node, kinds: Kinds) -> str:
        """The body of a rule for the outermost value."""
        if pairs := self._notation.pairs:
            objects = (option for option in root.options if isinstance(option, Objects))
            body = " | ".join(self._pairs(each, pairs, kinds) for each in objects)
        else:
            body = f"{self._space()} {self._node(root)}"
        while self._unwritten:
            node = self._unwritten.pop()
            bodies = map(self._option, node.options)
            self._lark.add(f"{self._names[node]}: {' | '.join(dict.fromkeys(bodies))}")
        return body

    def _node(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = self._lark.new_name()
            self._unwritten.append(node)
        return self._names[node]

    def _mark(self, expression: str) -> str:
        return self._lark.terminal(f"/{expression}/")

    def _space(self) -> str:
        return self._lark.terminal(f"/{WHITE}/ & /(?s:.+)/") + "?"

    def _option(self, option: Scalar | Arrays | Objects) -> str:
        if isinstance(option, Arrays):
            return self._array(option)
        if isinstance(option, Objects):
            return self._object(option)
        if isinstance(option, Constants):
            return self._scalar(option)
        key = option if isinstance(option, Strings) else json.dumps(option.schema)
        if key not in self._scalars:
            self._scalars[key] = self._scalar(option)
        return self._scalars[key]

    def _scalar(self, option: Scalar) -> str:
        if expression := self._in_one_piece(option):
            return self._lark.terminal(expression)
        assert isinstance(option, Numbers)
        decimals, schema = self._lark.rule(numbers.in_decimals(option.schema)), option.schema
        if self._style.is_full and schema["type"] == "number" and not schema["multipleOf"] % 1:
            return self._lark.rule(f"{decimals} {self._mark(numbers.ZEROS)}?")  # llguidance has no 5.0
        return decimals

    def _in_one_piece(self, option: Scalar) -> str | None:
        if isinstance(option, Numbers):
            return numbers.in_one_piece(option.schema, self._style.is_full)
        if _kind(option) == "string":
            return self._quoted(option)
        assert isinstance(option, Constants)
        return f"/{'|'.join(map(self._constant, option.values))}/"

    def _constant(self, value: bool | float | None) -> str:
        if value is not None and not isinstance(value, bool):
            return numbers.constant(value, self._style.is_full)
        return json.dumps(value) + f"|{value}" * self._notation.is_python

    def _quoted(self, texts: Constants | Strings, spares_letters: bool = False) -> str:
        if quote := spelt(self._notation.quote):
            return f"/{quote}/ ({_as_they_are(texts)} & ~/(?s:.*){quote}(?s:.*)/) /{quote}/"
        spares_letters |= isinstance(texts, Constants) and sum(map(len, texts.values)) > _FEW_CHARACTERS
        quotings = (each._replace(spares_letters=spares_letters) for each in self._quotings)
        quoted = " | ".join(
            each.strings(texts) if isinstance(texts, Strings) else each.constants(texts.values)
            for each in quotings
        )
        if (pairs := self._notation.pairs) and pairs.value_end:  # which ends a value even inside its quotes
            return f"({quoted}) & ~/(?s:.*){spelt(pairs.value_end)}(?s:.*)/"
        return quoted

    def _closing(self, bracket: str) -> str:
        return self._mark(
            WHITE + f"(?:,{WHITE})?" * (self._notation.is_python and self._style.is_full) + bracket
        )

    def _array(self, arrays: Arrays) -> str:
        first, rest, least, most = arrays
        comma, rule = self._mark(f"{WHITE},{WHITE}"), self._lark.rule
        first = first or [rest] * (most != 0)
        further = ""
        if most != len(first):
            counts = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            further = f"{rule(f'{comma} {self._node(rest)}')}{{{counts}}}"
        for place, node in reversed([*enumerate(first)]):
            further = rule(f"{comma * bool(place)} {self._node(node)} {further}") + "?" * (place >= least)
        brackets = [(r"\[", r"\]"), *[(r"\(", r"\)")] * (self._notation.has_tuples and self._style.is_full)]
        bodies = [f"{self._mark(left + WHITE)} {further} {self._closing(right)}" for left, right in brackets]
        return bodies[0] if len(bodies) == 1 else rule(" | ".join(bodies))

    def _object(self, objects: Objects) -> str:
        colon = self._mark(f"{WHITE}:{WHITE}")
        members = []
        for names, node, *role in _members(objects):
            name = self._quoted(names, self._style.is_large)
            if self._notation.quote:
                name += f" | ({_as_they_are(names)} & /{BARE_NAME}/)"
            members.append(Member(self._lark.terminal(name), f"{colon} {self._node(node)}", *role))
        outline = self._outline(objects, self._mark(f"{WHITE},{WHITE}"), self._closing(r"\}"))
        return " ".join([self._mark(rf"\{{{WHITE}"), members_rule(self._lark, members, outline)])

    def _outline(self, objects: Objects, between: str, closing: str) -> Outline:
        is_tacit, is_usual = objects.is_tacitly_open, not self._style.is_full
        # A model that has not seen the schema would otherwise answer under names of its own.
        waits = is_usual or (is_tacit and not self._style.was_shown)
        return Outline(between, closing, objects.needs_another, objects.room, is_tacit, waits, is_usual)

    def _pairs(self, objects: Objects, pairs: Pairs, kinds: Kinds) -> str:
        members = []
        for names, node, *role in _members(objects):
            listed = names.values[0] if isinstance(names, Constants) else None
            if listed is not None and not regex.fullmatch(pairs.name, listed):
                raise ValueError(f"this model's format of a call cannot write the name {listed!r:.40}")
            name = f"/(?:{pairs.before_name})/ ({_as_they_are(names)} & /{pairs.name}/) /{pairs.after_name}/"
            value = self._bare(node, pairs, kinds.of(listed)) if pairs.value_end else self._node(node)
            members.append(Member(self._lark.terminal(name), value, *role))
        between = self._mark(pairs.between) if pairs.between else '""'
        return members_rule(self._lark, members, self._outline(objects, between, self._mark(pairs.closing)))

    def _bare(self, node: Node, pairs: Pairs, kinds: frozenset[str]) -> str:
        """A value up to `value_end`. A string has no quotes, and so must not look like another kind."""
        end, terminal = spelt(pairs.value_end), self._lark.terminal
        unwanted = [f"(?s:.*){end}(?s:.*)"]
        if node.is_anything:
            return terminal(f"(/(?s:.*)/ & ~/{unwanted[0]}/) /{end}/")
        unwanted += sorted({LOOKS_LIKE[kind] for kind in kinds - {"string"}})
        bodies = []
        for option in node.options:
            if _kind(option) not in kinds:
                raise ValueError("its branches give one argument several types, which this model cannot mark")
            if isinstance(option, Constants | Strings) and _kind(option) == "string":
                text = terminal(" & ".join([_as_they_are(option), *(f"~/{each}/" for each in unwanted)]))
                bodies.append(terminal(f"({_padded(text) if pairs.is_padded else text}) /{end}/"))
            elif isinstance(option, Constants | Numbers) and (expression := self._in_one_piece(option)):
                bodies.append(terminal(f"/{WHITE}/ ({expression}) /{WHITE}{end}/"))
            else:
                bodies.append(f"{self._space()} {self._option(option)} {self._mark(WHITE + end)}")
        return self._lark.rule(" | ".join(bodies))


def _members(objects: Objects) -> Iterator[tuple[Constants | Strings, Node, bool, bool]]:
    """Names and their values, with whether they are required, and whether they are listed."""
    required = set(objects.required)
    for name, node in objects.listed.items():
        yield Constants([name]), node, name in required, True
    for names, node in objects.unlisted:
        yield names, node, False, False


def _kind(option: Scalar | Arrays | Objects) -> str:
    return _KINDS[type(option.values[0] if isinstance(option, Constants) else option)]


def _as_they_are(texts: Constants | Strings) -> str:
    if isinstance(texts, Constants):
        texts = Strings(patterns=(choice(map(literal, texts.values)),))
    return unquoted(texts)


def _padded(text: str) -> str:
    """A line break at either end is taken for padding, so the text can have its own only inside one."""
    no_first, no_last = r"~/\n(?s:.*)/", r"~/(?s:.*)\n/"
    return (
        rf"/\n/ {text} /\n/ | /\n/ ({text} & {no_last}) | ({text} & {no_first}) /\n/"
        f" | ({text} & {no_first} & {no_last})"
    )
