"""Fills each call of an encoder with the windows of all waiting requests."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shard.backends.base import Rows, Window

Encode = Callable[[Sequence[Window]], Awaitable[list[Rows]]]


@dataclass
class _Job:
    windows: Iterator[Window]  # each is built only when its turn comes
    count: int
    outcome: "asyncio.Future[list[Rows]]"
    sent: int = 0
    next_window: Window | None = None  # one that did not fit into the last call
    scores: dict[int, Rows] = field(default_factory=dict)


class _Turn(NamedTuple):
    job: _Job
    number: int
    window: Window


class WindowBatcher:
    """Requests take turns, a window each, so a short one never waits for the whole of a long one.

    No call waits to be filled: what arrives during one call shares the next.
    """

    def __init__(
        self, encode: Encode, batch_size: int, most_tokens: float = math.inf, calls: int = 1
    ) -> None:
        """A call has at most `most_tokens`, unless it has only one window. So many `calls` run at once."""
        self._encode, self._batch_size, self._most_tokens, self._calls = (
            encode,
            batch_size,
            most_tokens,
            calls,
        )
        self._jobs: deque[_Job] = deque()
        self._calling: list[asyncio.Task[None]] = []
        self.waiting = 0  # windows of live requests that the encoder has not been given
        self.running = 0

    async def encode(self, windows: Iterator[Window], count: int) -> list[Rows]:
        """Cancelling it drops the windows that are still waiting."""
        job = _Job(windows, count, asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        self.waiting += job.count
        self._calling = [task for task in self._calling if not task.done()]
        while len(self._calling) < self._calls:
            self._calling.append(asyncio.create_task(self._call_until_idle()))
        try:
            return await job.outcome
        finally:
            self.waiting -= job.count - job.sent

    async def _call_until_idle(self) -> None:
        while turns := self._take_turns():
            self.running += len(turns)
            try:
                results = await self._encode([turn.window for turn in turns])
            except Exception as error:
                for turn in turns:
                    if not turn.job.outcome.done():
                        turn.job.outcome.set_exception(error)
            else:
                for (job, number, _), scores in zip(turns, results, strict=True):
                    job.scores[number] = scores
                    if len(job.scores) == job.count and not job.outcome.done():
                        job.outcome.set_result([job.scores[each] for each in range(job.count)])
            self.running -= len(turns)

    def _take_turns(self) -> list[_Turn]:
        turns, tokens = list[_Turn](), 0
        while self._jobs and len(turns) < self._batch_size:
            if (job := self._jobs.popleft()).outcome.done():
                continue
            window = next(job.windows) if job.next_window is None else job.next_window
            tokens += window.shape[1]
            if turns and tokens > self._most_tokens:
                job.next_window = window
                self._jobs.appendleft(job)
                break
            turns.append(_Turn(job, job.sent, window))
            job.sent, job.next_window = job.sent + 1, None
            self.waiting -= 1
            if job.sent < job.count:
                self._jobs.append(job)
        return turns
