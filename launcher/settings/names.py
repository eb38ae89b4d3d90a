"""The names that clients ask for: those of the model, and those of its adapters."""

import re
from typing import NamedTuple

from shard.config import MAX_LORAS
from shard.environment import tidy

_LONGEST_NAME = 256
_ADAPTER = re.compile(r"([^=@]+)(?:=([^=@]+))?(?:@([^=@]+))?")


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
