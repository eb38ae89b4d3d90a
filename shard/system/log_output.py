"""Gets a log's lines to its reader, and keeps a reader that is slow or gone from holding up the process."""

import contextlib
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TextIO, TypeVar

T = TypeVar("T")

BACKLOG_CHARACTERS = 4 * 1024 * 1024
LAST_CHARACTERS = 32 * 1024  # of the newest lines, which are kept when there is no time for the rest
_LINE_OVERHEAD = 100  # so that a flood of tiny lines fills a backlog too

# Whoever logs waits this long for the line to be out, since a crash or a hang may come next.
_WRITE_SECONDS = 0.05
_RESPITE_SECONDS = 1.0  # after a wait in vain, before anyone waits again
# At exit: for a reader that keeps reading, for one that has stopped, and then for the newest lines.
EXIT_SECONDS, _STALL_SECONDS, _LAST_SECONDS = 20.0, 4.0, 1.0


class Backlog(Generic[T]):
    """Lines that wait for a log, in bounded memory. The oldest give way. The caller does the locking."""

    def __init__(self) -> None:
        self._lines: deque[tuple[T, int]] = deque()
        self._size = 0
        self._dropped = 0

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, line: T, characters: int) -> None:
        self._lines.append((line, characters + _LINE_OVERHEAD))
        self._size += characters + _LINE_OVERHEAD
        if self._size > BACKLOG_CHARACTERS:  # many at once, or every line would follow a gap
            self.shrink_to(BACKLOG_CHARACTERS * 3 // 4)

    def shrink_to(self, characters: int) -> None:
        """The newest line always stays."""
        while self._size > characters and len(self._lines) > 1:
            self.take()
            self._dropped += 1

    def take(self) -> T:
        line, size = self._lines.popleft()
        self._size -= size
        return line

    def take_count(self) -> int:
        """How many lines were dropped since the last call."""
        dropped, self._dropped = self._dropped, 0
        return dropped


def has_reader(stream: TextIO) -> bool:
    """Whether it is a pipe, a socket or a terminal, where a write may wait for someone else."""
    try:
        return not stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except OSError:  # it is in memory
        return False


class QueuedOutput:
    """A stream for loguru that only a thread of its own waits for. `gap` words a count of dropped lines."""

    def __init__(self, stream: TextIO, gap: Callable[[int], str]) -> None:
        # Python cannot exit while a thread is blocked inside the stream's own `write`.
        self._descriptor, self.encoding = stream.fileno(), stream.encoding
        self._gap = gap
        self._owner = os.getpid()
        self._changed = threading.Condition()
        self._backlog: Backlog[str] = Backlog()
        self._is_writing = self._is_stopped = False
        self._written = 0
        self._respite_ends = 0.0
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def write(self, line: str) -> None:
        if os.getpid() != self._owner:  # a forked worker has no such thread
            self._send(line)
            return
        with self._changed:
            should_wait = self._is_idle() and time.monotonic() >= self._respite_ends
            self._backlog.add(str(line), len(line))  # loguru's own string holds on to the whole record
            self._changed.notify_all()
            if should_wait and not self._changed.wait_for(self._is_idle, _WRITE_SECONDS):
                self._respite_ends = time.monotonic() + _RESPITE_SECONDS

    def stop(self, seconds: float = EXIT_SECONDS) -> None:
        """loguru calls it at exit. A reader that cannot take everything in time still gets the last lines."""
        if os.getpid() != self._owner:
            return
        deadline, written = time.monotonic() + seconds, -1
        with self._changed:
            while written != self._written and (left := deadline - time.monotonic()) > 0:
                written = self._written
                self._changed.wait_for(self._is_idle, min(left, _STALL_SECONDS))
            self._backlog.shrink_to(LAST_CHARACTERS)
            self._changed.wait_for(self._is_idle, _LAST_SECONDS)
            self._is_stopped = True
            self._changed.notify_all()

    def _is_idle(self) -> bool:
        return not (self._backlog or self._is_writing)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._backlog or self._is_stopped)
                if not self._backlog:
                    return
                self._is_writing = True
                dropped, line = self._backlog.take_count(), self._backlog.take()
            self._send(self._gap(dropped) + line if dropped else line)

    def _send(self, text: str) -> None:
        rest = text.encode(self.encoding, "backslashreplace")
        with contextlib.suppress(OSError):  # the reader has gone, and there is nobody to tell
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest[: select.PIPE_BUF]) :]
                    self._written += 1
                except BlockingIOError:  # whoever shares the pipe has made it non-blocking
                    select.select([], [self._descriptor], [])
