"""The fixed texts of a format. Each is described once, for the reader, the grammar and the writer.

Their regular expressions mean the same to the `regex` package and to llguidance.
"""

import functools
import re
from typing import NamedTuple

import regex

from shard.grammar.lark import WHITE


class Mark(NamedTuple):
    pattern: str = ""  # every way to write it
    usual: str = ""  # the ways along which a model is led, if it has to be
    written: str = ""

    def __bool__(self) -> bool:
        return bool(self.pattern)


NAME = Mark("\0", "\0", "\0")  # the place of a tool's name

_SPACE = re.compile(r"([\s~]+)")


def exact(text: str) -> Mark:
    pattern = "".join(
        each if each.isalnum() or not each.isascii() else f"\\x{ord(each):02x}" for each in text
    )
    return Mark(pattern, pattern, text)


def mark(*parts: str | Mark) -> Mark:
    """In a string, white space stands for any or none. So does `~`, where none is usually written."""
    marks: list[Mark] = []
    for part in parts:
        if isinstance(part, Mark):
            marks.append(part)
        else:
            for place, piece in enumerate(_SPACE.split(part)):
                marks.append(Mark(WHITE, WHITE, piece.replace("~", "")) if place % 2 else exact(piece))
    return Mark(*map("".join, zip(*marks, strict=True)))


def either(usual: str | Mark, *others: str | Mark) -> Mark:
    return mark(usual)._replace(pattern=f"(?:{'|'.join(mark(each).pattern for each in (usual, *others))})")


def maybe(*parts: str | Mark) -> Mark:
    """What some models add."""
    return Mark(optional(*parts).pattern)


def optional(*parts: str | Mark) -> Mark:
    """What is usual in some places, and absent in others."""
    return Mark(*(f"(?:{pattern})?" for pattern in mark(*parts)[:2]))


def anything(pattern: str, written: str = "") -> Mark:
    return Mark(pattern, pattern, written)


@functools.lru_cache(maxsize=256)
def compiled(pattern: str) -> regex.Pattern:
    """White space is taken for good, or neighbouring runs of it would be tried in every division."""
    return regex.compile(pattern.replace(WHITE, WHITE + "+"))
