"""The messages of a chat."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from launcher.limits import MAX_NAME_CHARACTERS

Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]

Item = TypeVar("Item")
# Only one mistake is reported, and describing each of a million would take half a minute.
Items = Annotated[list[Item], Field(fail_fast=True)]

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients and templates differ


class Part(BaseModel):
    """A piece of a body that may carry keys meant for the chat template or for other servers."""

    model_config = ConfigDict(strict=True, extra="allow")


class TextChunk(Part):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, chunk: object) -> object:
        if isinstance(chunk, dict) and (kind := chunk.get("type", "text")) != "text":
            raise ValueError(
                f"`{kind}` content is not supported: this server reads no images, audio or files"
            )
        return chunk


class PastFunction(Part):
    name: Name
    arguments: str | dict[str, Any] | None = Field(
        default="{}", validation_alias=AliasChoices("arguments", "parameters")
    )


class PastToolCall(Part):
    id: Name = ""
    function: PastFunction


class Message(Part):
    role: Name
    content: str | Items[TextChunk] | None = None
    tool_calls: Items[PastToolCall] | None = None

    @model_validator(mode="after")
    def _require_substance(self) -> "Message":
        if self.content is None and not (self.tool_calls or self.thought):
            raise ValueError("a message needs `content` or `tool_calls`")
        return self

    @property
    def is_open(self) -> bool:
        """Whether, as a chat's last message, it is for the model to continue."""
        return self.role == "assistant" and not self.tool_calls

    @property
    def thought(self) -> str:
        """What the assistant thought before it spoke or called."""
        given = ((self.model_extra or {}).get(key) for key in THOUGHT_KEYS)
        return next((text for text in given if text and isinstance(text, str)), "")

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(chunk.text for chunk in self.content)
        return self.content or ""
