"""The messages of a request, and the blocks of their content."""

import base64
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from launcher.chat.messages import Items, Name, Part
from launcher.front.anthropic.tools import ToolDefinition
from launcher.front.core.bodies import FILE_NOTE, IMAGE_NOTE, Body
from launcher.front.core.errors import invalid

_PREFIX = "nshard01"


def only(what: str, *kinds: str, advice: str = "leave it out") -> BeforeValidator:
    """Refuses an object of any other `type` by that name."""

    def check(given: object) -> object:
        if not isinstance(given, dict) or given.get("type") is None:
            raise ValueError("an object with a `type` is required")
        if given["type"] not in kinds:
            raise ValueError(f"{what} of the type `{given['type']!s:.100}` is not supported: {advice}")
        return given

    return BeforeValidator(check)


def _only_blocks(*kinds: str) -> BeforeValidator:
    advice = "this server reads no images, files or results of hosted tools, so send text in its place"
    return only("content", *kinds, advice=advice)


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


class Text(Part):
    type: Literal["text"]
    text: str


Texts = str | Items[Annotated[Text, _only_blocks("text")]]


def texts_in(content: Texts) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]


class _PlainSource(Part):
    type: Literal["text"]
    data: str


class _BlocksSource(Part):
    type: Literal["content"]
    content: Texts


class _Citable(Part):
    title: str | None = None
    citations: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _refuse_citing(self) -> "_Citable":
        if self.citations and self.citations.get("enabled"):
            raise ValueError("`citations` are not supported: leave them out")
        return self


class TextDocument(_Citable):
    type: Literal["document"]
    source: Annotated[
        _PlainSource | _BlocksSource,
        Field(discriminator="type"),
        only("a `document` with a source", "text", "content", advice="send its text, with the type `text`"),
    ]
    context: str | None = None

    @property
    def text(self) -> str:
        content = self.source.data if isinstance(self.source, _PlainSource) else self.source.content
        return paragraphs(self.title, self.context, *texts_in(content))


class SearchResult(_Citable):
    type: Literal["search_result"]
    source: str
    content: Texts

    @property
    def text(self) -> str:
        return paragraphs(self.title, self.source, *texts_in(self.content))


class FoundTool(Part):
    """What a client's own search for tools gives back."""

    type: Literal["tool_reference"]
    tool_name: Name

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


class PastThinking(Part):
    type: Literal["thinking"]
    thinking: str
    signature: str | None = None

    @property
    def thought(self) -> str:
        return self.thinking or hidden_in(self.signature or "")


class RedactedThinking(Part):
    type: Literal["redacted_thinking"]


class PastToolUse(Part):
    type: Literal["tool_use"]
    id: Name
    name: Name
    input: dict[str, Any]


def _note_for_image(block: object) -> object:
    is_image = isinstance(block, dict) and block.get("type") == "image"
    return {"type": "text", "text": IMAGE_NOTE} if is_image else block


def _note_for_media(block: object) -> object:
    if not (isinstance(block, dict) and block.get("type") == "document"):
        return _note_for_image(block)
    source = block.get("source")
    if isinstance(source, dict) and source.get("type") in ("base64", "file", "url"):
        return {**block, "source": {"type": "text", "data": FILE_NOTE}, "citations": None}
    if isinstance(source, dict) and isinstance(source.get("content"), list):
        return {**block, "source": {**source, "content": [*map(_note_for_image, source["content"])]}}
    return block


_ResultBlock = Annotated[
    Text | TextDocument | SearchResult | FoundTool,
    Field(discriminator="type"),
    _only_blocks("text", "document", "search_result", "tool_reference"),
    BeforeValidator(_note_for_media),
]


class ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: Name
    content: str | Items[_ResultBlock] | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None

    @property
    def text(self) -> str:
        content = self.content or ""
        text = content if isinstance(content, str) else paragraphs(*(block.text for block in content))
        # No template has a place of its own for a status.
        if self.status == "running":
            return f"Still running: {text}"
        return f"Error: {text}" if self.is_error or self.status == "failed" else text


class _NamedTool(Part):
    type: Literal["tool_reference"]
    name: Name


class DefinedTool(Part):
    type: Literal["tool_definition"]
    definition: ToolDefinition

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChange(Part):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[
        _NamedTool | DefinedTool,
        Field(discriminator="type"),
        only("a tool", "tool_reference", "tool_definition"),
    ]


_BLOCKS_OF = {
    "user": ("text", "document", "search_result", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text", "tool_addition", "tool_removal"),
}

Block = Annotated[
    Text
    | TextDocument
    | SearchResult
    | ToolResult
    | PastThinking
    | RedactedThinking
    | PastToolUse
    | ToolChange,
    Field(discriminator="type"),
    _only_blocks(*(kind for kinds in _BLOCKS_OF.values() for kind in kinds)),
]


class Effort(Body):
    effort: Name | None = Field(
        default=None, description="For a chat template that reads `reasoning_effort`."
    )


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block] = ""
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort = Effort()

    ignored = frozenset({"cache_control"})

    @model_validator(mode="after")
    def _check_role(self) -> "InputMessage":
        if self.role != "system":
            if "content" not in self.model_fields_set:
                raise ValueError("a message needs `content`")
            for key in self.model_fields_set - {"role", "content"}:
                raise ValueError(f"only a `system` message may have `{key}`")
        for block in () if isinstance(self.content, str) else self.content:
            if block.type not in _BLOCKS_OF[self.role]:
                raise ValueError(f"a message of the role `{self.role}` cannot hold a `{block.type}` block")
        return self

    @property
    def blocks(self) -> list[Block]:
        return [Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content


def signature(hidden: str) -> str:
    """Of a thinking block. It proves nothing here, but it carries thinking that is not shown."""
    return _PREFIX + base64.b64encode(hidden.encode()).decode()


def hidden_in(signature: str) -> str:
    """Nothing, if another server made it."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise invalid("a thinking block's `signature` is damaged: send it back as it came") from None
