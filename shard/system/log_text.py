"""Keeps what clients write from forging, garbling or flooding a log."""

import re
import threading
import time
from collections import Counter
from typing import TYPE_CHECKING

from loguru import logger

if TYPE_CHECKING:
    from loguru import Record

LONGEST_MESSAGE = 8192
WINDOW_SECONDS = 10.0
MOST_ALIKE = 50  # lines of one kind in a window
MOST_OF_A_LEVEL = 1000  # lines of all kinds in a window, since a client can vary how a line begins
# Every request that is served leaves lines that are alike. They count only towards this limit.
MOST_OF_REQUESTS = 20_000

TRACEBACK = "Traceback (most recent call last):"
_CUT = " [...] "
_KIND_CHARACTERS = 60
_OF_A_REQUEST = re.compile(
    r"(front: |shard: |replica \d+: )?(\d+ repeated lines were left out, such as: )?"
    r"Request \S+(?P<was_served> (Generated|Read|Answered|ran in) )?"
)
_NUMBER = re.compile(r"\d+")


def printable(text: str) -> str:
    """`text` within the length limit, with every control character but the line feed spelt out."""
    text = _shortened(text)  # first, so that a huge message costs no more than a long one
    if not text.isprintable():
        text = "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)
    return _shortened(text)


def as_one_entry(text: str, margin: str = "    | ") -> str:
    """`printable`, on one line. Only a traceback keeps its lines, each after a margin."""
    return printable(text.replace("\n", f"\n{margin}" if TRACEBACK in text else "\\n"))


def _shortened(text: str) -> str:
    """Keeps both ends, because a message ends with its fix and a traceback with its error."""
    if len(text) <= LONGEST_MESSAGE:
        return text
    half = (LONGEST_MESSAGE - len(_CUT)) // 2
    return text[:half] + _CUT + text[-half:]


class RepeatLimit:
    """A filter for loguru. Lines are of one kind if they begin alike, apart from numbers and ids."""

    def __init__(self) -> None:
        self.hides_requests = False  # but for their errors
        self._lock = threading.Lock()
        self._window_ends = 0.0
        self._counts: Counter[tuple[str, str]] = Counter()
        self._left_out = 0
        self._example = ("INFO", "")

    def __call__(self, record: "Record") -> bool:
        if time.monotonic() >= self._window_ends:
            self.end_window()
        level, start = record["level"].name, record["message"][: 4 * _KIND_CHARACTERS]
        request = _OF_A_REQUEST.match(start)
        if request and self.hides_requests and level not in ("ERROR", "CRITICAL"):
            return False
        if request and request["was_served"]:
            limits = {(level, "requests"): MOST_OF_REQUESTS}
        else:
            kind = _NUMBER.sub("0", start[request.end() :] if request else start)[:_KIND_CHARACTERS]
            limits = {(level, f"like {kind}"): MOST_ALIKE, (level, "others"): MOST_OF_A_LEVEL}
        with self._lock:
            if all(self._counts[group] < most for group, most in limits.items()):
                self._counts.update(limits.keys())
                return True
            if not self._left_out:  # the count must appear even if no other line follows
                timer = threading.Timer(self._window_ends - time.monotonic(), self._end_window_if_due)
                timer.daemon = True
                timer.start()
            self._left_out += 1
            self._example = level, start
            return False

    def end_window(self) -> None:
        """Logs how many lines were left out, and starts to count afresh."""
        with self._lock:
            left_out, (level, start) = self._left_out, self._example
            self._left_out, self._window_ends = 0, time.monotonic() + WINDOW_SECONDS
            self._counts.clear()
        if left_out:
            logger.log(level, "{} repeated lines were left out, such as: {}", left_out, start)

    def _end_window_if_due(self) -> None:
        if time.monotonic() >= self._window_ends:
            self.end_window()
