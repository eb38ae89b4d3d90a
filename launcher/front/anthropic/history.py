"""From a request's `system` and `messages` to the messages that chat templates know."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from launcher.chat.messages import THOUGHT_KEYS, Message, PastFunction, PastToolCall
from launcher.front.anthropic.blocks import (
    Block,
    DefinedTool,
    FoundTool,
    InputMessage,
    PastThinking,
    PastToolUse,
    SearchResult,
    Text,
    TextDocument,
    Texts,
    ToolChange,
    ToolResult,
    paragraphs,
    texts_in,
)
from launcher.front.anthropic.tools import ToolDefinition
from launcher.front.core.errors import invalid
from launcher.limits import MAX_MESSAGES, MAX_PAST_CALLS

CALL_PREFIX = "toolu_"  # templates get an id without it, which is then as short as Mistral's demand

# Claude Code opens `system` with this line. It changes with each request, so no prefix would be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class History:
    def __init__(self, system: Texts, messages: Sequence[InputMessage]) -> None:
        """Raises ApiError."""
        self.chat: list[Message] = []
        self.available: dict[str, bool] = {}  # the tools that were brought in or withdrawn
        self.defined: dict[str, ToolDefinition] = {}
        self._called: dict[str, str] = {}  # names, by the id of the call
        self._calls = 0

        self._instruct([_BILLING_LINE.sub("", text) for text in texts_in(system)])
        for role, group in groupby(_in_force(messages), lambda message: message.role):
            blocks = [block for message in group for block in message.blocks]
            {"system": self._add_system, "user": self._add_user, "assistant": self._add_assistant}[role](
                blocks
            )
        if self.chat and self.chat[-1].is_open and not self.chat[-1].text:
            self.chat.pop()  # nothing to continue
        if not self.chat:
            raise invalid("`messages` must have some content")
        if self._calls > MAX_PAST_CALLS:
            raise invalid(f"`messages` must have at most {MAX_PAST_CALLS} tool calls, not {self._calls}")
        if (count := len(self.chat)) > MAX_MESSAGES:
            raise invalid(
                f"a chat must have at most {MAX_MESSAGES} messages, not {count}, "
                "where `system` and each `tool_result` count as one"
            )

    def keep_thinking(self, turns: int) -> None:
        """Only in so many of the last turns that have any. A turn lasts until the user speaks again."""
        has_thought = False
        for place in reversed(range(len(self.chat))):
            message = self.chat[place]
            if message.role == "user":
                turns, has_thought = turns - has_thought, False
            elif message.thought and turns > 0:
                has_thought = True
            elif message.thought:
                self.chat[place] = Message(
                    role=message.role, content=message.text, tool_calls=message.tool_calls
                )

    def _instruct(self, texts: Sequence[str]) -> None:
        """A later system message joins the one before it, as Claude Code has it for older models.

        As a turn of its own, some templates would move it to the top, which spoils the prefix. Others would
        refuse it between results and the next call, or drop the thinking before it.
        """
        if not (text := paragraphs(*texts)):
            return
        if not self.chat or self.chat[-1].role == "assistant":
            self.chat.append(Message(role="user" if self.chat else "system", content=""))
        last = self.chat[-1]
        marked = text if last.role == "system" else f"<system-reminder>\n{text}\n</system-reminder>"
        last.content = paragraphs(last.text, marked)

    def _add_system(self, blocks: Sequence[Block]) -> None:
        self._instruct([block.text for block in blocks if isinstance(block, Text)])
        for change in blocks:
            if isinstance(change, ToolChange):
                self.available[change.tool.name] = change.type == "tool_addition"
                if isinstance(change.tool, DefinedTool):
                    self.defined[change.tool.name] = change.tool.definition

    def _add_user(self, blocks: Sequence[Block]) -> None:
        """Results come first, since templates want them right after the calls."""
        results = [block for block in blocks if isinstance(block, ToolResult)]
        for result in results:
            fields = {"content": result.text, "tool_call_id": result.tool_use_id.removeprefix(CALL_PREFIX)}
            name = self._called.get(result.tool_use_id)
            self.chat.append(Message.model_validate({"role": "tool", "name": name, **fields}))
            found = result.content if isinstance(result.content, list) else []
            self.available |= {each.tool_name: True for each in found if isinstance(each, FoundTool)}
        text = paragraphs(
            *(each.text for each in blocks if isinstance(each, Text | TextDocument | SearchResult))
        )
        if text or not results:
            self.chat.append(Message(role="user", content=text))

    def _add_assistant(self, blocks: Sequence[Block]) -> None:
        uses = [block for block in blocks if isinstance(block, PastToolUse)]
        self._calls += len(uses)
        self._called |= {use.id: use.name for use in uses}
        for use in uses:
            self.available.setdefault(use.name, True)
        calls = [
            PastToolCall(
                id=use.id.removeprefix(CALL_PREFIX), function=PastFunction(name=use.name, arguments=use.input)
            )
            for use in uses
        ]
        # Neighbouring texts are one, as a prefill and its continuation are.
        runs = (run for _, run in groupby(blocks, type))
        text = paragraphs(*("".join(each.text for each in run if isinstance(each, Text)) for run in runs))
        thought = paragraphs(*(block.thought for block in blocks if isinstance(block, PastThinking)))
        fields = {"content": text, "tool_calls": calls or None, THOUGHT_KEYS[0]: thought or None}
        self.chat.append(Message.model_validate({"role": "assistant", **fields}))


def _in_force(messages: Sequence[InputMessage]) -> Iterator[InputMessage]:
    """Without the texts that have expired."""
    last = max((place for place, message in enumerate(messages) if message.role == "user"), default=0)
    for place, message in enumerate(messages):
        if place >= last or message.clear_at == "never":
            yield message
        elif changes := [block for block in message.blocks if not isinstance(block, Text)]:
            yield message.model_copy(update={"content": changes})
