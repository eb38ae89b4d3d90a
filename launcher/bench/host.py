"""What the host adds to a decode step, through the real engine, Neuron adapter and gRPC."""

import statistics
import time
from dataclasses import dataclass

from launcher.batcher import Batcher, Method
from launcher.bench.load import run_level
from launcher.bench.targets import ShardTarget
from launcher.bench.workload import Workload
from shard.config import ShardConfig
from shard.types import Step
from shard.wire.client import ShardClient

_SETTLING_STEPS = 4
SPARE_TOKENS = _SETTLING_STEPS + 8  # requests do not all join in one step


@dataclass(frozen=True)
class HostCost:
    batch_size: int
    sampling: str
    lookahead: bool
    steps: int
    step_ms: float  # the mean, from one reply to the next
    host_ms: float  # the part of it in which the device waits for the host
    engine_ms: float  # sampling and text, part of which lookahead hides
    device_busy: float


def measure_host(
    config: ShardConfig, step_seconds: float, prompt_tokens: int, sampling: str, steps: int
) -> HostCost:
    """Times the steps in which every slot of a running stand-in decodes."""
    size = config.max_batch_size
    full_steps: list[tuple[float, int]] = []

    def note(method: Method, step: Step | None, _: float) -> None:
        if method == "decode" and step and len(step.generations) == size:
            full_steps.append((time.perf_counter(), step.decode_ns))

    # Clients start one by one, so the first may take a step for each of the others before all have joined.
    workload = Workload(prompt_tokens, steps + SPARE_TOKENS + size, sampling)
    with ShardClient(config.socket_path) as client, Batcher(client, client.limits(), on_step=note) as batcher:
        run_level(ShardTarget(batcher, {}), workload, size, rounds=1)
    ends, engine_ns = zip(*full_steps[_SETTLING_STEPS:][: steps + 1], strict=True)
    period = (ends[-1] - ends[0]) / (len(ends) - 1)
    return HostCost(
        batch_size=size,
        sampling=sampling,
        lookahead=config.lookahead,
        steps=len(ends) - 1,
        step_ms=1000 * period,
        host_ms=1000 * (period - step_seconds),
        engine_ms=statistics.mean(engine_ns) / 1e6,
        device_busy=step_seconds / period,
    )
