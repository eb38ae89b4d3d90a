"""Fills each call of the encoder with the windows of all waiting requests."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from shard.answering.windows import Logits, Passage, Window

Encode = Callable[[Sequence[Window]], Awaitable[list[Logits]]]


@dataclass
class _Job:
    windows: Iterator[Window]  # each is built only when its turn comes
    count: int
    outcome: "asyncio.Future[list[Logits]]"
    sent: int = 0
    logits: list[Logits] = field(default_factory=list)


class WindowBatcher:
    """Requests take turns, a window each, so a short one never waits for the whole of a long one.

    No call waits to be filled: what arrives during one call shares the next.
    """

    def __init__(self, encode: Encode, batch_size: int) -> None:
        self._encode, self._batch_size = encode, batch_size
        self._jobs: deque[_Job] = deque()
        self._calling: asyncio.Task[None] | None = None
        self.waiting = 0  # windows of live requests that the encoder has not been given
        self.running = 0

    async def encode(self, passages: Sequence[Passage]) -> list[list[Logits]]:
        """The logits of each passage's windows. Cancelling it drops those that are still waiting."""
        windows = (passage.window(number) for passage in passages for number in range(len(passage)))
        job = _Job(windows, sum(map(len, passages)), asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        self.waiting += job.count
        if self._calling is None or self._calling.done():
            self._calling = asyncio.create_task(self._call_until_idle())
        try:
            logits = iter(await job.outcome)
        finally:
            self.waiting -= job.count - job.sent
        return [[next(logits) for _ in range(len(passage))] for passage in passages]

    async def _call_until_idle(self) -> None:
        while owners := self._take_turns():
            self.running = len(owners)
            try:
                results = await self._encode([next(job.windows) for job in owners])
            except Exception as error:
                for job in owners:
                    if not job.outcome.done():
                        job.outcome.set_exception(error)
            else:
                for job, logits in zip(owners, results, strict=True):
                    job.logits.append(logits)
                    if len(job.logits) == job.count and not job.outcome.done():
                        job.outcome.set_result(job.logits)
            self.running = 0

    def _take_turns(self) -> list[_Job]:
        """The owner of each window of the next call."""
        owners: list[_Job] = []
        while self._jobs and len(owners) < self._batch_size:
            job = self._jobs.popleft()
            if not job.outcome.done():
                owners.append(job)
                job.sent += 1
                self.waiting -= 1
                if job.sent < job.count:
                    self._jobs.append(job)
        return owners
