"""A job's progress in words, and as a bar."""

from dataclasses import dataclass

from shard.system.files import size
from shard.system.log_text import as_one_entry

BYTES = "bytes"


@dataclass
class Count:
    what: str
    total: int | None = None
    unit: str = ""
    done: int = 0
    note: str = ""  # what is under way
    is_steady: bool = True  # whether its steps are so alike that the time left can be told

    def __str__(self) -> str:
        if self.unit == BYTES:
            return size(self.done) + (f" of {size(self.total)}" if self.total else "")
        if self.total:
            return f"{self.done:,} of {self.total:,} {self.unit}".rstrip()
        return f"{self.done:,} {self.unit}".rstrip() if self.unit or self.done else ""

    def after(self, seconds: float, done_before: int) -> str:
        parts = [str(self), f"{_clock(seconds)} so far"]
        if self.is_steady and self.total and done_before < self.done < self.total:
            parts.append(
                f"about {_clock(seconds * (self.total - self.done) / (self.done - done_before))} left"
            )
        return ", ".join(filter(None, [*parts, self.note]))


def bar(count: Count, figures: str, columns: int) -> str:
    """A line of exactly so many columns."""
    from rich.console import Console  # only a terminal pays for the import
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    console = Console(stderr=True, width=columns, force_terminal=True, force_jupyter=False)
    width = max(5, min(30, columns // 7))
    what, rest = Text(as_one_entry(count.what)), Text(as_one_entry(figures))
    what.truncate(max(columns // 4, columns - width - rest.cell_len - 2), overflow="ellipsis")
    parts = console.render(ProgressBar(count.total or None, count.done, width))
    drawn = Text.assemble(*((part.text, part.style or "") for part in parts))
    drawn.truncate(width, pad=True)
    line = Text(" ").join([what, drawn, rest])
    line.truncate(columns, overflow="ellipsis", pad=True)
    with console.capture() as captured:
        console.print(line, end="", soft_wrap=True)
    return captured.get()


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes >= 60 else f"{minutes}:{second:02}"
