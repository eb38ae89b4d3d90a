"""A schema as a whole: where its references lead, and where a fault in it lies."""

from typing import Any
from urllib.parse import unquote, urljoin

from shard.grammar.dialects import NOT_SCHEMAS, SCHEMAS_BY_NAME, Schema
from shard.types import MAX_GRAMMAR_DEPTH, MAX_REFERENCE_CHARACTERS

_HOLD_SCHEMAS = SCHEMAS_BY_NAME | {
    "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems",
    "contains", "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties",
}  # fmt: skip
_ROOT_URI = "file:///schema"
_KINDS: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_GRAMMAR_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(f"it is nested more than {MAX_GRAMMAR_DEPTH} levels deep, which is the limit")


class Document:
    def __init__(self, root: Any) -> None:
        draft = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._ref_hides_id = "/draft-0" in draft
        self._id_key = "id" if "/draft-04" in draft else "$id"
        self.has_prefix_items = not self._ref_hides_id and "/2019-09" not in draft
        self.referrers: list[Schema] = []
        self._named: dict[str, Any] = {_ROOT_URI: root}
        self._places: dict[int, tuple[str, tuple[object, ...]]] = {}
        self._index(root, _ROOT_URI, (), is_schema=True)

    def _index(self, node: Any, base: str, path: tuple[object, ...], is_schema: bool) -> None:
        """A reference may lead below any key, as in OpenAPI, but only a true subschema can have a name."""
        if isinstance(node, list):
            for place, item in enumerate(node):
                self._index(item, base, (*path, place), is_schema)
        if not isinstance(node, dict):
            return
        if is_schema:
            base = self._name(node, base)
        self._places[id(node)] = base, path
        if isinstance(node.get("$ref"), str):
            self.referrers.append(node)
        for key, value in node.items():
            if key in SCHEMAS_BY_NAME and isinstance(value, dict):
                for name, each in value.items():
                    self._index(each, base, (*path, key, name), is_schema)
            elif isinstance(value, dict | list) and key not in NOT_SCHEMAS:
                self._index(value, base, (*path, key), is_schema and key in _HOLD_SCHEMAS)

    def _name(self, schema: Schema, base: str) -> str:
        name = schema.get(self._id_key)
        if isinstance(name, str) and not (self._ref_hides_id and "$ref" in schema):
            base, fragment = _join(base, name)
            self._named.setdefault(f"{base}#{fragment}" if fragment else base, schema)
        for key in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(key), str):
                self._named.setdefault(f"{base}#{schema[key]}", schema)
        return base

    def target(self, schema: Schema) -> Any:
        """What this schema's $ref points to."""
        reference = self.field(schema, "$ref", str)
        uri, fragment = _join(self._places.get(id(schema), (_ROOT_URI,))[0], reference)
        if uri not in self._named:
            raise self.fault(schema, f"the $ref {reference!r:.80} is outside the schema, and we do not fetch")
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[f"{uri}#{fragment}"]
            node = self._named[uri]
            for step in unquote(fragment).split("/")[1:]:
                node = node[
                    int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")
                ]
        except (LookupError, TypeError, ValueError):
            raise self.fault(schema, f"the $ref {reference!r:.80} leads nowhere") from None
        return node

    def field(self, schema: Schema, key: str, kind: type) -> Any:
        """A keyword's value, which must be of this kind, or an empty one."""
        value = schema.get(key, kind())
        if not isinstance(value, kind):
            raise self.fault(schema, f"`{key}` must be {_KINDS[kind]}")
        return value

    def count(self, schema: Schema, key: str) -> int:
        value = schema[key]
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1 != 0:
            raise self.fault(schema, f"`{key}` must be a whole number, 0 or more")
        return int(value)

    def fault(self, schema: object, cause: str) -> ValueError:
        path = self._places.get(id(schema), ("", ()))[1]
        return ValueError(f"at #/{'/'.join(f'{step!s:.40}' for step in path)}: {cause}" if path else cause)


def _join(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    uri = urljoin(base, address) if address else base
    if max(len(uri), len(reference)) > MAX_REFERENCE_CHARACTERS:
        raise ValueError(
            f"a $ref or $id has more than {MAX_REFERENCE_CHARACTERS} characters, which is the limit"
        )
    return uri, fragment
