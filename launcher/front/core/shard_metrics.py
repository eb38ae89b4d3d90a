"""The metrics that only a shard knows. Each scrape asks every replica for them."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shard.types import ShardStats

_SHARE_SECONDS = 10.0
# A metric's name, its field of ShardStats, and its meaning.
_GAUGES = (
    ("slots", "slots", "Sequences that the replica can run at once"),
    ("slots_in_use", "slots_in_use", "Slots that hold a running sequence"),
)
_COUNTERS = (
    ("prompt_tokens", "prompt_tokens", "Tokens of all prompts"),
    ("prefix_hit_tokens", "reused_tokens", "Tokens of prompts that a slot held already"),
    ("drafted_tokens", "drafted_tokens", "Tokens guessed by speculation"),
    ("accepted_draft_tokens", "accepted_tokens", "Guessed tokens that proved right"),
    ("device_busy_seconds", "device_seconds", "Seconds that the device spent computing"),
)


class ShardMetrics(Collector):
    """`read` gives each replica's stats, or None for one that does not answer."""

    def __init__(self, read: Callable[[], list[ShardStats | None]]) -> None:
        self._read = read
        self._readings: dict[int, deque[tuple[float, float]]] = defaultdict(deque)  # when, and busy seconds

    def describe(self) -> list[Metric]:
        return []  # or registering would call the shards

    def collect(self) -> Iterator[Metric]:
        replicas = dict(enumerate(self._read()))
        up = {number: stats for number, stats in replicas.items() if stats}
        answering = {number: float(number in up) for number in replicas}
        yield _family(GaugeMetricFamily, "replica_up", "Whether the replica answers", answering)
        for kind, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, field, meaning in rows:
                yield _family(kind, name, meaning, {number: getattr(up[number], field) for number in up})
        shares = {number: self._busy_share(number, stats.device_seconds) for number, stats in up.items()}
        yield _family(GaugeMetricFamily, "device_busy_share", "The device's share of recent time", shares)

    def _busy_share(self, number: int, busy: float) -> float:
        """Since the latest scrape that is at least ten seconds old, or else since the first."""
        readings, now = self._readings[number], time.monotonic()
        if readings and busy < readings[-1][1]:  # the replica was started again
            readings.clear()
        if not readings or now - readings[-1][0] >= 1:
            readings.append((now, busy))
        while len(readings) > 1 and now - readings[1][0] >= _SHARE_SECONDS:
            readings.popleft()
        then, busy_then = readings[0]
        return min(1.0, (busy - busy_then) / (now - then)) if now > then else 0.0


def _family(kind: type, name: str, meaning: str, by_replica: dict[int, float]) -> Metric:
    family = kind(f"neuron_shard_{name}", meaning, labels=["replica"])
    for number, value in by_replica.items():
        family.add_metric([str(number)], value)
    return family
