"""The objects and arrays of a case, with all of its parts merged."""

from dataclasses import dataclass
from typing import Any

from shard.grammar.cases import ANYTHING, Case, Cases
from shard.grammar.dialects import Schema
from shard.grammar.patterns import Pattern
from shard.grammar.probe import Probe
from shard.grammar.scalars import Scalars
from shard.types import MAX_OPTIONAL_PROPERTIES, MAX_PROPERTIES

_OPENING = {"additionalProperties", "patternProperties", "minProperties"}

Patterns = dict[tuple[Pattern, ...], list[Case]]  # one pattern may have several spellings


@dataclass
class Members:
    case: Case
    listed: dict[str, list[Case]]
    required: dict[str, None]
    patterns: Patterns
    rest: list[Case]  # for a name that is not listed and matches no pattern
    least: int
    most: int | None
    is_tacit: bool = False  # it lists properties, and says nothing of others


@dataclass
class Items:
    first: list[list[Case]]
    rest: list[Case]
    least: int
    most: int | None

    def at(self, place: int) -> list[Case]:
        return self.first[place] if place < len(self.first) else self.rest


class Containers:
    def __init__(self, cases: Cases, scalars: Scalars, probe: Probe, is_open: bool) -> None:
        self._is_open = is_open
        self._cases = cases
        self._scalars = scalars
        self._probe = probe
        self._document = cases.document

    def members(self, case: Case, is_rival: bool = False) -> Members:
        """As the schema has them."""
        field, required = self._document.field, self._cases.required(case)
        names = (
            dict.fromkeys(name for part in case.parts for name in field(part, "properties", dict)) | required
        )
        for what, count, limit in (
            ("properties", len(names), MAX_PROPERTIES),
            ("optional properties", len(names) - len(required), MAX_OPTIONAL_PROPERTIES),
        ):
            if count > limit:
                raise self._document.fault(
                    case.parts[0], f"an object has {count} {what}, and the limit is {limit}"
                )
        patterns = self._patterns(case)
        rest = self._cases.of_all(part.get("additionalProperties", True) for part in case.parts)
        listed = {name: self._member(case, name, widely=is_rival) for name in names}
        return Members(case, listed, required, patterns, rest, *self._cases.size_range(case, "Properties"))

    def _patterns(self, case: Case) -> Patterns:
        spellings: dict[str, list[Pattern]] = {}
        schemas: dict[str, dict[int, list[Any]]] = {}  # by pattern, and then by part
        for place, part in enumerate(case.parts):
            for written, schema in self._document.field(part, "patternProperties", dict).items():
                self._cases.spend(len(case.parts))
                pattern = self._scalars.pattern(part, written)
                spellings.setdefault(pattern.narrow.text, []).append(pattern)
                schemas.setdefault(pattern.narrow.text, {}).setdefault(place, []).append(schema)
        return {
            tuple(spellings[text]): self._cases.of_all(
                schema
                for place, part in enumerate(case.parts)
                for schema in by_part.get(place, [part.get("additionalProperties", True)])
            )
            for text, by_part in schemas.items()
        }

    def members_to_write(self, case: Case) -> Members:
        members = self.members(case)
        keys = {key for part in case.parts for key in part}
        members.is_tacit = "properties" in keys and not keys & _OPENING
        if members.is_tacit and not self._is_open:
            members.rest = self._cases.of(False)
        return members

    def member(self, members: Members, name: str) -> list[Case]:
        """At least the values that this property may have."""
        if name in members.listed:
            return members.listed[name]
        return self._member(members.case, name, widely=True) if members.patterns else members.rest

    def _member(self, case: Case, name: str, widely: bool) -> list[Case]:
        """Where validators differ on whether a pattern matches, both schemas apply, or else neither."""
        schemas, matches = [], self._probe.matches
        for part in case.parts:
            patterns = part.get("patternProperties", {})
            self._cases.spend(1 + len(patterns))
            if is_known := name in part.get("properties", ()):
                schemas.append(part["properties"][name])
            for written, schema in patterns.items():
                pattern = self._scalars.pattern(part, written)
                if matches(pattern.wide.text, name):
                    is_sure = matches(pattern.narrow.text, name)
                    is_known |= is_sure or widely
                    schemas += [schema] * (is_sure or not widely)
            if not is_known:
                schemas.append(part.get("additionalProperties", True))
        return self._cases.of_all(schemas)

    def items(self, case: Case) -> Items:
        rules = [rule for part in case.parts for rule in self._item_rules(part)]
        length = max((len(first) for first, _ in rules), default=0)
        self._cases.spend(length * len(rules))
        first = [
            self._cases.of_all(first[place] if place < len(first) else rest for first, rest in rules)
            for place in range(length)
        ]
        rest = self._cases.of_all(rest for _, rest in rules) if rules else ANYTHING
        return Items(first, rest, *self._cases.size_range(case, "Items"))

    def _item_rules(self, part: Schema) -> list[tuple[list[Any], Any]]:
        """Schemas for the first items, and one for the others. Before draft 2020, `items` could be either."""
        items, prefix = part.get("items", True), self._document.field(part, "prefixItems", list)
        if isinstance(items, list):
            return [(items, part.get("additionalItems", True)), (prefix, True)]
        return [(prefix, items)] if self._document.has_prefix_items else [([], items), (prefix, True)]
