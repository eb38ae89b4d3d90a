"""Sorts an answer's pieces into a response's items."""

from collections.abc import Iterator, Mapping

from launcher.chat.answers import Piece
from launcher.chat.templates import Json
from launcher.front.openai.replies import TokenLogprob
from launcher.front.openai.responses.output_items import CustomCall, FunctionCall, Item, Text, call_item
from launcher.front.openai.responses.toolbox import Address


class Output:
    def __init__(self, addresses: Mapping[str, Address]) -> None:
        self.items: list[Json] = []  # those that have ended
        self._addresses = addresses
        self._open: tuple[Piece, Item] | None = None  # with its first piece

    @property
    def is_streaming_a_call(self) -> bool:
        """Calls of the other kinds are announced only once they are whole."""
        return self._open is not None and isinstance(self._open[1], FunctionCall | CustomCall)

    def add(self, piece: Piece, logprobs: list[TokenLogprob]) -> Iterator[Json]:
        """The events that the piece causes."""
        if self._open and self._open[0].source != piece.source:
            yield from self._close(self._open[1], "completed")
        is_empty = not (piece.text or (logprobs and piece.tool is None))
        if self._open is None:
            if is_empty and piece.finish_reason == "length":  # such as the start of a call, and no more
                return
            index = len(self.items)
            address = None if piece.tool is None else self._addresses[piece.tool]
            self._open = piece, call_item(address, index) if address else Text(piece.is_thought, index)
            yield from self._open[1].begin()
        if not is_empty:
            yield from self._open[1].add(piece.text, logprobs)

    def end(self, is_cut: bool, whole_calls: int) -> Iterator[Json]:
        """A call that is not whole never ends, since clients run what has ended whatever its status."""
        if self._open:
            first, item = self._open
            if first.tool is None:
                yield from self._close(item, "incomplete" if is_cut else "completed")
            elif first.call < whole_calls:
                yield from self._close(item, "completed")

    def _close(self, item: Item, status: str) -> Iterator[Json]:
        yield from item.end(status)
        self.items.append(item.whole)
        self._open = None
