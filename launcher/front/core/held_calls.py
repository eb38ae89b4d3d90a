"""Keeps an unfinished call from a client, since some mend a call's cut JSON and then run it."""

from collections.abc import Iterable

from launcher.chat.answers import Piece


class HeldCall:
    def __init__(self, keeps_tokens: bool) -> None:
        self._keeps_tokens = keeps_tokens  # their records are large, and only logprobs need them
        self._pieces: list[Piece] = []

    def add(self, pieces: Iterable[Piece], whole_calls: int) -> list[Piece]:
        """Those that may go on. A call's come together, and a cut call leaves one piece with no text."""
        ready = []
        for piece in pieces:
            if self._pieces and self._pieces[0].source != piece.source:
                ready += self._release(whole_calls)
            if piece.tool is None:
                ready.append(piece)
            else:
                self._pieces.append(piece if self._keeps_tokens else piece._replace(generations=[]))
        if self._pieces and (self._pieces[-1].call < whole_calls or self._pieces[-1].finish_reason):
            ready += self._release(whole_calls)
        return ready

    def _release(self, whole_calls: int) -> list[Piece]:
        held, self._pieces = self._pieces, []
        if held[-1].call < whole_calls:
            return held
        return [
            held[-1]._replace(text="", generations=[each for piece in held for each in piece.generations])
        ]
