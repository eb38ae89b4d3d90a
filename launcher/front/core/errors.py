"""What a client is told when its request fails, with TGI's statuses and error types."""

from typing_extensions import TypedDict  # before Python 3.12, pydantic reads only this one

from launcher.front.core.limits import MAX_ERROR_CHARACTERS


class ErrorReply(TypedDict):
    error: str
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


def invalid(cause: str) -> ApiError:
    return ApiError(422, "validation", f"Input validation error: {cause}")


def template_error(cause: str) -> ApiError:
    return ApiError(422, "template_error", f"Template error: {cause}")


def tool_error(cause: str) -> ApiError:
    return ApiError(422, "tool_error", f"Tool error: {cause}")


def generation_error(cause: str) -> ApiError:
    return ApiError(424, "generation", f"Request failed during generation: {cause}")


def overloaded() -> ApiError:
    return ApiError(429, "overloaded", "Model is overloaded")


def shutting_down() -> ApiError:
    return ApiError(503, "shutdown", "The server is shutting down: send the request again")
