"""Guesses at a sequence's next tokens. A step verifies them, so a guess can change only the speed."""

from collections.abc import Sequence

_SHORTEST_MATCH = 2
_SURE_MATCH = 4
_UNSURE_DRAFTS = 3
_TOLERATED_MISSES = 3
_LONGEST_PAUSE = 32  # steps


class NgramDrafter:
    """Finds the sequence's last tokens earlier in it, and guesses that what followed them follows again."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that the search runs in C
        self._misses = 0
        self._pause = 0

    def propose(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        """At most `limit` tokens that may follow `tokens`, which only ever grow between calls."""
        if self._pause or limit < 1:
            self._pause = max(self._pause - 1, 0)
            return ()
        text = self._text = self._text + "".join([chr(id_ % 0x110000) for id_ in tokens[len(self._text) :]])
        if len(text) <= _SHORTEST_MATCH or (found := text.rfind(text[-_SHORTEST_MATCH:], 0, -1)) < 0:
            return ()
        if (sure := text.rfind(text[-_SURE_MATCH:], 0, found + _SHORTEST_MATCH)) >= 0:
            return tokens[sure + _SURE_MATCH :][:limit]
        return tokens[found + _SHORTEST_MATCH :][: min(limit, _UNSURE_DRAFTS)]

    def record(self, accepted: int) -> None:
        """How many tokens of the last proposal were right. An empty proposal is not recorded."""
        self._misses = 0 if accepted else self._misses + 1
        if self._misses >= _TOLERATED_MISSES:
            self._pause = min(2 << min(self._misses - _TOLERATED_MISSES, 8), _LONGEST_PAUSE)
