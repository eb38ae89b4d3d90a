"""What the front needs to take a request in, to answer for its health and to drain, whatever its task."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, nullcontext
from functools import partial

from launcher.front.core.bodies import BodyT, Document, parse
from launcher.front.core.memory_budget import MemoryBudget
from launcher.front.core.metrics import Metrics
from launcher.front.core.places import Places
from launcher.front.core.tracing import Tracing
from launcher.front.core.workers import T, Workers
from launcher.http_config import HttpConfig
from launcher.limits import LEAST_MEMORY_BUDGET
from shard.wire.client import ShardClient, ShardError

# Of silence, before a shard counts as dead. A busy one still answers: Health waits for no device call.
_PATIENCE_SECONDS = 10.0


class BaseService:
    cut_off: asyncio.Future[None]  # exists while running, and is done once requests get no more time

    def __init__(self, config: HttpConfig, client: ShardClient, probe: Callable[[float], object]) -> None:
        self.config, self.shard, self.limits = config, client.info(), client.limits()
        self.health = HealthCheck(probe)
        self.metrics = Metrics(self.limits)
        self.memory = MemoryBudget(LEAST_MEMORY_BUDGET)
        self.output_budget = MemoryBudget(0, beside_largest=True)
        self.places = Places(config.max_concurrent_requests)
        self.tracing = (
            Tracing(config.otlp_endpoint, config.otlp_service_name) if config.otlp_endpoint else None
        )
        self._workers = Workers()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.cut_off = asyncio.get_running_loop().create_future()
        with closing(self.tracing) if self.tracing else nullcontext():
            yield

    def health_details(self) -> dict[str, object]:
        return {}

    async def parse(self, shape: type[BodyT], document: Document) -> BodyT:
        # A byte costs about a tenth as much to check as to tokenise.
        return await self.compute(document.size // 10, partial(parse, shape, document.value))

    async def compute(self, characters: int, work: Callable[[], T]) -> T:
        """Does work on a text of this length, off the event loop if it could hold up other clients."""
        return await self._workers.compute(characters, work)


class HealthCheck:
    """Whether the shard is alive, answered in time for a load balancer even while the shard is busy.

    One probe at a time, shared by all callers. While its answer is slow, the last verdict stands.
    """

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
