"""A line at the foot of a terminal that is drawn again in place, below whatever is logged."""

import os
import sys
import threading
from collections.abc import Callable
from typing import TextIO

_USUAL_COLUMNS = 100


def can_redraw(stream: TextIO | None) -> bool:
    """Whether it is a terminal or a notebook's cell, where a carriage return goes back over the line."""
    if type(stream).__module__.startswith("ipykernel."):
        return True
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


class StatusLine:
    """Also a sink for loguru. It neither hides the cursor nor leaves its line, so a kill spoils nothing."""

    def __init__(self, stream: TextIO | None = None, send: Callable[[str], object] | None = None) -> None:
        """`send` writes to `stream` in its place, such as through a queue."""
        self._stream = stream or sys.stderr
        self._send = send or self._write_now
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._shown = ""

    @property
    def columns(self) -> int:
        """One is left free, since some terminals move to the next line once the last is written."""
        try:
            return (os.get_terminal_size(self._stream.fileno()).columns or _USUAL_COLUMNS) - 1
        except OSError:
            return _USUAL_COLUMNS - 1

    def show(self, text: str) -> None:
        """`text` fills `columns`, or is empty to take the line away."""
        with self._lock:
            if text != self._shown:
                self._send(f"\r{text}" if text else self._eraser())
                self._shown = text

    def write(self, line: str) -> None:
        if os.getpid() != self._owner:  # a forked worker, in which the lock may be held for good
            self._send(line)
            return
        with self._lock:
            self._send(self._eraser() + line + self._shown if self._shown else line)

    def _eraser(self) -> str:
        return f"\r{' ' * self.columns}\r"  # a notebook knows no escape sequence for it

    def _write_now(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()
