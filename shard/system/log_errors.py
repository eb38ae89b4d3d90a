"""What the log may say of exceptions and warnings. Their messages may quote a request, so most stay out."""

import logging
import sys
import threading
import traceback
import warnings

from loguru import logger

from shard.system.log_text import TRACEBACK
from shard.types import LimitError, LogitsError, RequestError

_sees_requests = False


def traceback_of(error: BaseException) -> str:
    """That of the error and of those that led to it. Once there are requests, each ends in a bare type."""
    if not _sees_requests:
        return "".join(traceback.format_exception(error)).rstrip()
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return "\nThat led to:\n".join(
        f"{TRACEBACK}\n{''.join(traceback.format_tb(each.__traceback__))}{type(each).__name__}"
        for each in reversed(chain)
    )


def withhold_stray_messages() -> None:
    """For a process that is about to see requests. Python would print each of these in full on stderr."""
    global _sees_requests
    _sees_requests = True

    def log(what: str, error: BaseException | None) -> None:
        if not isinstance(error, SystemExit):
            logger.opt(exception=error).error(what)

    def warn(_: object, category: type[Warning], filename: str, lineno: int, *__: object) -> None:
        logger.warning("{} at {}:{}", category.__name__, filename, lineno)

    sys.excepthook = lambda _, error, __: log("Unexpected failure", error)
    threading.excepthook = lambda failure: log("A thread failed", failure.exc_value)
    sys.unraisablehook = lambda failure: log("A clean-up failed", failure.exc_value)
    warnings.showwarning = warn  # type: ignore[assignment]
    logging.lastResort = _PlaceOnly(logging.WARNING)


class _PlaceOnly(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        logger.opt(exception=error).warning(
            "{} from {} at {}:{}", record.levelname, record.name, record.pathname, record.lineno
        )


def loggable(error: Exception) -> str:
    if isinstance(error, RequestError) and not isinstance(error, LimitError | LogitsError):
        return f"{error.topic} cannot be served"
    return str(error)


def without_message(error: BaseException) -> str:
    """Its type, and where it was raised."""
    return f"{type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}".rstrip()
