import asyncio
import queue

import grpc

from launcher.front.core.base_service import HealthCheck
from shard.wire.client import ShardError


def test_the_last_verdict_stands_while_one_shared_probe_is_slow():
    verdicts, probes = queue.Queue(), []

    def probe(timeout):
        probes.append(timeout)
        if not verdicts.get(timeout=60):
            raise ShardError(grpc.StatusCode.DEADLINE_EXCEEDED, "silence")

    async def scenario():
        check = HealthCheck(probe, wait=0.01)

        async def becomes(verdict):
            verdicts.put(verdict)
            while await check.passes() != verdict:
                await asyncio.sleep(0)

        assert await asyncio.gather(check.passes(), check.passes(), check.passes()) == [True] * 3
        await becomes(False)
        assert probes == [10]  # seconds that a stopped shard can pass for healthy
        assert not await check.passes()
        await becomes(True)

    asyncio.run(asyncio.wait_for(scenario(), 60))
