"""Finds the tool calls in a reply as it is written, wherever its tokens are cut."""

import json
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from launcher.front.core.chat_prompts import CallFormat
from launcher.front.openai.tools import CallReader, ToolOffer, call_starts, squeezed

_COMMON_OPENINGS = ("<|python_tag|>", "```json", "```")
_LONGEST_GAP = 64  # of white space, before a call or in its head


class Found(NamedTuple):
    text: str
    call: int | None = None  # the number of the call whose arguments `text` continues; None for content


class CallHeads:
    """All that may precede a call's arguments. White space does not count."""

    def __init__(self, offer: ToolOffer, calls: CallFormat) -> None:
        self.opening = squeezed(calls.opening)
        self._openings = [*filter(None, [self.opening, *_COMMON_OPENINGS])]
        self._names = {
            squeezed(f'{start},"{key}":{{'): function.name
            for function in offer.functions
            for start in call_starts(function.name)
            for key in ("arguments", "parameters")
        }
        self._sorted = sorted(self._names)

    def name_in(self, text: str) -> str | None:
        return self._names.get(self._without_opening(text))

    def may_follow(self, text: str) -> bool:
        if any(opening.startswith(text) for opening in self._openings):
            return True
        text = self._without_opening(text)
        place = bisect_left(self._sorted, text)
        return place < len(self._sorted) and self._sorted[place].startswith(text)

    def _without_opening(self, text: str) -> str:
        opening = next((each for each in self._openings if text.startswith(each)), "")
        return text.removeprefix(opening).removeprefix("[")


class CallFinder:
    """Text before the first call is content. What lies between and after calls is left out."""

    def __init__(self, heads: CallHeads, is_constrained: bool) -> None:
        self.names: list[str] = []
        self._heads = heads
        self._is_constrained = is_constrained  # the reply is one JSON value, so a call can only open it
        self._is_content = False
        self._held = ""
        self._last_mark = ""  # the latest character outside arguments that is not white space
        self._reader: CallReader | None = None

    @property
    def is_in_a_call(self) -> bool:
        return self._reader is not None

    @property
    def expects_a_call(self) -> bool:
        """Whether the text ends in the head of a call, or in what separates one from the next."""
        return bool(self._held.strip()) or self._last_mark in (",", ";")

    def add(self, text: str, is_last: bool) -> list[Found]:
        found: list[Found] = []
        unread = deque(text)
        while unread:
            if part := self._read(unread):
                if found and found[-1].call == part.call:
                    part = Found(found.pop().text + part.text, part.call)
                found.append(part)
        if is_last and self._held and not self.names:
            found.append(Found(self._held))
        return found

    def _read(self, unread: deque[str]) -> Found | None:
        character = unread.popleft()
        if self._is_content:
            return Found(character)
        if self._reader:
            arguments = self._reader.add(character)
            if self._reader.complete:
                self._reader = None
            return Found(arguments, len(self.names) - 1)
        self._last_mark = character.strip() or self._last_mark
        held, self._held = self._held + character, ""
        head = squeezed(held)
        if name := self._heads.name_in(head):
            self.names.append(name)
            self._reader = CallReader()
            return Found(self._reader.add(f'{{"name":{json.dumps(name)},{{'), len(self.names) - 1)
        if self._heads.may_follow(head) and len(held) - len(held.rstrip()) <= _LONGEST_GAP:
            self._held = held
            return None
        if self._is_constrained and not self.names:
            self._is_content = True
            return Found(held.lstrip().removeprefix(self._heads.opening).lstrip())
        passed = len(held) - len(held.lstrip()) + 1
        unread.extendleft(reversed(held[passed:]))  # a call may begin inside what was held
        return None if self.names else Found(held[:passed])
