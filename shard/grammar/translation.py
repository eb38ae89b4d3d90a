"""Rewrites a JSON schema with only what llguidance enforces exactly, or says why that cannot be done.

Whatever the result allows is valid for the schema as written, and every start of it can be finished.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from shard.grammar.cases import ANYTHING, Case, Cases
from shard.grammar.containers import Containers, Items, Members
from shard.grammar.dialects import Schema, simplify
from shard.grammar.document import Document, check_depth
from shard.grammar.names import Names
from shard.grammar.probe import Probe, json_grammar
from shard.grammar.rivals import Rivals
from shard.grammar.scalars import Scalars
from shard.limits import MAX_FIXED_LENGTH


def schema_grammar(schema: Any, probe: type[Probe] = Probe) -> str:
    """The grammar for a schema, or ValueError with the reason why there is none."""
    check_depth(schema)
    return _Translation(simplify(schema), probe).grammar()


@dataclass(eq=False)
class _Node:
    """The values that one place in the output may have."""

    name: str
    cases: list[Case]
    options: "list[_Option]" = field(default_factory=list)
    can_finish: bool = False


@dataclass
class _Option:
    schema: Schema  # with a _Node in place of each subschema
    needs: list[list[_Node]]  # it can be finished if one of each list can

    def can_finish(self) -> bool:
        return all(any(node.can_finish for node in nodes) for nodes in self.needs)


class _Translation:
    def __init__(self, schema: Any, probe: type[Probe]) -> None:
        self._document = Document(schema)
        self._cases = Cases(self._document)
        asked = probe(self._document.has_control_characters)
        scalars = Scalars(self._cases, asked)
        self._rivals = Rivals(self._cases, scalars, Containers(self._cases, scalars, asked))
        self._names = Names(self._cases, asked)
        self._nodes: list[_Node] = []
        self._node_of: dict[int, _Node] = {}
        self._root = self._node(self._cases.of(schema))

    def grammar(self) -> str:
        names: dict[str, str] = {}
        for node in self._nodes:  # which grows meanwhile
            if node.cases is not ANYTHING:
                options = (self._option(case, kind) for case in node.cases for kind in case.kinds())
                node.options = [option for option in options if option]
                schemas = [option.schema for option in node.options]
                if all(schema.get("type") not in ("object", "array") for schema in schemas):
                    node.name = names.setdefault(json.dumps(schemas), node.name)  # equal scalars compile once
        self._find_what_can_finish()
        if not self._root.can_finish:
            raise ValueError("no value that could be written satisfies the schema")
        definitions = {node.name: _body(node) for node in self._nodes if _is_named(node)}
        whole = {"allOf": [self._root], "$defs": definitions}
        return json_grammar(json.dumps(whole, default=_mention), self._document.has_control_characters)

    def _node(self, cases: list[Case]) -> _Node:
        if id(cases) not in self._node_of:
            self._nodes.append(_Node(str(len(self._nodes)), cases, can_finish=cases is ANYTHING))
            self._node_of[id(cases)] = self._nodes[-1]
        return self._node_of[id(cases)]

    def _find_what_can_finish(self) -> None:
        """What cannot, such as an object that requires itself, would be a trap for a model that began it."""
        waiting = self._nodes[::-1]
        while waiting:
            self._cases.spend(len(waiting) // 4)
            for node in waiting:
                node.can_finish = node.can_finish or any(option.can_finish() for option in node.options)
            if not any(node.can_finish for node in waiting):
                return
            waiting = [node for node in waiting if not node.can_finish]

    def _option(self, case: Case, kind: str) -> _Option | None:
        self._cases.spend(1)
        self._cases.check_keywords(case, kind)
        if kind == "object":
            members = self._rivals.members(case)
            return self._object(members) if members else None
        if kind == "array":
            items = self._rivals.items(case)
            return self._array(items) if items else None
        schema = self._rivals.scalar(case, kind)
        return _Option(schema, []) if schema else None

    def _array(self, items: Items) -> _Option | None:
        if items.most is not None and items.most < items.least:
            return None
        first, rest = [self._node(cases) for cases in items.first], self._node(items.rest)
        schema = {"type": "array", "prefixItems": first, "items": rest, "minItems": items.least}
        if items.most is not None:
            schema["maxItems"] = min(items.most, MAX_FIXED_LENGTH)
        return _Option(schema, [[node] for node in [*first, rest][: items.least]])

    def _object(self, members: Members) -> _Option | None:
        required, least, most = list(members.required), members.least, members.most
        if most is not None and most < max(least, len(required)):
            return None
        optional = [name for name, cases in members.listed.items() if cases and name not in members.required]
        nothing, patterns, rest = self._cases.of(False), members.patterns, members.rest
        if most == len(required):
            members.listed |= dict.fromkeys(optional, nothing)
            optional = []
        if least > len(required) + 1 and least == len(required) + len(optional):
            required, optional = required + optional, []
        if least > len(required) + 1:
            raise self._uncountable(members, "minProperties")  # a model could write one name twice
        if optional and (least > len(required) or most is not None):  # llguidance cannot count both kinds
            patterns, rest = {}, nothing
            if most is not None and most >= len(required) + len(optional):
                most = None
            elif most is not None and most != len(required) + 1:
                raise self._uncountable(members, "maxProperties")
        if self._document.has_control_characters and (members.listed or patterns):
            rest = nothing
        listed = {name: self._node(cases) for name, cases in members.listed.items()}
        by_pattern, rest = self._names.unlisted(listed, patterns, rest)
        unlisted = {pattern: self._node(cases) for pattern, cases in by_pattern.items()}
        schema = {
            "type": "object",
            "properties": listed,
            "required": required,
            "patternProperties": unlisted,
            "additionalProperties": self._node(rest),
        }
        needs = [[listed[name]] for name in required]
        if least > len(required):
            schema["minProperties"] = least
            needs.append([*(listed[name] for name in optional), *unlisted.values(), self._node(rest)])
        if most is not None:
            schema["maxProperties"] = min(most, MAX_FIXED_LENGTH)
        return _Option(schema, needs)

    def _uncountable(self, members: Members, key: str) -> ValueError:
        owner = next(part for part in members.case.parts if key in part)
        cause = f"`{key}` can be enforced only if it is one more than the number of required properties"
        return self._document.fault(owner, cause)


def _is_named(node: _Node) -> bool:
    return node.can_finish and node.cases is not ANYTHING


def _body(node: _Node) -> Schema:
    schemas = [option.schema for option in node.options if option.can_finish()]
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def _mention(node: _Node) -> Schema | bool:
    return {"$ref": f"#/$defs/{node.name}"} if _is_named(node) else node.can_finish
