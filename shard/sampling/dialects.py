"""Grammars as TGI's users write them, reworded for llguidance."""

import re
from typing import Any

# TGI's own shards read a regular expression as Python does, with ASCII classes.
_ASCII_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": r" \t\n\r\f\v"}
_ESCAPE = r"\\(?:[pPx]\{[^}]{0,64}\}|.)"
_ATOMS = re.compile(
    rf"(?P<escape>{_ESCAPE})|(?P<set>\[\^?\]?(?:\\.|[^\]\\])*\])|(?P<count>\{{(?:\d+,?\d*|,\d*)\}})|[\[{{}}^$]",
    re.DOTALL,
)
_SET_ATOMS = re.compile(rf"{_ESCAPE}|[\[\]&~]|(?<=-)-", re.DOTALL)

_NOT_SCHEMAS = {"const", "enum", "default", "examples", "properties"}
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


def close_objects(schema: Any) -> Any:
    """Forbid the properties that an object does not list, as TGI does, so that no model invents any."""
    if isinstance(schema, list):
        return [close_objects(item) for item in schema]
    if not isinstance(schema, dict) or "allOf" in schema:
        return schema
    closed = {key: value if key in _NOT_SCHEMAS else close_objects(value) for key, value in schema.items()}
    listed = schema.get("properties")
    if isinstance(listed, dict):
        closed["properties"] = {name: close_objects(value) for name, value in listed.items()}
        required = schema.get("required", [])
        all_listed = isinstance(required, list) and all(str(name) in listed for name in required)
        if all_listed and not _OPEN_KEYWORDS & schema.keys():
            closed["additionalProperties"] = False
    return closed
