"""Reads a request's items as a chat. A reply's thinking, words and calls are one message there."""

from launcher.chat.messages import Message
from launcher.chat.templates import Json
from launcher.front.core.errors import invalid
from launcher.front.openai.responses.input_items import (
    AgentMessage,
    Call,
    InputItem,
    MessageItem,
    MoreTools,
    NewSettings,
    ReasoningItem,
    SearchResult,
    text_of,
)
from launcher.front.openai.responses.toolbox import Toolbox
from launcher.limits import MAX_MESSAGES, MAX_PAST_CALLS

_THOUGHT = "reasoning_content"


class History:
    def __init__(self, toolbox: Toolbox, effort: str | None) -> None:
        """Items may add to the tools, and change the effort."""
        self.effort = effort
        self._toolbox = toolbox
        self._turns: list[Json] = []
        self._calls = 0

    def say(self, role: str, text: str) -> None:
        self._turns.append({"role": role, "content": text})

    def add(self, item: InputItem) -> None:
        if isinstance(item, MessageItem):
            if item.role == "assistant":
                self._reply_without("content")["content"] = text_of(item.content)
            else:
                self.say(item.role, text_of(item.content))
        elif isinstance(item, ReasoningItem):
            if thought := text_of(item.content or item.summary or ""):  # another server's may be encrypted
                self._reply_without(_THOUGHT, "content", "tool_calls")[_THOUGHT] = thought
        elif isinstance(item, Call):
            address, arguments = item.as_function()
            function = {"name": self._toolbox.name_of(address), "arguments": arguments}
            self._reply_without().setdefault("tool_calls", []).append(
                {"id": item.call_id, "function": function}
            )
            self._calls += 1
        elif isinstance(item, SearchResult):
            names = ", ".join(self._toolbox.reveal(item.tools))
            self._result(
                item.call_id, f"Found, and now among your tools: {names}" if names else "No tool was found."
            )
        elif isinstance(item, MoreTools):
            self._toolbox.load(item.tools)
        elif isinstance(item, AgentMessage):
            self.say("user", f"From the agent {item.author} to {item.recipient}:\n{text_of(item.content)}")
        elif isinstance(item, NewSettings):
            self.effort = item.reasoning.effort or self.effort
        else:
            self._result(item.call_id, item.text)

    def forget_earlier_thoughts(self) -> None:
        """Those before the user's last message."""
        last = max((place for place, turn in enumerate(self._turns) if turn["role"] == "user"), default=0)
        for turn in self._turns[:last]:
            turn.pop(_THOUGHT, None)

    def messages(self) -> list[Message]:
        if not self._turns:
            raise invalid("`input` must hold a message")
        for what, count, most in [
            ("messages", len(self._turns), MAX_MESSAGES),
            ("tool calls", self._calls, MAX_PAST_CALLS),
        ]:
            if count > most:
                raise invalid(f"`input` must have at most {most} {what}, not {count}")
        return [*map(Message.model_validate, self._turns)]

    def _reply_without(self, *keys: str) -> Json:
        turns = self._turns
        if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, keys)):
            self.say("assistant", "")
        return turns[-1]

    def _result(self, call_id: str | None, text: str) -> None:
        if call_id is None:  # templates have no place for a result that follows no call
            self.say("user", f"Result of a tool: {text}")
        else:
            self._turns.append({"role": "tool", "tool_call_id": call_id, "content": text})
