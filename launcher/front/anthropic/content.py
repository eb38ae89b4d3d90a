"""An answer's pieces as the events of content blocks, and the blocks that those events add up to."""

import json
from collections.abc import Iterable, Iterator
from io import StringIO
from typing import Any, cast

from launcher.chat.answers import Piece
from launcher.chat.errors import AnswerError
from launcher.front.anthropic.bodies import ThinkingConfig
from launcher.front.anthropic.history import CALL_PREFIX
from launcher.front.anthropic.replies import BlockEvent, ContentBlock, ContentDelta
from launcher.front.anthropic.signatures import signature
from launcher.front.core.answering import call_id
from launcher.json_reader import read_json


class BlockEvents:
    """A call is held back until it is whole, because clients mend unfinished JSON and may then run it."""

    def __init__(self, thinking: ThinkingConfig | None) -> None:
        self._drops_thinking = thinking is not None and thinking.type == "disabled"
        self._hides_thinking = thinking is not None and thinking.display == "omitted"
        self._index = -1
        self._open: Piece | None = None  # the first of the block that is being written
        self._held = StringIO()  # a call's arguments, or hidden thinking

    def add(self, pieces: Iterable[Piece], whole_calls: int) -> Iterator[BlockEvent]:
        """Raises AnswerError."""
        for piece in pieces:
            if not piece.text or (piece.is_thought and self._drops_thinking):
                continue
            if self._open is None or self._open.source != piece.source:
                yield from self.close(whole_calls)
                yield from self._begin(piece)
            if piece.tool is not None or (piece.is_thought and self._hides_thinking):
                self._held.write(piece.text)
            elif piece.is_thought:
                yield self._delta({"type": "thinking_delta", "thinking": piece.text})
            else:
                yield self._delta({"type": "text_delta", "text": piece.text})
        if self._open and self._open.tool is not None and self._open.call < whole_calls:
            yield from self.close(whole_calls)

    def close(self, whole_calls: int) -> Iterator[BlockEvent]:
        """Ends the open block, if there is one. Raises AnswerError."""
        first, held = self._open, self._held.getvalue()
        self._open, self._held = None, StringIO()
        if first is None or (first.tool is not None and first.call >= whole_calls):
            return
        if first.tool is not None:
            _check_input(first.tool, held)
            yield self._start(
                {"type": "tool_use", "id": CALL_PREFIX + call_id(), "name": first.tool, "input": {}}
            )
            yield self._delta({"type": "input_json_delta", "partial_json": held})
        elif first.is_thought:
            yield self._delta({"type": "signature_delta", "signature": signature(held)})
        yield {"type": "content_block_stop", "index": self._index}

    def _begin(self, piece: Piece) -> Iterator[BlockEvent]:
        self._open = piece
        if piece.is_thought:
            yield self._start({"type": "thinking", "thinking": "", "signature": ""})
        elif piece.tool is None:
            yield self._start({"type": "text", "text": ""})

    def _start(self, block: ContentBlock) -> BlockEvent:
        self._index += 1
        return {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: ContentDelta) -> BlockEvent:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def _check_input(tool: str, arguments: str) -> None:
    """Here arguments are a part of the reply's own JSON, and must be fit to come back in a request."""
    try:
        json.dumps(read_json(arguments.encode())[0], allow_nan=False)
    except ValueError as error:
        raise AnswerError(
            f"the model's call of {tool} cannot be read ({error}): send the request again"
        ) from None


class Content:
    """What a client that follows the stream ends up with."""

    def __init__(self) -> None:
        self._blocks: list[dict[str, Any]] = []
        self._added: dict[str, StringIO] = {}  # to each key of the last block

    @property
    def blocks(self) -> list[ContentBlock]:
        return cast(list[ContentBlock], self._blocks)

    def add(self, event: BlockEvent) -> None:
        if event["type"] == "content_block_start":
            self._blocks.append(dict(event["content_block"]))
        elif event["type"] == "content_block_delta":
            [key] = event["delta"].keys() - {"type"}
            self._added.setdefault(key, StringIO()).write(cast(dict[str, str], event["delta"])[key])
        else:
            texts, self._added = {key: text.getvalue() for key, text in self._added.items()}, {}
            arguments = texts.pop("partial_json", None)
            self._blocks[-1] |= texts if arguments is None else {"input": json.loads(arguments)}
