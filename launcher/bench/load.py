"""A closed loop: each client sends its next request as soon as its last one has ended."""

import queue
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from launcher.bench.targets import Endpoint
from launcher.bench.workload import Workload

Timing = tuple[float, list[float]]  # when a request was sent, and when each of its tokens arrived


@dataclass(frozen=True)
class Level:
    """Latencies between tokens are None where no request had a second token."""

    concurrency: int
    requests: int
    tokens: int
    first_token_median_ms: float | None
    first_token_p99_ms: float | None
    inter_token_median_ms: float | None
    inter_token_p99_ms: float | None
    tokens_per_second: float


def run_level(
    target: Endpoint, workload: Workload, concurrency: int, rounds: int, first_number: int = 0
) -> Level:
    """Each client sends `rounds` requests. The first failure is raised."""
    requests = [workload.request(first_number + number) for number in range(concurrency * rounds)]

    def client(first: int) -> Iterator[Timing]:
        for request in requests[first::concurrency]:
            yield time.perf_counter(), target.token_times(request)

    return run_clients([client(first) for first in range(concurrency)])


def run_clients(clients: Sequence[Iterator[Timing]]) -> Level:
    """Each client gets a thread, and sends a request whenever it is advanced. The first failure is raised."""
    endings: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    abandoned = threading.Event()
    timings: list[Timing] = []

    def exhaust(client: Iterator[Timing]) -> None:
        try:
            for timing in client:
                timings.append(timing)
                if abandoned.is_set():
                    return
            endings.put(None)
        except Exception as error:
            endings.put(error)

    for client in clients:
        threading.Thread(target=exhaust, args=[client], daemon=True).start()
    try:
        for _ in clients:
            if error := endings.get():
                raise error
    finally:
        abandoned.set()
    return summarise(len(clients), timings)


def summarise(concurrency: int, timings: Sequence[Timing]) -> Level:
    waits = [times[0] - sent for sent, times in timings]
    gaps = [later - earlier for _, times in timings for earlier, later in pairwise(times)]
    tokens = sum(len(times) for _, times in timings)
    seconds = max(times[-1] for _, times in timings) - min(sent for sent, _ in timings)
    latencies = [_percentile_ms(sample, share) for sample in (waits, gaps) for share in (50, 99)]
    first_median, first_p99, inter_median, inter_p99 = latencies
    return Level(
        concurrency, len(timings), tokens, first_median, first_p99, inter_median, inter_p99, tokens / seconds
    )


def _percentile_ms(seconds: list[float], share: int) -> float | None:
    return 1000 * float(np.percentile(seconds, share)) if seconds else None
