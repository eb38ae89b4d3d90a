"""One sequence on its way through the shard, as the event loop sees it."""

import asyncio
import sys
import time
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, overload

import grpc

from launcher.front.core.errors import ApiError, generation_error, invalid
from shard.types import GeneratedText, Generation, Request, Token
from shard.wire.client import ShardError

_TOKENS_AT_ONCE = 64  # bounds one write to a client that lags


class TokenLog(Sequence[Generation]):
    """A sequence's tokens in columns, which take a twentieth of the memory of as many records."""

    def __init__(self) -> None:
        # An entry for each token, followed by one for each of its alternatives.
        self._ids, self._logprobs, self._specials = array("I"), array("f"), array("B")  # as on the wire
        self._texts: list[str] = []
        self._starts = array("I", [0])
        self._whole: dict[int, Generation] = {}  # those that say more, as the first and the last may

    def append(self, generation: Generation) -> None:
        if generation.generated_text or generation.prefill_tokens or generation.cached_tokens:
            self._whole[len(self)] = generation
        for id_, logprob, text, special in (generation.token, *generation.top_tokens):
            self._ids.append(id_)
            self._logprobs.append(logprob)
            self._texts.append(sys.intern(text))
            self._specials.append(special)
        self._starts.append(len(self._ids))

    def truncate(self, count: int) -> None:
        del self._starts[count + 1 :]
        for column in (self._ids, self._logprobs, self._texts, self._specials):
            del column[self._starts[-1] :]
        self._whole = {index: each for index, each in self._whole.items() if index < count}

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __iter__(self) -> Iterator[Generation]:
        return map(self._generation, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Generation: ...
    @overload
    def __getitem__(self, index: slice) -> list[Generation]: ...
    def __getitem__(self, index: int | slice) -> Generation | list[Generation]:
        chosen = range(len(self))[index]
        return self._generation(chosen) if isinstance(chosen, int) else [*map(self._generation, chosen)]

    def _generation(self, index: int) -> Generation:
        if whole := self._whole.get(index):
            return whole
        start, end = self._starts[index], self._starts[index + 1]
        return Generation(0, self._token(start), None, tuple(map(self._token, range(start + 1, end))))

    def _token(self, entry: int) -> Token:
        return Token(self._ids[entry], self._logprobs[entry], self._texts[entry], bool(self._specials[entry]))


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
    """`async for fresh in run` gives its tokens as they come, and raises if it fails."""

    index: int  # its place among the sequences of one HTTP request
    request: Request
    input_length: int
    listener: Listener | None
    generations: TokenLog = field(default_factory=TokenLog)
    timings: Timings = field(default_factory=Timings)
    ended_at: float | None = None
    _error: ApiError | None = None
    _news: asyncio.Event = field(default_factory=asyncio.Event)
    _ended: asyncio.Event = field(default_factory=asyncio.Event, init=False)

    @property
    def has_failed(self) -> bool:
        return self._error is not None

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
                self.end(None)
            else:
                self._news.set()

    def _fail(self, cause: str, refused: bool) -> None:
        self.end(invalid(cause) if refused else generation_error(cause))

    def end(self, error: ApiError | None) -> None:
        self._error = error
        self.ended_at = time.monotonic()
        self._ended.set()
        self._news.set()

    async def __aiter__(self) -> AsyncIterator[list[Generation]]:
        told = 0
        while told < len(self.generations) or self.ended_at is None:
            if fresh := self.generations[told : told + _TOKENS_AT_ONCE]:
                told += len(fresh)
                yield fresh
            else:
                self._news.clear()
                await self._news.wait()
        if self._error is not None:
            raise self._error

    async def follow(self) -> None:
        """Tells any listener of every token, then returns or raises as the sequence ended."""
        if self.listener is None:
            await self._ended.wait()  # rather than wake for each token
        async for fresh in self:
            if self.listener is not None:
                await self.listener(self, fresh)
