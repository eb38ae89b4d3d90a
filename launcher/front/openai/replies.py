"""The shapes of OpenAI-style replies. They type the code that builds them and document the API."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict  # before Python 3.12, pydantic reads only these

from launcher.front.core.token_spans import TokenSpan


class ChatTokenizeReply(TypedDict):
    tokenize_response: list[TokenSpan]
    templated_text: str


class PromptDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Envelope(TypedDict):
    object: str
    id: str
    created: int
    model: str
    system_fingerprint: str


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str


class CompletionReply(Envelope):
    choices: list[CompletionChoice]
    usage: NotRequired[Usage]


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class Logprobs(TypedDict):
    content: list[TokenLogprob]


class CalledFunction(TypedDict):
    description: None
    name: str
    arguments: str


class OutputToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class OutputMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[OutputToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: OutputMessage
    logprobs: Logprobs | None
    finish_reason: str


class ChatReply(Envelope):
    choices: list[ChatChoice]
    usage: Usage


class FunctionDelta(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCallDelta(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class Delta(TypedDict, total=False):
    """Clients join the deltas' strings, so the role and a call's id and name come only in the first."""

    role: Literal["assistant"]
    content: str
    reasoning_content: str
    tool_calls: list[ToolCallDelta]


class ChatEventChoice(TypedDict):
    index: int
    delta: Delta
    logprobs: Logprobs | None
    finish_reason: str | None


class ChatEvent(Envelope):
    choices: list[ChatEventChoice]
    usage: Usage | None


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    context_length: int  # of a prompt and its reply together
    max_model_len: int  # the same, as vLLM's clients look for it
    max_input_tokens: int
    parent: NotRequired[str]  # of an adapter
    type: Literal["model"]  # this and the rest are for Anthropic's clients
    display_name: str
    created_at: str
    lifecycle: Literal["active"]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool  # Anthropic's clients read the list in pages
    first_id: str
    last_id: str
