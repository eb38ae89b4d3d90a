"""The shapes of Anthropic's replies. They type the code that builds them and document the API."""

from typing import Any, Literal

from typing_extensions import TypedDict  # before Python 3.12, pydantic reads only this one

StopReason = Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]


class TokenCount(TypedDict):
    input_tokens: int


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    """The prompt's tokens are the sum of the first three."""

    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class Ending(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessageReply(Ending):
    type: Literal["message"]
    id: str
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage


class TextDelta(TypedDict):
    type: Literal["text_delta"]
    text: str


class ThinkingDelta(TypedDict):
    type: Literal["thinking_delta"]
    thinking: str


class SignatureDelta(TypedDict):
    type: Literal["signature_delta"]
    signature: str


class InputDelta(TypedDict):
    type: Literal["input_json_delta"]
    partial_json: str


ContentDelta = TextDelta | ThinkingDelta | SignatureDelta | InputDelta


class BlockStart(TypedDict):
    type: Literal["content_block_start"]
    index: int
    content_block: ContentBlock


class BlockDelta(TypedDict):
    type: Literal["content_block_delta"]
    index: int
    delta: ContentDelta


class BlockStop(TypedDict):
    type: Literal["content_block_stop"]
    index: int


class MessageStart(TypedDict):
    type: Literal["message_start"]
    message: MessageReply


class MessageDelta(TypedDict):
    type: Literal["message_delta"]
    delta: Ending
    usage: MessageUsage


class MessageStop(TypedDict):
    type: Literal["message_stop"]


BlockEvent = BlockStart | BlockDelta | BlockStop
MessageEvent = MessageStart | BlockStart | BlockDelta | BlockStop | MessageDelta | MessageStop
