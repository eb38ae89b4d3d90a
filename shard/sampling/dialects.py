"""Grammars as TGI's users write them, reworded for llguidance."""

import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

# TGI's own shards read a regular expression as Python does, with ASCII classes.
_ASCII_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": r" \t\n\r\f\v"}
_ESCAPE = r"\\(?:[pPx]\{[^}]{0,64}\}|.)"
_ATOMS = re.compile(
    rf"(?P<escape>{_ESCAPE})|(?P<set>\[\^?\]?(?:\\.|[^\]\\])*\])|(?P<count>\{{(?:\d+,?\d*|,\d*)\}})|[\[{{}}^$]",
    re.DOTALL,
)
_SET_ATOMS = re.compile(rf"{_ESCAPE}|[\[\]&~]|(?<=-)-", re.DOTALL)

_NOT_SCHEMAS = {"const", "enum", "default", "examples"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_SAYS_NOTHING: dict[str, tuple[object, ...]] = {
    "format": ("binary", "password", "path", "file-path", "directory-path"),
    "propertyNames": ({"type": "string"}, {}, True),
    "uniqueItems": (False,),
}
_WIDEST_BOUND = 9 * 10**18  # llguidance fails on the limits of int64 and of doubles
_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties", "$ref", "anyOf", "oneOf"}


def rust_regex(pattern: str) -> str:
    """A Python-style pattern in Rust's syntax. Anchors go, since the whole output has to match."""
    return _ATOMS.sub(_translate, pattern)


def _translate(match: re.Match[str]) -> str:
    atom = match[0]
    if atom in ("^", "$", r"\A", r"\Z"):
        return ""
    if atom == "[":
        raise ValueError(f"the character set at position {match.start()} is never closed")
    if match["count"]:
        return atom.replace("{,", "{0,")
    if match["set"]:
        opening = 2 if atom.startswith("[^") else 1
        return atom[:opening] + _SET_ATOMS.sub(lambda inner: _literal(inner[0]), atom[opening:-1]) + "]"
    return _literal(atom)


def _literal(atom: str) -> str:
    """An escape or a plain character, spelt so that Rust gives it no other meaning."""
    letter = atom[-1]
    if len(atom) == 2 and letter.lower() in _ASCII_CLASSES:
        return f"[{'^' * letter.isupper()}{_ASCII_CLASSES[letter.lower()]}]"
    if len(atom) > 2 or (letter.isascii() and letter.isalnum()):
        return atom
    return f"\\x{{{ord(letter):x}}}"


def simplify(schema: Any) -> Any:
    """Reword what pydantic, zod and OpenAPI write and llguidance refuses. No invalid output is let in."""
    return _rewrite(schema, _simplify_one)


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
            if isinstance(bound := schema.get(key), int | float) and sign * bound > _WIDEST_BOUND:
                schema[key] = sign * _WIDEST_BOUND
    return schema


def close_objects(schema: Any) -> Any:
    """Forbid the properties that an object does not list, as TGI does, so that no model invents any."""
    return _rewrite(schema, _close_one, unless="allOf")


def _close_one(schema: Schema) -> Schema:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or _OPEN_KEYWORDS & schema.keys():
        return schema
    return {**schema, "additionalProperties": False} if all(str(n) in listed for n in required) else schema


def _rewrite(schema: Any, change: Callable[[Schema], Any], unless: str | None = None) -> Any:
    """Apply `change` to a schema and those inside it, except at and below one that has the key `unless`."""
    if isinstance(schema, list):
        return [_rewrite(item, change, unless) for item in schema]
    if not isinstance(schema, dict) or unless in schema:
        return schema
    rewritten = {}
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            rewritten[key] = {name: _rewrite(each, change, unless) for name, each in value.items()}
        else:
            rewritten[key] = value if key in _NOT_SCHEMAS else _rewrite(value, change, unless)
    return change(rewritten)
