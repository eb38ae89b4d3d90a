"""A response's output items, and the events that announce them as they grow."""

import uuid
from collections.abc import Iterator
from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict  # before Python 3.12, pydantic reads only these

from launcher.chat.answers import Piece
from launcher.chat.templates import Json
from launcher.front.core.answering import call_id
from launcher.front.openai.replies import TokenLogprob


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[dict[str, Any]]
    usage: dict[str, Any] | None
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, Any]
    parallel_tool_calls: bool
    store: bool
    temperature: float | None
    top_p: float | None
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]


class ResponseEvent(TypedDict):
    """Each type has the further keys that OpenAI's has."""

    type: str
    sequence_number: int
    response: NotRequired[Response]
    delta: NotRequired[str]


class _Item:
    """Thinking, a message or a call."""

    def __init__(self, first: Piece, index: int) -> None:
        self.first = first
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._call_id = call_id()
        if first.tool is not None:
            prefix, self._stream = "fc", "response.function_call_arguments"
        elif first.is_thought:
            prefix, self._stream = "rs", "response.reasoning_text"
        else:
            prefix, self._stream = "msg", "response.output_text"
        self._is_message = prefix == "msg"
        self._id, self._index = f"{prefix}_{uuid.uuid4().hex}", index

    def begin(self) -> Iterator[Json]:
        item = self.whole("in_progress", is_empty=True)
        yield {"type": "response.output_item.added", "output_index": self._index, "item": item}
        if self.first.tool is None:
            yield self._event("response.content_part.added", part=self._part())

    def add(self, text: str, logprobs: list[TokenLogprob]) -> Json:
        self._texts.append(text)
        self._logprobs += logprobs
        return self._event(
            f"{self._stream}.delta", delta=text, **({"logprobs": logprobs} if self._is_message else {})
        )

    def end(self, item: Json) -> Iterator[Json]:
        if self.first.tool is not None:
            yield self._event(f"{self._stream}.done", name=self.first.tool, arguments=item["arguments"])
        else:
            [part] = item["content"]
            yield self._event(
                f"{self._stream}.done", **{key: part[key] for key in ("text", "logprobs") if key in part}
            )
            yield self._event("response.content_part.done", part=part)
        yield {"type": "response.output_item.done", "output_index": self._index, "item": item}

    def whole(self, status: str, is_empty: bool = False) -> Json:
        item = {"id": self._id, "status": status}
        if self.first.tool is not None:
            call = {"call_id": self._call_id, "name": self.first.tool, "arguments": "".join(self._texts)}
            return {**item, "type": "function_call", **call}
        content = [] if is_empty else [self._part()]
        if self._is_message:
            return {**item, "type": "message", "role": "assistant", "content": content}
        return {**item, "type": "reasoning", "summary": [], "content": content}

    def _part(self) -> Json:
        text = "".join(self._texts)
        if self._is_message:
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": [*self._logprobs]}
        return {"type": "reasoning_text", "text": text}

    def _event(self, kind: str, **fields: object) -> Json:
        place = {"content_index": 0} if self.first.tool is None else {}
        return {"type": kind, "item_id": self._id, "output_index": self._index, **place, **fields}


class Output:
    def __init__(self) -> None:
        self.items: list[Json] = []  # those that have ended
        self._open: _Item | None = None

    def add(self, piece: Piece, logprobs: list[TokenLogprob]) -> list[Json]:
        """The events that the piece causes."""
        events: list[Json] = []
        if self._open and self._open.first.source != piece.source:
            events += self.end("completed")
        if self._open is None:
            self._open = _Item(piece, len(self.items))
            events += self._open.begin()
        if piece.text or logprobs:
            events.append(self._open.add(piece.text, logprobs))
        return events

    def end(self, status: str) -> list[Json]:
        assert self._open is not None, "every answer has a piece"
        item, self._open = self._open, None
        self.items.append(item.whole(status))
        return [*item.end(self.items[-1])]
