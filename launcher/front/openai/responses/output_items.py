"""The items of a response, and the events that announce each one as it grows."""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from launcher.chat.answers import Piece
from launcher.chat.templates import Json
from launcher.front.core.chatting import arguments_of, call_id
from launcher.front.openai.replies import TokenLogprob
from launcher.front.openai.responses.toolbox import Address

_ESCAPE_LENGTH = len(r"\u0000")
_DECODER = json.JSONDecoder(strict=False)


class Item:
    """`begin`, `add` and `end` give events. Once `end` is exhausted, `whole` is the item."""

    def __init__(self, kind: str, prefix: str, index: int) -> None:
        self.whole: Json = {"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress"}
        self._index = index
        self._texts: list[str] = []

    def begin(self) -> Iterator[Json]:
        yield from ()

    def add(self, text: str, logprobs: list[TokenLogprob]) -> Iterator[Json]:
        self._texts.append(text)
        yield from ()

    def end(self, status: str) -> Iterator[Json]:
        raise NotImplementedError

    def _added(self, **fields: object) -> Json:
        item = {**self.whole, **fields}
        return {"type": "response.output_item.added", "output_index": self._index, "item": item}

    def _done(self, **fields: object) -> Json:
        self.whole.update(fields)
        return {"type": "response.output_item.done", "output_index": self._index, "item": self.whole}

    def _event(self, kind: str, **fields: object) -> Json:
        return {
            "type": f"response.{kind}",
            "item_id": self.whole["id"],
            "output_index": self._index,
            **fields,
        }


class Text(Item):
    """Thinking, or a message."""

    def __init__(self, is_thought: bool, index: int) -> None:
        if is_thought:
            super().__init__("reasoning", "rs", index)
            self.whole["summary"] = []
        else:
            super().__init__("message", "msg", index)
            self.whole["role"] = "assistant"
        self._is_thought = is_thought
        self._kind = "reasoning_text" if is_thought else "output_text"
        self._logprobs: list[TokenLogprob] = []

    def begin(self) -> Iterator[Json]:
        yield self._added(content=[])
        yield self._event("content_part.added", content_index=0, part=self._part("", []))

    def add(self, text: str, logprobs: list[TokenLogprob]) -> Iterator[Json]:
        self._texts.append(text)
        self._logprobs += () if self._is_thought else logprobs
        yield self._event(f"{self._kind}.delta", content_index=0, delta=text, **self._scores(logprobs))

    def end(self, status: str) -> Iterator[Json]:
        text = "".join(self._texts)
        part = self._part(text, self._logprobs)
        yield self._event(f"{self._kind}.done", content_index=0, text=text, **self._scores(self._logprobs))
        yield self._event("content_part.done", content_index=0, part=part)
        yield self._done(status=status, content=[part])

    def _scores(self, logprobs: list[TokenLogprob]) -> Json:
        return {} if self._is_thought else {"logprobs": logprobs}

    def _part(self, text: str, logprobs: list[TokenLogprob]) -> Json:
        part = {"type": self._kind, "text": text}
        return part if self._is_thought else {**part, "annotations": [], "logprobs": logprobs}


class Call(Item):
    def __init__(self, kind: str, prefix: str, address: Address, index: int) -> None:
        super().__init__(kind, prefix, index)
        self.whole["call_id"] = call_id()
        self._address = address

    def _name_the_tool(self) -> None:
        self.whole["name"] = self._address.name
        if self._address.namespace:
            self.whole["namespace"] = self._address.namespace

    def _arguments(self) -> Json:
        return arguments_of(self._address.name, "".join(self._texts))


class FunctionCall(Call):
    def begin(self) -> Iterator[Json]:
        self._name_the_tool()
        yield self._added(arguments="")

    def add(self, text: str, logprobs: list[TokenLogprob]) -> Iterator[Json]:
        self._texts.append(text)
        yield self._event("function_call_arguments.delta", delta=text)

    def end(self, status: str) -> Iterator[Json]:
        arguments = "".join(self._texts)
        yield self._event("function_call_arguments.done", name=self._address.name, arguments=arguments)
        yield self._done(status=status, arguments=arguments)


class OnlyValue:
    """Decodes, as it comes, the JSON of an object whose one key has a string and no quote in it."""

    def __init__(self) -> None:
        self._quotes = 0  # the third opens the string, and the fourth closes it
        self._held = ""  # part of an escape

    def add(self, text: str) -> str:
        while self._quotes < 3 and text:
            _, quote, text = text.partition('"')
            self._quotes += len(quote)
        if self._quotes != 3:
            return ""
        text = self._held + text
        for length in range(len(text), max(len(text) - _ESCAPE_LENGTH, -1), -1):
            with suppress(ValueError):
                value, end = _DECODER.raw_decode(f'"{text[:length]}"')
                if end < length + 2:
                    self._quotes += 1
                elif "\ud800" <= value[-1:] < "\udc00":  # its other half is to come
                    value, length = value[:-1], length - _ESCAPE_LENGTH
                self._held = text[length:]
                return str(value.encode(errors="replace").decode())
        self._quotes += 1  # it is no string
        return ""


class CustomCall(Call):
    @cached_property
    def _input(self) -> OnlyValue:
        return OnlyValue()

    def begin(self) -> Iterator[Json]:
        self._name_the_tool()
        yield self._added(input="")

    def add(self, text: str, logprobs: list[TokenLogprob]) -> Iterator[Json]:
        self._texts.append(text)
        if delta := self._input.add(text):
            yield self._event("custom_tool_call_input.delta", delta=delta)

    def end(self, status: str) -> Iterator[Json]:
        text = self._arguments()["input"]
        yield self._event("custom_tool_call_input.done", input=text)
        yield self._done(status=status, input=text)


class BuiltInCall(Call):
    """Its item cannot be half written, so it is announced only once it is whole."""

    def end(self, status: str) -> Iterator[Json]:
        arguments = self._arguments()
        if self._address.kind == "tool_search":
            self.whole.update(execution="client", arguments=arguments)
        elif self._address.kind == "local_shell":
            self.whole["action"] = {"type": "exec", "env": {}, **_with_integers(arguments)}
        else:
            diff = {"diff": arguments.pop("diff", "")}
            self.whole["operation"] = arguments if arguments["type"] == "delete_file" else arguments | diff
        yield self._added()
        yield self._done(status=status)


class ShellCall(Call):
    def end(self, status: str) -> Iterator[Json]:
        action = _with_integers(self._arguments())
        yield self._added(action={**action, "commands": []})
        for index, command in enumerate(action["commands"]):
            yield self._event("shell_call_command.added", command_index=index, command="")
            yield self._event("shell_call_command.delta", command_index=index, delta=command)
            yield self._event("shell_call_command.done", command_index=index, command=command)
        yield self._done(status=status, action=action)


def _with_integers(action: Json) -> Json:
    """To a schema 1.0 is an integer, but not to every client."""
    return {key: int(value) if isinstance(value, float) else value for key, value in action.items()}


_CALLS = {  # by the kind of tool: the class, the item's type and the start of its id
    "function": (FunctionCall, "function_call", "fc"),
    "custom": (CustomCall, "custom_tool_call", "ctc"),
    "local_shell": (BuiltInCall, "local_shell_call", "lsh"),
    "shell": (ShellCall, "shell_call", "sh"),
    "apply_patch": (BuiltInCall, "apply_patch_call", "apc"),
    "tool_search": (BuiltInCall, "tool_search_call", "tsc"),
}


def call_item(address: Address, index: int) -> Item:
    shape, kind, prefix = _CALLS[address.kind]
    return shape(kind, prefix, address, index)


class Output:
    """Sorts an answer's pieces into a response's items."""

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
