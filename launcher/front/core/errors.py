"""What a client is told when its request fails, with TGI's statuses and error types."""

import re
from collections.abc import Mapping

from typing_extensions import TypedDict  # before Python 3.12, pydantic reads only this one

from launcher.chat.errors import ChatError, TemplateError, ToolError
from launcher.limits import MAX_ERROR_CHARACTERS

_OPENAI_AGENT = re.compile(r"(Async)?(Azure)?OpenAI/")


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


class ApiError(Exception):
    """Its message may quote the request, so it goes to the client and never to the log."""

    def __init__(self, status: int, error_type: str, message: str) -> None:
        if len(message) > MAX_ERROR_CHARACTERS:  # a long quotation is in the middle, and the fix at the end
            kept = (MAX_ERROR_CHARACTERS - 3) // 2
            message = f"{message[:kept]}...{message[-kept:]}"
        super().__init__(message)
        self.status = status
        self.error_type = error_type

    def body(self) -> ErrorReply:
        return {"error": str(self), "error_type": self.error_type}

    def body_for(self, request_headers: Mapping[str, str]) -> ErrorReply | OpenAiErrorReply:
        """OpenAI's SDKs look for the message inside an object. TGI's clients expect a string there."""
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


def invalid(cause: str) -> ApiError:
    return ApiError(422, "validation", f"Input validation error: {cause}")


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
