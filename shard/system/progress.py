"""How far a long job has come: a bar on a terminal, and a line of the log now and then elsewhere.

    with Progress("Answering", total=len(lines), unit="lines") as progress:
        progress.advance()

A thread of its own does the showing, so counting is cheap and a long step still shows signs of life.
"""

import contextlib
import dataclasses
import itertools
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from loguru import logger

from shard.system import logs
from shard.system.files import size
from shard.system.log_text import as_one_entry

BYTES = "bytes"
REDRAW_SECONDS = 0.2
FIRST_LINE_SECONDS, LONGEST_SILENCE_SECONDS = 5.0, 30.0  # the gap between lines doubles from one to the other

_REPORT = '{"progress": '
_keys = itertools.count()
_lock = threading.RLock()
_drawn: list["Progress"] = []  # the bar is that of the job which began last
_reports_to_parent = False


@dataclass
class Count:
    what: str
    total: int | None = None
    unit: str = ""
    done: int = 0
    note: str = ""  # what is under way

    def __str__(self) -> str:
        if self.unit == BYTES:
            return size(self.done) + (f" of {size(self.total)}" if self.total else "")
        if self.total:
            return f"{self.done:,} of {self.total:,} {self.unit}".rstrip()
        return f"{self.done:,} {self.unit}".rstrip() if self.unit or self.done else ""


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
        """`done` is what an earlier run did. `measure` is asked for the count where nothing reports it."""
        self.count = Count(what, total, unit, done)
        self._done_before = done
        self._measure = measure
        self._quiet = quiet
        self._key = next(_keys)
        self._counting = threading.Lock()
        self._ended = threading.Event()
        self._started = time.monotonic()

    def __enter__(self) -> "Progress":
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop()
        if kind is None and not self._quiet:
            self._take_measure()
            counted = f" ({self.count})" if str(self.count) else ""
            logger.info("{} took {:.1f} s{}", self.count.what, time.monotonic() - self._started, counted)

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
        if _reports_to_parent:
            self._report()
            show, gaps = self._report, (REDRAW_SECONDS, REDRAW_SECONDS)
        elif logs.status_line():
            with _lock:
                _drawn.append(self)
            show, gaps = self._draw, (REDRAW_SECONDS, REDRAW_SECONDS)
        else:
            show, gaps = self._log, (FIRST_LINE_SECONDS, LONGEST_SILENCE_SECONDS)
        threading.Thread(target=self._keep_showing, args=(show, *gaps), name="progress", daemon=True).start()

    def stop(self) -> None:
        with _lock:
            self._ended.set()
            if self in _drawn:
                _drawn.remove(self)
                if line := logs.status_line():
                    line.show("")
            elif _reports_to_parent and not self._quiet:
                logs.write_line(json.dumps({"progress": self._key}))

    def _keep_showing(self, show: Callable[[], None], gap: float, longest_gap: float) -> None:
        while not self._ended.wait(gap):
            self._take_measure()
            with _lock:
                if not self._ended.is_set():
                    show()
            gap = min(2 * gap, longest_gap)

    def _take_measure(self) -> None:
        if self._measure:
            with contextlib.suppress(OSError):  # files that are being written come and go
                self.update(self._measure())

    def _report(self) -> None:
        logs.write_line(json.dumps({"progress": self._key, "count": dataclasses.asdict(self.count)}))

    def _log(self) -> None:
        logger.info("{}: {}", self.count.what, self._figures())

    def _draw(self) -> None:
        if self is _drawn[-1] and (line := logs.status_line()):
            line.show(_bar(self.count, self._figures(), line.columns))

    def _figures(self) -> str:
        count, seconds = self.count, time.monotonic() - self._started
        parts = [str(count), f"{_clock(seconds)} so far"]
        if count.total and self._done_before < count.done < count.total and not count.note:
            left = seconds * (count.total - count.done) / (count.done - self._done_before)
            parts.append(f"about {_clock(left)} left")
        return ", ".join(filter(None, [*parts, count.note]))


def report_to_parent() -> None:
    """For a child whose output a launcher reads: the launcher shows its progress, as it has the terminal."""
    global _reports_to_parent
    _reports_to_parent = True


class ChildProgress:
    """Shows in this process what one child reports."""

    def __init__(self) -> None:
        self._jobs: dict[int, Progress] = {}

    def hear(self, line: str) -> bool:
        """False for a line that is no report."""
        if not line.startswith(_REPORT):
            return False
        try:
            report = json.loads(line)
            key, count = int(report["progress"]), Count(**report["count"]) if "count" in report else None
        except (ValueError, TypeError):
            return False
        if count and key in self._jobs:
            self._jobs[key].count = count
        elif count:
            self._jobs[key] = Progress(count.what, count.total, count.unit, done=count.done)
            self._jobs[key].start()
        elif key in self._jobs:
            self._jobs.pop(key).stop()
        return True

    def stop(self) -> None:
        """For when the child has gone, perhaps with no last word."""
        while self._jobs:
            self._jobs.popitem()[1].stop()


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes >= 60 else f"{minutes}:{second:02}"


def _bar(count: Count, figures: str, columns: int) -> str:
    from rich.console import Console  # only a terminal pays for the import
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    console = Console(stderr=True, width=columns, force_terminal=True, force_jupyter=False)
    width = max(5, min(30, columns // 6))
    bar = ProgressBar(count.total or None, count.done, width)
    what, rest = Text(as_one_entry(count.what)), Text(as_one_entry(figures))
    what.truncate(max(columns // 4, columns - width - rest.cell_len - 2), overflow="ellipsis")
    drawn = Text.assemble(*((part.text, part.style or "") for part in console.render(bar)))
    drawn.truncate(width, pad=True)
    line = Text(" ").join([what, drawn, rest])
    line.truncate(columns, overflow="ellipsis", pad=True)
    with console.capture() as captured:
        console.print(line, end="", soft_wrap=True)
    return captured.get()
