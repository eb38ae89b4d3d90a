"""Log lines for people, for log collectors, and for a launcher that reads its children's output."""

import json
import os
import sys
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Literal, TextIO

from loguru import logger

from shard.system.log_errors import traceback_of
from shard.system.log_output import EXIT_SECONDS, QueuedOutput, has_reader
from shard.system.log_text import RepeatLimit, as_one_entry, printable
from shard.system.progress import REPORTS_VARIABLE, Progress, show_through
from shard.system.status_line import StatusLine, can_redraw

if TYPE_CHECKING:
    from loguru import Record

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
_queued: QueuedOutput | None = None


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
    global _queued
    logger.remove()
    _repeats.end_window()
    stream = sys.stderr if style == "text" else sys.stdout
    _queued = QueuedOutput(stream, partial(_gap, style)) if has_reader(stream) else None
    sink: TextIO | QueuedOutput | StatusLine = _queued or stream
    if style == "text" and can_redraw(stream) and level_name(level) in ("TRACE", "DEBUG", "INFO"):
        show_through(sink := _LoggedStatusLine(stream, _queued))
    elif style == "tgi" and _queued and os.environ.get(REPORTS_VARIABLE):
        send = _queued.write  # so that a report never lands in the middle of an entry
        show_through(lambda line: send(line + "\n"))
    else:
        show_through("log")
    logger.add(
        sink,
        level=level_name(level),
        format=partial(_format, style),
        colorize=stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb",
        filter=_repeats,
        backtrace=False,
        diagnose=False,  # or loguru would look at local variables, and so at prompts
    )


class _LoggedStatusLine(StatusLine):
    def __init__(self, stream: TextIO, queued: QueuedOutput | None) -> None:
        super().__init__(stream, queued.write if queued else None)
        self._queued = queued

    def stop(self) -> None:
        """loguru calls it at exit."""
        self.show("")
        if self._queued:
            self._queued.stop()


def finish_log(seconds: float = EXIT_SECONDS) -> None:
    """Call it before `os._exit`. An orderly exit does the same by itself."""
    if _queued:
        _queued.stop(seconds)


def hide_requests() -> None:
    """For a server whose one client already knows how each request went."""
    _repeats.hides_requests = True


def before_last_line() -> None:
    """Logs the count of repeated lines now, so that the next line is neither left out nor followed."""
    _repeats.end_window()


def _format(style: Style, record: "Record") -> str:
    text, extra = record["message"], record["extra"]
    if record["exception"] and record["exception"].value:
        text += "\n" + traceback_of(record["exception"].value)
    if style == "text":
        extra["entry"] = as_one_entry(text)
        return "{extra[entry]}\n" if extra.get("is_bare") else _TEXT_FORMAT  # bare: a command to paste
    extra["entry"] = _as_json(style, record["time"], record["level"].name, text)
    return "{extra[entry]}\n"


def _as_json(style: Style, at: datetime, level: str, text: str) -> str:
    if style == "tgi":  # line feeds stay, for the launcher to lay out in its own style
        return json.dumps({"text": printable(text), "record": {"level": {"name": level}}})
    stamp, message = at.isoformat(timespec="milliseconds"), as_one_entry(text, margin="")
    return json.dumps({"timestamp": stamp, "level": level, "message": message})


def _gap(style: Style, dropped: int) -> str:
    """Made by hand: through loguru it would come after the lines that wait, and so after the last one."""
    now, text = datetime.now(), f"{dropped} lines dropped here, as the log was not read in time"
    if style == "text":
        return f"{now.isoformat(' ', 'milliseconds')} WARNING {text}\n"
    return _as_json(style, now.astimezone(), "WARNING", text) + "\n"


def parse_line(line: str | bytes) -> tuple[str, str] | None:
    """The level and text of a line in the "tgi" style, or None for any other line."""
    try:
        entry = json.loads(line)
        level, text = entry["record"]["level"]["name"], entry["text"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return (level, text.rstrip("\n")) if level in LEVELS and isinstance(text, str) else None


def phase(
    name: str, total: int | None = None, unit: str = "", measure: Callable[[], int] | None = None
) -> Progress:
    """A block that is logged when it begins, shows its progress, and logs its duration if it succeeds."""
    logger.info("{}...", name)
    return Progress(name, total, unit, measure=measure)
