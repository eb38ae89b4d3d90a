"""Whether the shard is alive, answered in time for a load balancer even while the shard is busy."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future

from shard.wire.client import ShardError

# Of silence, before a shard counts as dead. A busy one still answers: Health waits for no device call.
_PATIENCE_SECONDS = 10.0


class HealthCheck:
    """One probe at a time, shared by all callers. While its answer is slow, the last verdict stands."""

    def __init__(self, probe: Callable[[float], object], wait: float = 1.0) -> None:
        self._probe = probe
        self._wait = wait
        self._probing: asyncio.Future[None] | None = None
        self._healthy = True

    async def passes(self) -> bool:
        if self._probing is None or self._probing.done():
            finished: Future[None] = Future()
            self._probing = asyncio.wrap_future(finished)
            # Not a pool's thread, for which the process would wait at exit.
            threading.Thread(target=self._ask, args=[finished], name="health", daemon=True).start()
        await asyncio.wait([self._probing], timeout=self._wait)
        return self._healthy

    def _ask(self, finished: Future[None]) -> None:
        try:
            self._probe(_PATIENCE_SECONDS)
            self._healthy = True
        except ShardError:
            self._healthy = False
        finally:
            finished.set_result(None)
