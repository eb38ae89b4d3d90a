"""What a route of a task that generates nothing is given to work with: a way from windows to scores."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from launcher.front.core.base_service import BaseService
from launcher.front.core.errors import ApiError
from launcher.front.core.workers import Worker
from launcher.http_config import HttpConfig
from shard.backends.base import Rows, Window
from shard.system.files import read_json
from shard.wire.client import ShardClient, ShardError

Encode = Callable[[Sequence[Window]], Awaitable[list[Rows]]]


class EncodingService(BaseService):
    def __init__(self, config: HttpConfig, client: ShardClient) -> None:
        super().__init__(config, client, client.health)
        self.tokenizer = Tokenizer.from_file(str(Path(config.tokenizer_dir, "tokenizer.json")))
        self.vocab_size: int = read_json(Path(config.tokenizer_dir, "config.json"))["vocab_size"]
        self._client, self._caller = client, Worker("encoder")
        self._batcher = WindowBatcher(self._call_encoder, self.limits.slots)
        self.metrics.gauge("queue_size", "Windows waiting for the encoder", lambda: self._batcher.waiting)
        self.metrics.gauge("batch_current_size", "Windows in the encoder", lambda: self._batcher.running)

    async def encode(self, windows: Iterator[Window], count: int) -> list[Rows]:
        scores = await self._batcher.encode(windows, count)
        if not all(np.isfinite(each).all() for each in scores):
            raise _failed("its scores are not finite. If it computes in float16, serve it in another --dtype")
        return scores

    async def _call_encoder(self, windows: Sequence[Window]) -> list[Rows]:
        started = time.monotonic()
        try:
            scores = await self._caller.run(partial(self._client.encode, windows))
        except ShardError as error:
            self.metrics.record_step("encode", None, time.monotonic() - started)
            raise _failed(str(error)) from None
        self.metrics.record_encoding(len(windows), time.monotonic() - started)
        return scores


def _failed(cause: str) -> ApiError:
    return ApiError(424, "encoder", f"The encoder failed: {cause}")


@dataclass
class _Job:
    windows: Iterator[Window]  # each is built only when its turn comes
    count: int
    outcome: "asyncio.Future[list[Rows]]"
    sent: int = 0
    logits: list[Rows] = field(default_factory=list)


class WindowBatcher:
    """Fills each call of the encoder with the windows of all waiting requests.

    Requests take turns, a window each, so a short one never waits for the whole of a long one.
    No call waits to be filled: what arrives during one call shares the next.
    """

    def __init__(self, encode: Encode, batch_size: int) -> None:
        self._encode, self._batch_size = encode, batch_size
        self._jobs: deque[_Job] = deque()
        self._calling: asyncio.Task[None] | None = None
        self.waiting = 0  # windows of live requests that the encoder has not been given
        self.running = 0

    async def encode(self, windows: Iterator[Window], count: int) -> list[Rows]:
        """Cancelling it drops the windows that are still waiting."""
        job = _Job(windows, count, asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        self.waiting += job.count
        if self._calling is None or self._calling.done():
            self._calling = asyncio.create_task(self._call_until_idle())
        try:
            return await job.outcome
        finally:
            self.waiting -= job.count - job.sent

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
