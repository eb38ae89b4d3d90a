"""The shapes of a response and of its events."""

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict  # before Python 3.12, pydantic reads only these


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
