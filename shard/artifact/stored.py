"""What lets every later release open a stored format: a checksum of the text as stored, and migrations."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

Content = dict[str, Any]
# By the revision that each starts from. One that only added fields with defaults needs none.
Migrations = Mapping[int, Callable[[Content], Content]]

_STRING_OR_BLANK = re.compile(r'("(?:[^"\\]|\\.)*"?)|\s+')
_SEALED = re.compile(r'\{"sha256":"(?P<checksum>\w+)",(?:"record":(?P<record>.*)\}|(?P<members>.*))')


def migrated(content: Content, revision: int, newest: int, migrations: Migrations) -> Content:
    """What was stored at `revision`, as `newest` would store it."""
    for step in range(revision, newest):
        if step in migrations:
            content = migrations[step](content)
    return content


def sealed(text: str, nested: bool) -> str:
    """A JSON object's text with its checksum, which goes before its members, or beside a `record` of them."""
    members = f'"record":{text}}}' if nested else text.removeprefix("{")
    return f'{{"sha256":"{_digest(text)}",{members}'


def is_intact(text: str) -> bool:
    """Whether this is what `sealed` gave. No class and no JSON library has a part, since those change."""
    found = _SEALED.fullmatch(_compact(text))
    return found is not None and found["checksum"] == _digest(found["record"] or f"{{{found['members']}")


def _digest(text: str) -> str:
    return hashlib.sha256(_compact(text).encode()).hexdigest()


def _compact(text: str) -> str:
    return _STRING_OR_BLANK.sub(r"\1", text)
