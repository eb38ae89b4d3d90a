"""The shards of a task that generates nothing. They hold no state, so any idle one takes the next call."""

import asyncio
from collections.abc import Sequence
from functools import partial

import grpc
from loguru import logger

from launcher.front.core.base_service import HealthCheck
from launcher.front.core.workers import Worker
from shard.backends.base import Rows, Window
from shard.wire.client import ShardClient, ShardError

_PROBE_SECONDS = 0.25


class EncoderReplicas:
    def __init__(self, clients: Sequence[ShardClient]) -> None:
        self._clients, self._callers = clients, [Worker("encoder") for _ in clients]
        self.are_several, self.is_up = len(clients) > 1, [True] * len(clients)
        self._idle, self._changed = list(range(len(clients))), asyncio.Event()

    async def encode(self, windows: Sequence[Window]) -> list[Rows]:
        """A call whose replica dies gets one more try. More could let one bad text bring down all."""
        try:
            return await self._call(windows)
        except ShardError as error:
            if not (self.are_several and error.code is grpc.StatusCode.UNAVAILABLE):
                raise
        return await self._call(windows)

    def check_health(self, timeout: float) -> None:
        if not self.are_several:
            self._clients[0].health(timeout)
        elif not any(self.is_up):
            raise _none_is_up()

    async def watch(self, number: int) -> None:
        health = HealthCheck(self._clients[number].health)
        while True:
            self._mark(number, await health.passes())
            await asyncio.sleep(_PROBE_SECONDS)

    async def _call(self, windows: Sequence[Window]) -> list[Rows]:
        while (number := next((each for each in self._idle if self.is_up[each]), None)) is None:
            if not any(self.is_up):
                raise _none_is_up()
            self._changed.clear()
            await self._changed.wait()
        self._idle.remove(number)
        try:
            return await self._callers[number].run(partial(self._clients[number].encode, windows))
        except ShardError as error:
            if self.are_several and error.code is grpc.StatusCode.UNAVAILABLE:
                self._mark(number, False)
            raise
        finally:
            self._idle.append(number)
            self._changed.set()

    def _mark(self, number: int, is_up: bool) -> None:
        if is_up == self.is_up[number]:
            return
        self.is_up[number] = is_up
        self._changed.set()
        if is_up:
            logger.info(f"Replica {number} answers again")
        else:
            logger.warning(f"Replica {number} gets no requests until it answers again")


def _none_is_up() -> ShardError:
    return ShardError(grpc.StatusCode.UNAVAILABLE, "No replica answers. They are being started again")
