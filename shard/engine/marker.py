"""Watches an output for the text after which its grammar starts."""

import copy
from collections.abc import Sequence

from shard.text import TextStream, Vocabulary


class TextMarker:
    """The text may be one token, special or not, or lie across several."""

    def __init__(self, text: str, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        self._text = text
        self._stream = TextStream(vocabulary, prompt)
        self._recent = ""

    def is_overrun_by(self, token: int) -> bool:
        recent = self._recent + copy.copy(self._stream).push(token, last=True)  # half a character counts
        return bool(recent.partition(self._text)[2].strip())

    def is_completed_by(self, token: int) -> bool:
        recent = self._recent + self._stream.push(token)
        self._recent = recent[-len(self._text) :]
        return self._text in recent
