"""How far a long job has come: a bar on a terminal, and a line of the log now and then elsewhere.

    with Progress("Answering", total=len(lines), unit="lines") as progress:
        progress.advance()

A thread of its own does the showing, so counting is cheap and a long step still shows signs of life. Of
jobs that run at once, the one that began last is shown. A child's are shown by its launcher.
"""

import contextlib
import itertools
import json
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, replace
from typing import Literal

from loguru import logger

from shard.system.progress_text import BYTES, Count, bar
from shard.system.status_line import StatusLine, can_redraw

REDRAW_SECONDS = 0.2
FIRST_LINE_SECONDS, LONGEST_SILENCE_SECONDS = 5.0, 30.0  # the gap between lines doubles from one to the other
REPORTS_VARIABLE = "SHARD_REPORTS_PROGRESS"  # set for a child whose output a launcher reads

# A terminal's last line, what sends a line to the launcher, or the log.
Outlet = StatusLine | Callable[[str], object] | Literal["log"]

_REPORT = '{"progress": '
_keys = itertools.count()
_lock = threading.RLock()
_running: list["Progress"] = []
_current: ContextVar["Progress | None"] = ContextVar("progress", default=None)
_outlet: Outlet | None = None


def show_through(outlet: Outlet) -> None:
    """Until this is called, as by a library's caller who has a log of their own, bars go to stderr."""
    global _outlet
    _outlet = outlet


def report(done: int = 0, total: int | None = None, unit: str = "", note: str = "") -> None:
    """The count of the job whose block this thread is in, if any. It is for code that many jobs call."""
    if job := _current.get():
        job.count = Count(job.count.what, total, unit, done, note, is_steady=unit == BYTES)


class Progress:
    """Any thread may count. The block logs one line when it succeeds, and `quiet` shows nothing at all."""

    def __init__(
        self,
        what: str,
        total: int | None = None,
        unit: str = "",
        *,
        done: int = 0,
        measure: Callable[[], int] | None = None,
        quiet: bool = False,
    ) -> None:
        """`done` is what an earlier run did. `measure` is asked for the count where nothing reports it.

        A child's job with no name counts for the one in which the launcher started that child.
        """
        self.count = Count(what, total, unit, done)
        self._done_before, self._measure, self._quiet = done, measure, quiet
        self._key = next(_keys)
        self._counting = threading.Lock()
        self._ended = threading.Event()
        self._started = time.monotonic()
        self._outlet = _outlet or (StatusLine() if can_redraw(sys.stderr) else "log")

    def __enter__(self) -> "Progress":
        self._outer = _current.get()
        _current.set(self)
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _current.set(self._outer)
        self.stop()
        if kind is None and self.count.what and not self._quiet:
            logger.info("{} took {:.1f} s", self.count.what, time.monotonic() - self._started)

    def advance(self, by: int = 1) -> None:
        with self._counting:
            self.count.done += by

    def update(self, done: int | None = None, total: int | None = None, note: str | None = None) -> None:
        with self._counting:
            self.count.done = self.count.done if done is None else done
            self.count.total = self.count.total if total is None else total
            self.count.note = self.count.note if note is None else note

    def start(self) -> None:
        if self._quiet:
            return
        self._started = time.monotonic()
        with _lock:
            _running.append(self)
        gaps = (
            (FIRST_LINE_SECONDS, LONGEST_SILENCE_SECONDS) if self._outlet == "log" else (REDRAW_SECONDS,) * 2
        )
        threading.Thread(target=self._keep_showing, args=gaps, name="progress", daemon=True).start()

    def stop(self) -> None:
        with _lock:
            self._ended.set()
            if self not in _running:
                return
            _running.remove(self)
            if isinstance(self._outlet, StatusLine):
                self._outlet.show("")
            elif callable(self._outlet) and self.count.what:
                self._outlet(json.dumps({"progress": self._key}))

    def _keep_showing(self, gap: float, longest_gap: float) -> None:
        while not self._ended.wait(gap):
            if self._measure:
                with contextlib.suppress(OSError):  # files that are being written come and go
                    self.update(self._measure())
            with _lock:
                if _running[-1:] == [self]:
                    self._show()
            gap = min(2 * gap, longest_gap)

    def _show(self) -> None:
        count = self.count
        figures = count.after(time.monotonic() - self._started, self._done_before)
        if isinstance(self._outlet, StatusLine):
            self._outlet.show(bar(count, figures, self._outlet.columns))
        elif not callable(self._outlet):
            logger.info("{}: {}", count.what or "Working", figures)
        elif count != Count(""):
            self._outlet(json.dumps({"progress": self._key, "count": asdict(count)}))


class ChildProgress:
    """Shows in this process what one child reports. Make it in the thread that starts the child."""

    def __init__(self) -> None:
        self._outer = _current.get()
        self._jobs: dict[int, Progress] = {}

    def hear(self, line: str) -> bool:
        """False for a line that is no report."""
        if not line.startswith(_REPORT):
            return False
        try:
            heard = json.loads(line)
            key, count = int(heard["progress"]), Count(**heard["count"]) if "count" in heard else None
        except (ValueError, TypeError):
            return False
        if not count:
            if ended := self._jobs.pop(key, None):
                ended.stop()
        elif count.what:
            if key not in self._jobs:
                self._jobs[key] = Progress(count.what, done=count.done)
                self._jobs[key].start()
            self._jobs[key].count = count
        elif self._outer:
            self._outer.count = replace(count, what=self._outer.count.what)
        return True

    def stop(self) -> None:
        """For when the child has gone, perhaps with no last word."""
        while self._jobs:
            self._jobs.popitem()[1].stop()
