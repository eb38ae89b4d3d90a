"""What the host adds to a decode step, through the real engine, Neuron adapter and gRPC."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from launcher.batcher import Batcher, Method
from launcher.bench.load import run_level
from launcher.bench.stand_in import simulated_native_shard, stand_in_shard
from launcher.bench.targets import ShardTarget
from launcher.bench.workload import Workload
from shard.backends.costs import Costs
from shard.backends.neuron.native.shapes import Shape
from shard.config import ShardConfig
from shard.types import Step
from shard.wire.client import ShardClient

SIMULATED_CORES = 8  # the layout that the costs are stated for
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


@contextmanager
def simulated_engine(config: ShardConfig, step_seconds: float) -> Iterator[tuple[ShardConfig, float]]:
    """Serves the config's Neuron engine. Also yields the least time that its device takes for a full step.

    The native engine runs a head after each step, and the cheaper of its two is counted. A dearer head and
    any rows that are fetched count against the host.
    """
    if config.neuron_engine == "library":
        with stand_in_shard(config, step_seconds) as serving:
            yield serving, step_seconds
        return
    costs, rows = Costs(step=step_seconds), config.max_batch_size
    head_seconds = min(costs.of(Shape("head", rows, 1, 0)), costs.of(Shape("shortlist", rows, 1, 0)))
    with simulated_native_shard(
        replace(config, dtype="bfloat16", num_cores=SIMULATED_CORES), costs
    ) as serving:
        yield serving, step_seconds + head_seconds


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
