"""What a client is told when its request fails, with TGI's statuses and error types or Anthropic's."""

import re
from typing import Literal

from starlette.datastructures import Headers
from starlette.types import Scope
from typing_extensions import NotRequired, TypedDict  # before Python 3.12, pydantic reads only these

from launcher.chat.errors import ChatError, TemplateError, ToolError
from launcher.limits import MAX_ERROR_CHARACTERS

_OPENAI_AGENT = re.compile(r"(Async)?(Azure)?OpenAI/")
_INVALID = "Input validation error: "

_ANTHROPIC_STATUSES = {415: 400, 422: 400, 424: 500, 431: 413}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ErrorReply(TypedDict):
    error: str
    error_type: str


class OpenAiError(TypedDict):
    message: str
    type: str
    param: None
    code: str


class OpenAiErrorReply(TypedDict):
    error: OpenAiError
    error_type: str


class AnthropicError(TypedDict):
    type: str
    message: str
    details: NotRequired[dict[str, object]]


class AnthropicErrorReply(TypedDict):
    type: Literal["error"]
    error: AnthropicError
    request_id: str | None


def is_anthropic_path(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


def speaks_anthropic(request: Scope) -> bool:
    """On the routes that it shares with other APIs, such as /v1/models, a header tells."""
    return is_anthropic_path(request["path"]) or "anthropic-version" in Headers(scope=request)


def anthropic_status(status: int) -> int:
    return _ANTHROPIC_STATUSES.get(status, status)


class ApiError(Exception):
    """Its message may quote the request, so it goes to the client and never to the log."""

    details: dict[str, object] | None = None  # for Anthropic's clients to act on

    def __init__(self, status: int, error_type: str, message: str) -> None:
        if len(message) > MAX_ERROR_CHARACTERS:  # a long quotation is in the middle, and the fix at the end
            kept = (MAX_ERROR_CHARACTERS - 3) // 2
            message = f"{message[:kept]}...{message[-kept:]}"
        super().__init__(message)
        self.status = status
        self.error_type = error_type

    def body(self) -> ErrorReply:
        return {"error": str(self), "error_type": self.error_type}

    def anthropic_body(self, request_id: str | None) -> AnthropicErrorReply:
        kind = _ANTHROPIC_TYPES.get(anthropic_status(self.status), "invalid_request_error")
        error: AnthropicError = {"type": kind, "message": str(self).removeprefix(_INVALID)}
        if self.details:
            error["details"] = self.details
        return {"type": "error", "error": error, "request_id": request_id}

    def status_for(self, request: Scope) -> int:
        return anthropic_status(self.status) if speaks_anthropic(request) else self.status

    def body_for(
        self, request: Scope, request_id: str | None
    ) -> ErrorReply | OpenAiErrorReply | AnthropicErrorReply:
        """OpenAI's SDKs look for the message inside an object. TGI's clients expect a string there."""
        if speaks_anthropic(request):
            return self.anthropic_body(request_id)
        request_headers = Headers(scope=request)
        # Frameworks replace the SDK's user agent, but keep the headers that its generator, Stainless, adds.
        agent = request_headers.get("user-agent", "")
        if "x-stainless-lang" not in request_headers and not _OPENAI_AGENT.match(agent):
            return self.body()
        is_ours = self.status == 424 or self.status >= 500
        kind = (
            "server_error"
            if is_ours
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        error: OpenAiError = {"message": str(self), "type": kind, "param": None, "code": self.error_type}
        return {"error": error, "error_type": self.error_type}


class LongPromptError(ApiError):
    """A class of its own, for an API that has other words for it."""

    def __init__(self, cause: str) -> None:
        super().__init__(422, "validation", _INVALID + cause)


class CutCallError(ApiError):
    """A stream has sent the start of a call that will have no end."""

    def __init__(self, is_full: bool) -> None:
        cause = (
            "the context ran out inside a tool call, so do not run it: "
            "shorten the conversation, or start the server with a larger --max-total-tokens"
            if is_full
            else "a stop ended the reply inside a tool call, so do not run it: "
            "take that stop out of `stop` or `stop_token_ids`"
        )
        super().__init__(422, "tool_error", f"Tool error: {cause}")
        self.is_full = is_full


def invalid(cause: str) -> ApiError:
    return ApiError(422, "validation", _INVALID + cause)


def chat_error(error: ChatError) -> ApiError:
    if isinstance(error, TemplateError):
        return ApiError(422, "template_error", f"Template error: {error}")
    if isinstance(error, ToolError):
        return ApiError(422, "tool_error", f"Tool error: {error}")
    return generation_error(str(error))


def generation_error(cause: str) -> ApiError:
    return ApiError(424, "generation", f"Request failed during generation: {cause}")


def overloaded() -> ApiError:
    return ApiError(429, "overloaded", "Model is overloaded")


def shutting_down() -> ApiError:
    return ApiError(503, "shutdown", "The server is shutting down: send the request again")
