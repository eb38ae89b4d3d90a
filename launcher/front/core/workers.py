"""Threads for work that would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

VALIDATION_WORKERS = 2
# Work is measured in the characters that could be tokenised in the same time.
_INLINE_CHARACTERS = 2000  # about a millisecond
_ORDINARY_CHARACTERS = 30_000

T = TypeVar("T")


class Workers:
    """One thread for ordinary jobs and one for large ones, so that the first never wait for the second."""

    def __init__(self) -> None:
        self._ordinary, self._large = Worker("validation"), Worker("validation-large")

    async def compute(self, characters: int, work: Callable[[], T]) -> T:
        if characters <= _INLINE_CHARACTERS:
            return work()
        return await (self._ordinary if characters <= _ORDINARY_CHARACTERS else self._large).run(work)


class Worker:
    """Jobs wait on the event loop, not in the pool's queue, so an abandoned one is forgotten at once."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._turn = asyncio.Lock()

    async def run(self, work: Callable[[], T]) -> T:
        await self._turn.acquire()
        job = asyncio.wrap_future(self._thread.submit(work))
        job.add_done_callback(self._pass_turn)
        await asyncio.wait([job])  # a thread cannot be cancelled, so the job keeps its turn to its end
        return job.result()

    def _pass_turn(self, job: asyncio.Future[T]) -> None:
        job.exception()  # or asyncio would log an abandoned job's error, which may quote the request
        self._turn.release()
