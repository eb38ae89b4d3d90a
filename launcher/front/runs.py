"""One sequence on its way through the shard, as the event loop sees it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc

from launcher.front.errors import ApiError, generation_error, invalid
from shard.types import GeneratedText, Generation, Request
from shard.wire.client import ShardError


class Timings(NamedTuple):
    """In seconds."""

    validation: float = 0.0
    queue: float = 0.0
    inference: float = 0.0

    @property
    def total(self) -> float:
        return self.validation + self.queue + self.inference


Listener = Callable[["Run", list[Generation]], Awaitable[None]]
"""Awaited with the tokens that came since its last call: one, or more when the client lags."""


@dataclass(eq=False)
class Run:
    index: int  # its place among the sequences of one HTTP request
    request: Request
    input_length: int
    listener: Listener | None
    generations: list[Generation] = field(default_factory=list)
    timings: Timings = field(default_factory=Timings)
    ended_at: float | None = None
    _error: ApiError | None = None
    _news: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def result(self) -> GeneratedText:
        result = self.generations[-1].generated_text
        assert result is not None, "the run has not ended"
        return result

    def take(self, event: Generation | ShardError) -> None:
        if isinstance(event, ShardError):
            self._fail(str(event), refused=event.code is grpc.StatusCode.INVALID_ARGUMENT)
        elif event.error is not None:
            self._fail(event.error, event.refused)
        else:
            self.generations.append(event)
            if event.generated_text is not None:
                self._end(None)
            elif self.listener is not None:
                self._news.set()

    def _fail(self, cause: str, refused: bool) -> None:
        self._end(invalid(cause) if refused else generation_error(cause))

    def _end(self, error: ApiError | None) -> None:
        self._error = error
        self.ended_at = time.monotonic()
        self._news.set()

    async def follow(self) -> None:
        """Tells the listener of every token, then returns or raises as the sequence ended."""
        told = 0
        ended = False
        while not ended:
            await self._news.wait()
            self._news.clear()
            ended = self.ended_at is not None  # read now: more may come while the listener waits
            fresh = self.generations[told:]
            told += len(fresh)
            if fresh and self.listener is not None:
                await self.listener(self, fresh)
        if self._error is not None:
            raise self._error
