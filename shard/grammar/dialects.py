"""Schemas as pydantic, zod and OpenAPI write them, reworded one subschema at a time."""

import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

NOT_SCHEMAS = {"const", "enum", "default", "examples"}
SCHEMAS_BY_NAME = {
    "properties",
    "patternProperties",
    "$defs",
    "definitions",
    "dependencies",
    "dependentSchemas",
}
_SAYS_NOTHING: dict[str, tuple[object, ...]] = {
    "format": ("binary", "password", "path", "file-path", "directory-path", "unknown"),
    "propertyNames": ({"type": "string"}, {}, True),
    "uniqueItems": (False,),
}
WIDEST_BOUND = 9 * 10**18  # llguidance fails on the limits of int64 and of doubles


def simplify(schema: Any) -> Any:
    """Reword what pydantic, zod and OpenAPI write and llguidance refuses. No invalid output is let in."""
    return rewrite(schema, _simplify_one)


def _simplify_one(schema: Schema) -> Any:
    if schema.get("not") == {}:
        return False
    schema = {key: value for key, value in schema.items() if value not in _SAYS_NOTHING.get(key, ())}
    name = str(schema.get("format"))
    if name == "url":
        schema["format"] = "uri"
    elif re.fullmatch("uuid[1-8]", name) and "pattern" not in schema:
        schema |= {"format": "uuid", "pattern": f"^.{{14}}{name[-1]}.{{4}}[89ab]"}
    for sign, keys in ((1, ("maximum", "exclusiveMaximum")), (-1, ("minimum", "exclusiveMinimum"))):
        for key in keys:
            if isinstance(bound := schema.get(key), int | float) and sign * bound > WIDEST_BOUND:
                schema[key] = sign * WIDEST_BOUND
    return schema


def rewrite(schema: Any, change: Callable[[Schema], Any]) -> Any:
    """Apply `change` to a schema and those inside it."""
    if isinstance(schema, list):
        return [rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rewritten = {}
    for key, value in schema.items():
        if key in SCHEMAS_BY_NAME and isinstance(value, dict):
            rewritten[key] = {name: rewrite(each, change) for name, each in value.items()}
        else:
            rewritten[key] = value if key in NOT_SCHEMAS else rewrite(value, change)
    return change(rewritten)
