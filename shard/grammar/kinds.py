"""The kinds of value that a tool's arguments may have. Where strings have no quotes, only these tell."""

from typing import Any, NamedTuple

from shard.grammar.cases import ANYTHING, Case, Cases
from shard.grammar.dialects import simplify
from shard.grammar.document import Document, check_depth
from shard.grammar.numbers import NUMBER

_MOST_COMBINATIONS = 5000  # the front works these out between two tokens
_SPACE = r"[ \t\r\n]*"
LOOKS_LIKE = {
    "null": f"{_SPACE}(?:null|None){_SPACE}",
    "boolean": f"{_SPACE}(?:[tT]rue|[fF]alse){_SPACE}",
    "number": f"{_SPACE}{NUMBER}{_SPACE}",
    "array": rf"{_SPACE}\[(?s:.*)",
    "object": rf"{_SPACE}\{{(?s:.*)",
}


def _kinds(cases: list[Case]) -> frozenset[str]:
    return frozenset(kind for case in cases for kind in case.kinds())


_ALL = _kinds(ANYTHING)


class Kinds(NamedTuple):
    listed: dict[str, frozenset[str]] = {}  # noqa: RUF012 (it is never changed)
    others: frozenset[str] = _ALL

    def of(self, name: str | None) -> frozenset[str]:
        return self.others if name is None else self.listed.get(name, self.others)


def argument_kinds(schema: Any) -> Kinds:
    """At least those that the schema allows, and all of them if it cannot be read."""
    try:
        check_depth(schema)
        document = Document(schema := simplify(schema))
        cases = Cases(document, _MOST_COMBINATIONS)
        listed: dict[str, frozenset[str]] = {}
        others: frozenset[str] = frozenset()
        for case in cases.of(schema):
            properties = [document.field(part, "properties", dict) for part in case.parts]
            for name in {name for each in properties for name in each}:
                cases.spend(len(properties))
                kinds = _kinds(cases.of_all(each.get(name, True) for each in properties))
                listed[name] = listed.get(name, kinds) | kinds
            rules = (part.get("additionalProperties", True) for part in case.parts)
            has_patterns = any("patternProperties" in part for part in case.parts)
            others |= _ALL if has_patterns else _kinds(cases.of_all(rules))
        return Kinds(listed, others)
    except (ValueError, RecursionError):
        return Kinds()
