"""What the front needs to take a request in and to drain, whichever task it serves."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, nullcontext

from launcher.front.core.health import HealthCheck
from launcher.front.core.memory_budget import MemoryBudget
from launcher.front.core.metrics import Metrics
from launcher.front.core.places import Places
from launcher.front.core.tracing import Tracing
from launcher.front.core.workers import T, Workers
from launcher.http_config import HttpConfig
from launcher.limits import LEAST_MEMORY_BUDGET
from shard.wire.client import ShardClient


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

    async def compute(self, characters: int, work: Callable[[], T]) -> T:
        """Does work on a text of this length, off the event loop if it could hold up other clients."""
        return await self._workers.compute(characters, work)
