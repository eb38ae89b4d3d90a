"""What a client is told when its request fails, with TGI's statuses and error types."""

from launcher.front.replies import ErrorReply


class ApiError(Exception):
    """Its message may quote the request, so it goes to the client and never to the log."""

    def __init__(self, status: int, error_type: str, message: str) -> None:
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
