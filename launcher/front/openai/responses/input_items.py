"""The items that a request's `input` may hold."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag, model_validator

from launcher.chat.messages import Items, Name, Part
from launcher.chat.templates import Json
from launcher.front.core.bodies import FILE_NOTE, IMAGE_NOTE, SOUND_NOTE, Body
from launcher.front.openai.responses.tool_kinds import ListedTools
from launcher.front.openai.responses.toolbox import Address

STATELESS = "this server keeps no responses, so send the whole conversation in `input`"

_TEXT_KINDS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_NOTES = {"input_audio": SOUND_NOTE, "input_file": FILE_NOTE, "input_image": IMAGE_NOTE}
_ITEMS_FOR_CHAT_KEYS = {
    "function_call": "function_call",
    "tool_calls": "function_call",
    "tool_call_id": "function_call_output",
}


class TextPart(Part):
    type: str
    text: str

    @model_validator(mode="before")
    @classmethod
    def _read_as_text(cls, part: object) -> object:
        if not isinstance(part, dict) or (kind := str(part.get("type", "text"))) in _TEXT_KINDS:
            return part
        return {"type": kind, "text": cls._text_in(kind, part)}

    @classmethod
    def _text_in(cls, kind: str, part: Json) -> object:
        if kind != "refusal":
            raise ValueError(f"`{kind[:100]}` content is not supported: this server reads only text")
        return part.get(kind)


class RelayedPart(TextPart):
    """From a tool or another agent."""

    @classmethod
    def _text_in(cls, kind: str, part: Json) -> object:
        if kind in _NOTES:
            return _NOTES[kind]
        # Codex labels so what our own call gave it, which we do not encrypt.
        return part.get(kind) if kind == "encrypted_content" else super()._text_in(kind, part)


def text_of(content: str | list[TextPart] | list[RelayedPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content if part.text)


class MessageItem(Part):
    role: Name
    content: str | Items[TextPart]

    @model_validator(mode="before")
    @classmethod
    def _refuse_chat_keys(cls, item: object) -> object:
        for key, kind in _ITEMS_FOR_CHAT_KEYS.items():
            if isinstance(item, dict) and item.get(key):
                raise ValueError(f"`{key}` is not supported in a message: use an item of the type `{kind}`")
        return item


class AgentMessage(Part):
    author: Name
    recipient: Name
    content: Items[RelayedPart]


class ReasoningItem(Part):
    content: Items[TextPart] | None = None
    summary: Items[TextPart] | None = None


class Call(Part):
    call_id: Name

    def as_function(self) -> tuple[Address, str | Json]:
        """Its tool, and its arguments as the model wrote them."""
        raise NotImplementedError


class FunctionCall(Call):
    name: Name
    namespace: Name | None = None
    arguments: str

    def as_function(self) -> tuple[Address, str | Json]:
        return Address("function", self.name, self.namespace), self.arguments


class CustomCall(Call):
    name: Name
    namespace: Name | None = None
    input: str

    def as_function(self) -> tuple[Address, str | Json]:
        return Address("custom", self.name, self.namespace), {"input": self.input}


class BuiltInCall(Call):
    type: Literal["local_shell_call", "shell_call", "apply_patch_call", "tool_search_call"]
    call_id: Name = Field(validation_alias=AliasChoices("call_id", "id"))
    action: dict[str, Any] = Field(validation_alias=AliasChoices("action", "operation", "arguments"))

    def as_function(self) -> tuple[Address, str | Json]:
        kind = self.type.removesuffix("_call")
        arguments = {key: value for key, value in self.action.items() if value is not None}
        if kind == "local_shell":  # less what the item must have and the model need not write
            arguments = {key: value for key, value in arguments.items() if key != "type" and value != {}}
        return Address(kind, kind), arguments


class Result(Part):
    call_id: Name | None = None

    @property
    def text(self) -> str:
        raise NotImplementedError


class TextResult(Result):
    name: Name | None = None
    output: str | Items[RelayedPart]

    @property
    def text(self) -> str:
        return text_of(self.output)


class LocalShellResult(TextResult):
    call_id: Name | None = Field(validation_alias=AliasChoices("call_id", "id"))


class Outcome(Part):
    type: Literal["exit", "timeout"]
    exit_code: int | None = None


class CommandResult(Part):
    stdout: str = ""
    stderr: str = ""
    outcome: Outcome

    @property
    def text(self) -> str:
        ending = f"Exit code: {self.outcome.exit_code}" if self.outcome.type == "exit" else "Timed out"
        streams = {"stdout": self.stdout, "stderr": self.stderr}
        return "\n".join([ending, *(f"{name}:\n{text}" for name, text in streams.items() if text)])


class ShellResult(Result):
    output: Items[CommandResult]

    @property
    def text(self) -> str:
        return "\n\n".join(command.text for command in self.output)


class PatchResult(Result):
    status: Literal["completed", "failed"]
    output: str | None = None

    @property
    def text(self) -> str:
        return (
            f"The patch {'failed' if self.status == 'failed' else 'was applied'}. {self.output or ''}".strip()
        )


class SearchResult(Part):
    call_id: Name | None = None
    tools: ListedTools


class MoreTools(Part):
    tools: ListedTools


class Effort(Body):
    effort: Name | None = Field(default=None, description="For a chat template that reads it.")


class NewSettings(Body):
    reasoning: Effort = Effort()

    ignored = frozenset({"id", "type"})


_TAGS = {
    **{kind: kind for kind in ("message", "reasoning", "function_call", "custom_tool_call")},
    **dict.fromkeys(["local_shell_call", "shell_call", "apply_patch_call", "tool_search_call"], "built-in"),
    **dict.fromkeys(["function_call_output", "custom_tool_call_output"], "result"),
    "local_shell_call_output": "local shell result",
    "shell_call_output": "shell result",
    "apply_patch_call_output": "patch result",
    "tool_search_output": "search result",
    "additional_tools": "more tools",
    "agent_message": "agent message",
    "configuration_update": "new settings",
}


def _kind(item: object) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


def _refuse_others(item: object) -> object:
    if (kind := _kind(item)) not in _TAGS:
        advice = STATELESS if kind == "item_reference" else "leave it out, or send its text in a message"
        raise ValueError(f"an item of the type `{kind[:100]}` is not supported: {advice}")
    return item


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[CustomCall, Tag("custom_tool_call")]
    | Annotated[BuiltInCall, Tag("built-in")]
    | Annotated[TextResult, Tag("result")]
    | Annotated[LocalShellResult, Tag("local shell result")]
    | Annotated[ShellResult, Tag("shell result")]
    | Annotated[PatchResult, Tag("patch result")]
    | Annotated[SearchResult, Tag("search result")]
    | Annotated[MoreTools, Tag("more tools")]
    | Annotated[AgentMessage, Tag("agent message")]
    | Annotated[NewSettings, Tag("new settings")],
    Discriminator(lambda item: _TAGS[_kind(item)]),
    BeforeValidator(_refuse_others),
]
