"""The text that a model has written and a reader has not yet taken.

Readers are generators, which yield when they need more. So they read as if all the text were there.
"""

from bisect import bisect_right
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]

NOTHING = regex.compile("(?!)")  # in regex 2026.9.29, an empty class matches anything


class Ended(Exception):
    """The text ends in the midst of something."""


class Unread:
    def __init__(self) -> None:
        self.has_ended = False
        self.is_cut = False  # the model did not choose to end
        self._text, self._place = "", 0
        self._dropped = 0  # characters before `_text`
        self._special_starts: list[int] = []
        self._special_ends: list[int] = []

    @property
    def offset(self) -> int:
        return self._dropped + self._place

    @property
    def rest(self) -> str:
        return self._text[self._place :]

    def add(self, text: str, is_special: bool = False) -> None:
        self._dropped, self._text, self._place = self.offset, self.rest + text, 0
        if is_special:
            self._special_ends.append(end := self._dropped + len(self._text))
            self._special_starts.append(end - len(text))

    def take(self, count: int) -> str:
        start = self._place
        self._place = min(start + count, len(self._text))
        return self._text[start : self._place]

    def put_back(self, text: str) -> None:
        self._dropped, self._text, self._place = self.offset - len(text), text + self.rest, 0

    def without_special_tokens(self, taken: str) -> str:
        """For the text that was taken last."""
        start, kept = self.offset - len(taken), []
        place = start
        for number in range(bisect_right(self._special_ends, start), len(self._special_ends)):
            if self._special_starts[number] >= self.offset:
                break
            kept.append(taken[place - start : max(self._special_starts[number] - start, 0)])
            place = self._special_ends[number]
        return "".join(kept) + taken[place - start :]

    def look_to_the_end(self) -> Reading[str]:
        """All the text that is yet to be read, which is not taken."""
        parts: list[str] = []
        yield from self.until(NOTHING, parts.append)
        self.put_back(text := "".join(parts))
        return text

    def may_become(self, pattern: regex.Pattern) -> bool:
        """Whether all that is unread could start a match."""
        return pattern.fullmatch(self._text, self._place, partial=True) is not None

    def peek(self, pattern: regex.Pattern) -> Reading[regex.Match | None]:
        """The match that starts here, once no further text could change it."""
        while not self.has_ended and self.may_become(pattern):
            yield
        return pattern.match(self._text, self._place)

    def match(self, pattern: regex.Pattern) -> Reading[regex.Match | None]:
        if found := (yield from self.peek(pattern)):
            self._place = found.end()
        return found

    def until(self, pattern: regex.Pattern, passed: Callable[[str], object]) -> Reading[bool]:
        """Takes all before the next match. If the text ends first, it leaves what could start one."""
        while True:
            found = pattern.search(self._text, self._place, partial=True)
            if text := self.take((found.start() if found else len(self._text)) - self._place):
                passed(text)
            if found and found[0] and not found.partial:  # regex 2026.9.29 has false empty matches
                return True
            if self.has_ended:
                return False
            yield
