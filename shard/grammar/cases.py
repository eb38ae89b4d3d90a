"""Expands $ref, allOf, anyOf, oneOf and enum, until a schema is a list of cases that hold none of them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shard.grammar.dialects import Schema
from shard.grammar.document import Document
from shard.types import MAX_ENUM_VALUES, MAX_FIXED_LENGTH, MAX_GRAMMAR_DEPTH, MAX_SCHEMA_COMBINATIONS

# The keywords that we enforce, by the kind of value that they speak of.
KEYWORDS = {
    "null": set(),
    "boolean": set(),
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {
        "properties", "patternProperties", "additionalProperties", "required",
        "minProperties", "maxProperties",
    },
}  # fmt: skip
# Those that no grammar can follow, and the kind that they speak of, where it is only one.
UNENFORCEABLE = {
    **dict.fromkeys(("uniqueItems", "contains", "unevaluatedItems"), "array"),
    **dict.fromkeys(("propertyNames", "unevaluatedProperties"), "object"),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), "object"),
    **dict.fromkeys(("if", "$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy")),
}
_CONSTRAINING = set(UNENFORCEABLE).union(*KEYWORDS.values())
_ALL_TYPES = frozenset({*KEYWORDS, "integer"})
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}

Values = dict[tuple[str, Any], Any]  # keyed with the type, since True == 1 in Python


class _DemandedTag(dict[str, Any]):
    """A part that binds what we write, although the schema does not say it."""


class Case(NamedTuple):
    """One way to satisfy a schema."""

    types: frozenset[str] = _ALL_TYPES  # "number" comes with "integer", except for constants
    values: Values | None = None  # the scalars allowed by `const` and `enum`
    parts: tuple[Schema, ...] = ()  # whose KEYWORDS all apply
    rivals: tuple[tuple[Schema, Any], ...] = ()  # a schema with `oneOf` or `not`, and one that must not match

    def kinds(self) -> list[str]:
        return [
            kind for kind in KEYWORDS if kind in self.types or (kind == "number" and "integer" in self.types)
        ]

    def as_validated(self) -> "Case":
        return self._replace(parts=tuple(part for part in self.parts if not isinstance(part, _DemandedTag)))


_ANY = Case()
ANYTHING = [_ANY]


class Cases:
    """The same schemas always give the same list, so a list's identity stands for a set of values."""

    def __init__(self, document: Document, most: int = MAX_SCHEMA_COMBINATIONS) -> None:
        self._most = most
        self.document = document
        self._of_one: dict[int, tuple[Schema, list[Case]]] = {}  # holds each, so its id stays unique
        self._of_all: dict[tuple[int, ...], list[Case]] = {}
        self._expanding: set[int] = set()
        self._nothing: list[Case] = []
        self._combinations = 0

    def spend(self, combinations: int) -> None:
        self._combinations += combinations
        if self._combinations > self._most:
            raise ValueError(
                f"its references and unions expand to more than {self._most} combinations, which is the limit"
            )

    def of_all(self, schemas: Iterable[Any]) -> list[Case]:
        factors = {id(cases): cases for cases in map(self.of, schemas) if cases is not ANYTHING}
        if (key := tuple(factors)) not in self._of_all:
            self._of_all[key] = self._product(factors.values())
        return self._of_all[key]

    def of(self, schema: Any) -> list[Case]:
        if isinstance(schema, bool):
            return ANYTHING if schema else self._nothing
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {schema!r:.40}")
        if id(schema) not in self._of_one:
            if id(schema) in self._expanding:
                raise self.document.fault(
                    schema, "a $ref leads back to itself, with no property or item between"
                )
            if len(self._expanding) > MAX_GRAMMAR_DEPTH:
                raise ValueError(
                    f"a chain of $ref has more than {MAX_GRAMMAR_DEPTH} links, which is the limit"
                )
            self._expanding.add(id(schema))
            self._of_one[id(schema)] = schema, self._product(self._factors(schema))
            self._expanding.remove(id(schema))
        return self._of_one[id(schema)][1]

    def _factors(self, schema: Schema) -> list[list[Case]]:
        """In the order of the keywords, which decides the order of an object's properties."""
        field, factors = self.document.field, []
        own = [Case(self._types(schema), parts=() if _CONSTRAINING.isdisjoint(schema) else (schema,))]
        if own == ANYTHING:
            own = ANYTHING
        for key, value in schema.items():
            if key == "properties":
                factors.append(own)
            elif key == "$ref":
                factors.append(self.of(self.document.target(schema)))
            elif key == "allOf":
                factors += map(self.of, field(schema, key, list))
            elif key in ("anyOf", "oneOf"):
                factors.append(self._union(schema, key))
            elif key in ("const", "enum"):
                factors.append(
                    self._constants(schema, [value] if key == "const" else field(schema, key, list))
                )
            elif key == "not":
                factors.append([Case(rivals=((schema, value),))])
        return factors if "properties" in schema else [own, *factors]

    def _types(self, schema: Schema) -> frozenset[str]:
        if "type" not in schema:
            return _ALL_TYPES
        names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        for name in names:
            if not isinstance(name, str) or name not in _ALL_TYPES:
                raise self.document.fault(
                    schema, f"the type {name!r:.40} is none of {', '.join(sorted(_ALL_TYPES))}"
                )
        return frozenset([*names, "integer"] if "number" in names else names)

    def _constants(self, schema: Schema, constants: list[Any]) -> list[Case]:
        if len(constants) > MAX_ENUM_VALUES:
            raise self.document.fault(
                schema, f"`enum` has {len(constants)} values, and the limit is {MAX_ENUM_VALUES}"
            )
        values, cases = {}, []
        for value in constants:
            if isinstance(value, dict):
                listed = {name: {"const": each} for name, each in value.items()}
                cases += self.of(
                    {
                        "type": "object",
                        "properties": listed,
                        "required": [*value],
                        "additionalProperties": False,
                    }
                )
            elif isinstance(value, list):
                items = [{"const": each} for each in value]
                cases += self.of(
                    {"type": "array", "items": items, "minItems": len(value), "maxItems": len(value)}
                )
            elif isinstance(value, str) and len(value) > MAX_FIXED_LENGTH:
                cause = f"a constant has {len(value)} characters, and the limit is {MAX_FIXED_LENGTH}"
                raise self.document.fault(schema, cause)
            else:
                values[_key(value)] = _key(value)[1]
        return [Case(frozenset(name for name, _ in values), values), *cases] if values else cases

    def _union(self, schema: Schema, key: str) -> list[Case]:
        written = self.document.field(schema, key, list)
        branches = [self.of(branch) for branch in written]
        self.spend(sum(map(len, branches)))
        # pydantic does not require a tag that has a default, yet cannot read a value that lacks it.
        tag = (
            schema["discriminator"].get("propertyName")
            if isinstance(schema.get("discriminator"), dict)
            else None
        )
        if isinstance(tag, str):
            branches = [[self._requiring(case, tag) for case in branch] for branch in branches]
        if key == "anyOf" or self._are_tagged(branches):
            return [case for branch in branches for case in branch]
        self.spend(len(branches) * sum(map(len, branches)))
        rivals = [(schema, branch) for branch in written]
        return [
            case._replace(rivals=(*case.rivals, *rivals[:place], *rivals[place + 1 :]))
            for place, branch in enumerate(branches)
            for case in branch
        ]

    def _requiring(self, case: Case, name: str) -> Case:
        is_listed = any(name in self.document.field(part, "properties", dict) for part in case.parts)
        return case._replace(parts=(*case.parts, _DemandedTag(required=[name]))) if is_listed else case

    def _are_tagged(self, branches: list[list[Case]]) -> bool:
        """Whether constants tell the branches apart. That is usual, and saves comparing each pair."""
        cases = [case for branch in branches for case in branch]
        if all(case.values is not None for case in cases):
            return _are_distinct([case.values or {} for case in cases])
        if any(case.types != {"object"} for case in cases):
            return False
        tags = [self._tags(case) for case in cases]
        return any(
            all(name in each for each in tags) and _are_distinct([each[name] for each in tags])
            for name in tags[0]
        )

    def _tags(self, case: Case) -> dict[str, Values]:
        required, tags = self.required(case), {}
        for part in case.parts:
            listed = self.document.field(part, "properties", dict)
            self.spend(len(listed))
            for name, schema in listed.items():
                if name in required and isinstance(schema, dict) and schema.keys() & {"const", "enum"}:
                    key = "const" if "const" in schema else "enum"
                    constants = self.of({key: schema[key]})
                    if len(constants) == 1 and constants[0].values:
                        tags[name] = constants[0].values
        return tags

    def required(self, case: Case) -> dict[str, None]:
        names: dict[str, None] = {}
        for part in case.parts:
            for name in self.document.field(part, "required", list):
                if not isinstance(name, str):
                    raise self.document.fault(part, "`required` must hold only strings")
                names[name] = None
        self.spend(len(names))
        return names

    def _product(self, factors: Iterable[list[Case]]) -> list[Case]:
        product = ANYTHING
        for factor in factors:
            if product is ANYTHING:
                product = factor
            elif factor is not ANYTHING:
                pairs = (self.both(first, second) for first in product for second in factor)
                product = [case for case in pairs if case.types]
        return product

    def both(self, first: Case, second: Case) -> Case:
        self.spend(1 + len(first.rivals) + len(second.rivals) + (len(first.parts) + len(second.parts)) // 4)
        values = second.values if first.values is None else first.values
        if first.values is not None and second.values is not None:
            fewer, more = sorted((first.values, second.values), key=len)
            self.spend(len(fewer) // 16)
            values = {key: value for key, value in fewer.items() if key in more}
        parts = {id(part): part for part in (*first.parts, *second.parts)}
        types = frozenset() if values == {} else first.types & second.types
        return Case(types, values, tuple(parts.values()), first.rivals + second.rivals)

    def check_keywords(self, case: Case, kind: str) -> None:
        for part in case.parts:
            for key in sorted(part.keys() & UNENFORCEABLE.keys()):
                if UNENFORCEABLE[key] in (None, kind):
                    raise self.document.fault(part, f"`{key}` cannot be enforced: take it out of the schema")

    def size_range(self, case: Case, noun: str) -> tuple[int, int | None]:
        """The tightest of the parts' minLength and maxLength, or of their like for Items and Properties."""
        lower, upper, count = f"min{noun}", f"max{noun}", self.document.count
        least = max((count(part, lower) for part in case.parts if lower in part), default=0)
        if least > MAX_FIXED_LENGTH:
            raise ValueError(f"`{lower}` is over {MAX_FIXED_LENGTH}, which is the limit")
        return least, min((count(part, upper) for part in case.parts if upper in part), default=None)


def _key(value: Any) -> tuple[str, Any]:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return _TYPE_OF[type(value)], value


def _are_distinct(groups: Sequence[Values]) -> bool:
    return len(set().union(*groups)) == sum(map(len, groups))
