"""Carries a child's output into the launcher's log, and remembers what may explain its death."""

import re
import threading
import time
from collections.abc import Callable
from typing import IO, NamedTuple

from loguru import logger

from shard.system.log_output import LAST_CHARACTERS, Backlog
from shard.system.logs import LEVELS
from shard.system.progress import ChildProgress

# A line of output -> (level, text), or None where the line is not in the child's log format.
LineParser = Callable[[str], tuple[str, str] | None]

LONGEST_LINE = 128 * 1024  # room for the longest message, however JSON escapes it
_PYTHON_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(: |$)")
_RECENT_SECONDS = 10.0
# A panic in Rust, as in a router or a tokenizer. Its message has any number of lines, and no sure end.
_PANIC = re.compile(r"thread '.*'( \(\d+\))? panicked at ")
_AFTER_PANIC = re.compile(r"note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace$")
_PANIC_SECONDS = 1.0


class _Heard(NamedTuple):
    text: str
    at: float


class Relay:
    """Readers never wait for the log: when it falls too far behind, lines are dropped and counted."""

    def __init__(self, name: str, stdout: IO[bytes], stderr: IO[bytes], parse: LineParser) -> None:
        self._name = name
        self._parse = parse
        self._changed = threading.Condition()
        self._backlog: Backlog[tuple[str, str]] = Backlog()
        self.sees_requests = False  # from then on a panic's message is left out, since it may quote one
        self._panic_ends = 0.0
        self._open_pipes = 2
        self._progress = ChildProgress()
        self._last_error: _Heard | None = None
        self._last_stderr: _Heard | None = None
        self._threads = [
            threading.Thread(target=self._read, args=(stdout, False), daemon=True),
            threading.Thread(target=self._read, args=(stderr, True), daemon=True),
            threading.Thread(target=self._write, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def finish(self, timeout: float) -> None:
        """Waits until the pipes are closed and logged. If that takes too long, only the last lines are."""
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        with self._changed:
            self._backlog.shrink_to(LAST_CHARACTERS)
            self._open_pipes = 0
            self._changed.notify()
        self._threads[-1].join(timeout)

    def last_words(self) -> str | None:
        """The last error, or else the last line on stderr. Old ones explain nothing."""
        for heard in (self._last_error, self._last_stderr):
            if heard and time.monotonic() - heard.at < _RECENT_SECONDS:
                return heard.text
        return None

    def _read(self, pipe: IO[bytes], is_stderr: bool) -> None:
        with pipe:
            while raw := pipe.readline(LONGEST_LINE):
                rest = raw
                while rest and not rest.endswith(b"\n"):  # the tail of an over-long line is skipped
                    rest = pipe.readline(LONGEST_LINE)
                # Of a progress bar's redraws, only the last matters.
                line = raw.decode(errors="replace").rstrip().rpartition("\r")[2]
                if line and (is_stderr or not self._progress.hear(line)):
                    self._hear(line, is_stderr)
        if not is_stderr:
            self._progress.stop()
        with self._changed:
            self._open_pipes -= 1
            self._changed.notify()

    def _hear(self, line: str, is_stderr: bool) -> None:
        if is_stderr and self.sees_requests and self._is_panic_message(line):
            return
        # Entries come on stdout. On stderr, a line that looks like one is text that something quoted.
        parsed = None if is_stderr and line.lstrip().startswith("{") else self._parse(line)
        if parsed:
            level, text = parsed[0] if parsed[0] in LEVELS else "INFO", parsed[1].rstrip()
        elif is_stderr:
            level, text = "ERROR" if _PYTHON_EXCEPTION.match(line) else "WARNING", line
            self._last_stderr = _Heard(line, time.monotonic())
        else:
            level, text = "INFO", line
        if level in ("ERROR", "CRITICAL"):
            self._last_error = _Heard(text, time.monotonic())
        if text:
            self._enqueue(level, text)

    def _is_panic_message(self, line: str) -> bool:
        if _PANIC.match(line):
            self._panic_ends = time.monotonic() + _PANIC_SECONDS
            return False
        if _AFTER_PANIC.match(line):
            self._panic_ends = 0.0
        return time.monotonic() < self._panic_ends

    def _enqueue(self, level: str, text: str) -> None:
        with self._changed:
            self._backlog.add((level, text), len(text))
            self._changed.notify()

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._open_pipes <= 0)
                if not self._backlog:
                    return
                level, text = self._backlog.take()
                dropped = 0 if self._backlog else self._backlog.take_count()
            logger.log(level, "{}: {}", self._name, text)
            self._report(dropped)

    def _report(self, dropped: int) -> None:
        if dropped:
            logger.warning(
                f"{self._name}: {dropped} lines dropped, as they came faster than the log took them"
            )
