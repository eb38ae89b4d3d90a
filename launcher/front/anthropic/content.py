"""An answer's pieces as the events of content blocks, and the blocks that those events add up to."""

import json
from collections.abc import Iterable, Iterator
from io import StringIO
from itertools import groupby
from typing import Any, cast

from launcher.chat.answers import Piece
from launcher.front.anthropic.blocks import signature
from launcher.front.anthropic.bodies import ThinkingConfig
from launcher.front.anthropic.history import CALL_PREFIX
from launcher.front.anthropic.replies import BlockEvent, ContentBlock, ContentDelta
from launcher.front.core.chatting import arguments_of, call_id


class BlockEvents:
    """All the pieces of a call must be added at once."""

    def __init__(self, thinking: ThinkingConfig | None) -> None:
        self._drops_thinking = thinking is not None and thinking.type == "disabled"
        self._hides_thinking = thinking is not None and thinking.display == "omitted"
        self._index = -1
        self._open: Piece | None = None  # the first of the block that is being written
        self._held = StringIO()  # hidden thinking

    def add(self, pieces: Iterable[Piece]) -> Iterator[BlockEvent]:
        """Raises AnswerError."""
        shown = (each for each in pieces if each.text and not (each.is_thought and self._drops_thinking))
        for source, group in groupby(shown, lambda piece: piece.source):
            parts = [*group]
            if self._open is None or self._open.source != source:
                yield from self.close()
                yield from self._begin(parts[0])
            if parts[0].tool is None:
                yield from self._write(parts)
            else:
                yield from self._call(parts[0].tool, "".join(piece.text for piece in parts))

    def close(self) -> Iterator[BlockEvent]:
        """Ends the open block, if there is one."""
        first, held = self._open, self._held.getvalue()
        self._open, self._held = None, StringIO()
        if first is None:
            return
        if first.is_thought:
            yield self._delta({"type": "signature_delta", "signature": signature(held)})
        yield {"type": "content_block_stop", "index": self._index}

    def _begin(self, piece: Piece) -> Iterator[BlockEvent]:
        self._open = piece
        if piece.is_thought:
            yield self._start({"type": "thinking", "thinking": "", "signature": ""})
        elif piece.tool is None:
            yield self._start({"type": "text", "text": ""})

    def _write(self, pieces: Iterable[Piece]) -> Iterator[BlockEvent]:
        for piece in pieces:
            if not piece.is_thought:
                yield self._delta({"type": "text_delta", "text": piece.text})
            elif self._hides_thinking:
                self._held.write(piece.text)
            else:
                yield self._delta({"type": "thinking_delta", "thinking": piece.text})

    def _call(self, tool: str, arguments: str) -> Iterator[BlockEvent]:
        arguments_of(tool, arguments)  # they must be fit to come back in a request
        yield self._start({"type": "tool_use", "id": CALL_PREFIX + call_id(), "name": tool, "input": {}})
        yield self._delta({"type": "input_json_delta", "partial_json": arguments})
        yield from self.close()

    def _start(self, block: ContentBlock) -> BlockEvent:
        self._index += 1
        return {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: ContentDelta) -> BlockEvent:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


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
