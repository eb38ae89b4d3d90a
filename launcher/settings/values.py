"""Parsers for values as people type them. Each raises ValueError saying what it expects.

A parser returns None for a word such as `none` that means "not set".
"""

import contextlib
import ipaddress
import json
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from shard.config import MAX_LORAS
from shard.system.environment import expand_path, tidy
from shard.system.logs import parse_level
from shard.tasks import TASKS

Parser = Callable[[str], object]

MAX_REPLICAS = 64

_TRUE = {"true", "1", "yes", "y", "on"}
_FALSE = {"false", "0", "no", "n", "off"}
_UNSET = {"none", "null"}
_DTYPES = {
    "float32": ("fp32", "f32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
}
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:[0-9]{1,5})?")
_DEFAULT_PORT = re.compile(r"(?<=^http:)(//.*):80$|(?<=^https:)(//.*):443$")
# Much of the world writes four thousand as 4.000.
_THOUSANDS = re.compile(r"\+?[1-9][0-9]{0,2}\.[0-9]{3}")
_LONGEST_NAME = 256
_ADAPTER = re.compile(r"([^=@]+)(?:=([^=@]+))?(?:@([^=@]+))?")


def text(value: str) -> str:
    return value


def optional_text(value: str) -> str | None:
    return None if value.lower() in _UNSET else value


def path(value: str) -> str | None:
    return expand_path(value)


def is_boolean(value: str) -> bool:
    return value.lower() in _TRUE | _FALSE


def boolean(value: str) -> bool | None:
    if value.lower() in _UNSET:
        return None
    if not is_boolean(value):
        raise ValueError("true or false")
    return value.lower() in _TRUE


def integer(least: int, most: int = 2**31 - 1) -> Parser:
    def parse(value: str) -> int | None:
        if value.lower() in _UNSET:
            return None
        if "," in value or _THOUSANDS.fullmatch(value):
            raise ValueError(f"a whole number from {least} to {most}, with no point or comma in it")
        whole = re.fullmatch(r"([+-]?[0-9][0-9_]{0,20})(\.0*)?", value)
        if not whole or not least <= (parsed := int(whole[1].replace("_", ""))) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return parsed

    return parse


def number(expected: str, is_valid: Callable[[float], bool]) -> Parser:
    def parse(value: str) -> float | None:
        if value.lower() in _UNSET:
            return None
        try:
            parsed = float(value)
        except ValueError:
            parsed = math.nan
        if not (math.isfinite(parsed) and is_valid(parsed)):
            raise ValueError(expected)
        return parsed

    return parse


def seconds(expected: str, is_valid: Callable[[float], bool]) -> Parser:
    plain = number(expected, is_valid)

    def parse(value: str) -> object:
        if _THOUSANDS.fullmatch(value):
            raise ValueError(f"{float(value):g} or {value.replace('.', '')}, whichever is meant")
        return plain(value)

    return parse


def choice(*names: str) -> Parser:
    def parse(value: str) -> str:
        if value.lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return value.lower()

    return parse


def block_size(text: str) -> int:
    with contextlib.suppress(ValueError):
        if isinstance(size := integer(2, 1024)(text), int) and size.bit_count() == 1:
            return size
    raise ValueError("a power of two from 2 to 1024")


def replicas(value: str) -> object:
    try:
        return "auto" if value.lower() == "auto" else integer(1, MAX_REPLICAS)(value)
    except ValueError as expected:
        raise ValueError(f"auto or {expected}") from None


def task(value: str) -> object:
    word = value.lower().replace("_", "-")
    word = next((name for name, each in TASKS.items() if word in each.other_names), word)
    return None if word in _UNSET or word == "auto" else choice(*TASKS)(word)


def neuron_engine(value: str) -> object:
    word = "auto" if value.lower() in _UNSET else choice("auto", "library", "native")(value)
    return None if word == "auto" else word


def dtype(value: str) -> str | None:
    word = value.lower().removeprefix("torch.")
    for name, aliases in _DTYPES.items():
        if word == name or word in aliases:
            return name
    if word in _UNSET or word == "auto":
        return None
    raise ValueError("float32, bfloat16 or float16 (also written fp32, bf16, fp16)")


def quantization(value: str) -> str | None:
    if value.lower() in _UNSET | _FALSE:
        return None
    if value.lower() not in ("int8", "s8"):
        raise ValueError("int8, the one scheme that Neuron has; a quantised checkpoint needs no flag")
    return "int8"


def log_level(value: str) -> str:
    return parse_level(value)


def origins(value: str) -> tuple[str, ...] | None:
    """CORS origins, separated by commas or as a JSON list, each spelt as a browser sends it."""
    expected = "* or origins such as https://example.com, separated by commas"
    if value.lower() == "null":  # how programs print a missing value, and also an origin
        raise ValueError('none for no origin, or ["null"] for that origin, which any web page can take')
    try:
        items = json.loads(value) if value.startswith("[") else value.split(",")
    except (ValueError, RecursionError):
        raise ValueError(expected) from None
    if not all(isinstance(item, str) for item in items):
        raise ValueError(expected)
    found = tuple(filter(None, (tidy(item).strip("\"' ").rstrip("/").lower() for item in items)))
    if found in ((), ("none",)):
        return None
    if any("*" in origin and origin != "*" for origin in found):
        raise ValueError(f"{expected}; * cannot stand for a part of an origin, so list each one")
    if not all(map(_ORIGIN.fullmatch, found)):
        raise ValueError(f"{expected}; an origin has a scheme and a host, and no path")
    return tuple(_DEFAULT_PORT.sub(r"\1\2", origin) for origin in found)


def host(value: str) -> str:
    return value.removeprefix("[").removesuffix("]")


def is_ip_address(value: str) -> bool:
    try:
        ipaddress.ip_address(host(value))
    except ValueError:
        return False
    return True


def api_key(value: str) -> str:
    if not re.fullmatch(r"[ -~]+", value):
        raise ValueError("printable ASCII, as it travels in an HTTP header")
    return value


def router(value: str) -> str:
    words = {"auto": "builtin", "builtin": "builtin", "tgi": "tgi", "none": "none"}
    return words.get(value.lower(), value)


class AdapterChoice(NamedTuple):
    name: str
    location: str  # a folder or a hub id
    revision: str | None = None

    def __str__(self) -> str:
        named = self.name if self.name == self.location else f"{self.name}={self.location}"
        return f"{named}@{self.revision}" if self.revision else named


def served_names(value: str) -> tuple[str, ...] | None:
    return tuple(map(_name, _items(value))) or None


def adapters(value: str) -> tuple[AdapterChoice, ...] | None:
    """TGI's LORA_ADAPTERS. An adapter with no name of its own is known by its hub id or path."""
    found = []
    for item in _items(value):
        match = _ADAPTER.fullmatch(item)
        parts = [part and _bare(part) for part in match.groups()] if match else [""]
        if "" in parts:
            raise ValueError(
                "a list such as sql=./adapters/sql,owner/name,chat=owner/name@revision, with at most one = "
                "and then one @ in each entry"
            )
        name, location, revision = parts
        found.append(AdapterChoice(_name(name), location or name, revision))
    if len(found) > MAX_LORAS:
        raise ValueError(f"at most {MAX_LORAS} adapters")
    return tuple(found) or None


def _items(value: str) -> list[str]:
    if value.startswith(("[", "{")):
        raise ValueError("a plain list with commas between its entries, and no brackets")
    if value.lower() in ("none", "null"):
        return []
    return list(filter(None, map(_bare, re.split(r"[,\n]", value))))


def _bare(text: str) -> str:
    # `"a","b"` has lost its outer quotes by now, so those that remain are not in pairs.
    return tidy(text).strip("\"' ")


def _name(name: str) -> str:
    if len(name) > _LONGEST_NAME or not name.isprintable():
        raise ValueError(f"names of at most {_LONGEST_NAME} printable characters")
    return name
