"""Log lines for people, for log collectors, and for a launcher that reads its children's output."""

import json
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal

from loguru import logger

from shard.log_text import RepeatLimit, as_one_entry, printable

if TYPE_CHECKING:
    from loguru import Message, Record

Style = Literal["text", "json", "tgi"]

LEVELS = ("TRACE", "DEBUG", "INFO", "SUCCESS", "WARNING", "ERROR", "CRITICAL")
# From the most verbose, with the names that TGI and Python use.
_LEVEL_WORDS = {
    "trace": "TRACE",
    "debug": "DEBUG",
    "info": "INFO",
    "warn": "WARNING",
    "warning": "WARNING",
    "error": "ERROR",
    "critical": "ERROR",  # the cause of a failure is always shown
    "off": "ERROR",
}
_TEXT_FORMAT = "<dim>{time:YYYY-MM-DD HH:mm:ss.SSS}</dim> <level>{level: <7}</level> {extra[entry]}\n"
_repeats = RepeatLimit()


def parse_level(value: str) -> str:
    """loguru's name for a level as TGI writes it. Raises ValueError saying what is expected.

    Of a filter such as `info,text_generation_router=debug`, the most verbose level counts.
    """
    named = {part.rpartition("=")[2].strip() for part in value.lower().split(",")}
    for word, level in _LEVEL_WORDS.items():
        if word in named:
            return level
    raise ValueError("one of trace, debug, info, warn, error")


def level_name(level: str) -> str:
    """As `parse_level`, for a process that must be able to log whatever it was given."""
    try:
        return level.upper() if level.upper() in LEVELS else parse_level(level)
    except ValueError:
        return "INFO"


def configure_logging(level: str = "INFO", style: Style = "text") -> None:
    """Text goes to stderr; the JSON styles go to stdout, one object a line."""
    logger.remove()
    _repeats.end_window()
    # diagnose=False keeps local variables, and so prompts, out of tracebacks.
    add = partial(logger.add, level=level_name(level), filter=_repeats, backtrace=False, diagnose=False)
    if style == "text":
        add(sys.stderr, format=_for_people)
        return
    shape = _for_launcher if style == "tgi" else _for_collector

    def write(message: "Message") -> None:
        sys.stdout.write(json.dumps(shape(message.record), default=str) + "\n")
        sys.stdout.flush()

    add(write, format="{message}")


def before_last_line() -> None:
    """Logs the count of repeated lines now, so that the next line is neither left out nor followed."""
    _repeats.end_window()


def _text(record: "Record") -> str:
    if record["exception"] is None:
        return record["message"]
    return record["message"] + "\n" + "".join(traceback.format_exception(*record["exception"])).rstrip()


def _for_people(record: "Record") -> str:
    record["extra"]["entry"] = as_one_entry(_text(record))
    return _TEXT_FORMAT


def _for_launcher(record: "Record") -> dict[str, object]:
    """Line feeds stay, for the launcher to lay out in its own style."""
    return {"text": printable(_text(record)), "record": {"level": {"name": record["level"].name}}}


def _for_collector(record: "Record") -> dict[str, object]:
    stamp, message = record["time"].isoformat(timespec="milliseconds"), as_one_entry(_text(record), margin="")
    return {"timestamp": stamp, "level": record["level"].name, "message": message, **record["extra"]}


def parse_line(line: str | bytes) -> tuple[str, str] | None:
    """The level and text of a line in the "tgi" style, or None for any other line."""
    try:
        entry = json.loads(line)
        level, text = entry["record"]["level"]["name"], entry["text"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return (level, text.rstrip("\n")) if level in LEVELS and isinstance(text, str) else None


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Log a start-up phase when it begins, and again with its duration when it succeeds."""
    logger.info("{}...", name)
    started = time.monotonic()
    yield
    logger.info("{} took {:.1f} s", name, time.monotonic() - started)
