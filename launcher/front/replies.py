"""The shapes of replies. They type the code that builds them and document the API; nothing runs per token."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict  # before Python 3.12, pydantic reads only these


class ErrorReply(TypedDict):
    error: str
    error_type: str


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class OutputToken(PrefillToken):
    special: bool


class Ending(TypedDict):
    finish_reason: str
    generated_tokens: int
    seed: int | None


class SequenceDetails(Ending):
    prefill: list[PrefillToken]
    tokens: list[OutputToken]
    top_tokens: NotRequired[list[list[OutputToken]]]


class BestOfSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: NotRequired[list[BestOfSequence]]


class GenerateReply(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamDetails(Ending):
    input_length: int


class GenerateEvent(TypedDict):
    index: int
    token: OutputToken
    top_tokens: NotRequired[list[OutputToken]]
    generated_text: str | None
    details: StreamDetails | None


class TokenSpan(TypedDict):
    """`start` and `stop` count bytes of UTF-8."""

    id: int
    text: str
    start: int
    stop: int


class ChatTokenizeReply(TypedDict):
    tokenize_response: list[TokenSpan]
    templated_text: str


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Envelope(TypedDict):
    object: str
    id: str
    created: int
    model: str
    system_fingerprint: str


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: None
    finish_reason: str


class CompletionReply(Envelope):
    choices: list[CompletionChoice]
    usage: NotRequired[Usage]


class TopLogprob(TypedDict):
    token: str
    logprob: float | None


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
    content: NotRequired[str]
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


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_dtype: str
    model_device_type: str
    model_pipeline_tag: str
    max_batch_size: int
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: None
    docker_label: None
