"""What the log may say of a failure. An exception's message may quote a request, so most stay out."""

import traceback

from shard.types import LimitError, LogitsError, RequestError


def loggable(error: Exception) -> str:
    if isinstance(error, RequestError) and not isinstance(error, LimitError | LogitsError):
        return f"{error.topic} cannot be served"
    return str(error)


def without_message(error: BaseException) -> str:
    """Its type, and where it was raised."""
    return f"{type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}".rstrip()
