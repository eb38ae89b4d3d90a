"""Prometheus metrics: those that TGI's dashboards query under its names, and others under ours."""

import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from launcher.front.core.replicas import Replicas
from launcher.front.core.run import Run
from shard.config import MAX_SPECULATE
from shard.types import Limits, ShardStats, Step

_SECONDS = [round(0.0001 * 1.5**power, 6) for power in range(1, 36)]
_CREATION_TIMES = re.compile(rb"^(# \w+ )?\w+_created\b.*\n", re.MULTILINE)
_TGI_TOTALS = re.compile(rb"\b(tgi_\w+)_total\b")
_SHARE_SECONDS = 10.0
# A metric's name, its field of ShardStats, and its meaning.
_GAUGES = (
    ("slots", "slots", "Sequences that the replica can run at once"),
    ("slots_in_use", "slots_in_use", "Slots that hold a running sequence"),
    ("pool_tokens", "pool_tokens", "Tokens that the KV cache has room for"),
    ("pool_tokens_in_use", "pool_tokens_in_use", "Of those, the tokens that running sequences hold"),
    ("waiting_for_blocks", "waiting_for_blocks", "Sequences that have a slot, and no room in the pool"),
)
_COUNTERS = (
    ("prompt_tokens", "prompt_tokens", "Tokens of all prompts"),
    ("prefix_hit_tokens", "reused_tokens", "Tokens of prompts that the cache held already"),
    ("preemptions", "preemptions", "Times that a sequence gave up its blocks to an older one"),
    ("drafted_tokens", "drafted_tokens", "Tokens guessed by speculation"),
    ("accepted_draft_tokens", "accepted_tokens", "Guessed tokens that proved right"),
    ("device_busy_seconds", "device_seconds", "Seconds that the device spent computing"),
)


def _counts(most: int) -> list[int]:
    return [*(2**power for power in range((most - 1).bit_length())), most]


class Metrics:
    def __init__(self, limits: Limits) -> None:
        self._registry = CollectorRegistry()
        self._slot_tokens = limits.max_total_tokens
        count, spread = self._counter, self._histogram
        tokens = _counts(limits.max_total_tokens)

        self.requests = count("request_count", "Requests to generate")
        self.successes = count("request_success", "Requests answered in full")
        self.failures = count("request_failure", "Requests refused, failed or dropped", "err")
        self._total = spread("request_duration", "Seconds from arrival to the last token", _SECONDS)
        self._validation = spread("request_validation_duration", "Seconds validating", _SECONDS)
        self._queue = spread("request_queue_duration", "Seconds waiting for a slot", _SECONDS)
        self._inference = spread("request_inference_duration", "Seconds in a slot", _SECONDS)
        self._per_token = spread("request_mean_time_per_token_duration", "Seconds per token", _SECONDS)
        self._input_length = spread("request_input_length", "Prompt tokens", _counts(limits.max_input_tokens))
        self._max_new_tokens = spread("request_max_new_tokens", "Tokens allowed", tokens)
        self._generated = spread("request_generated_tokens", "Tokens generated", tokens)

        self._steps = count("batch_inference_count", "Calls to the shard", "method")
        self._good_steps = count("batch_inference_success", "Calls that succeeded", "method")
        self._bad_steps = count("batch_inference_failure", "Calls that failed", "method")
        self._call = spread("batch_inference_duration", "Seconds per call", _SECONDS, "method")
        self._forward = spread("batch_forward_duration", "Seconds in the model", _SECONDS, "method")
        self._decode = spread("batch_decode_duration", "Seconds choosing tokens", _SECONDS, "method")
        self._joined = spread("batch_next_size", "Requests per prefill", range(1, limits.slots + 1))
        self._filter = spread("batch_filter_duration", "Seconds handing out tokens", _SECONDS, "method")
        self._joins = count("batch_concat", "Prefills that joined a running batch", "reason")
        self._joins.labels("backpressure")  # TGI's word for a join that did not wait for a time limit
        self._skipped = spread(
            "request_skipped_tokens", "Drafts accepted in a step", range(MAX_SPECULATE + 1)
        )

        own = partial(Histogram, namespace="neuron_shard", buckets=_SECONDS, registry=self._registry)
        self.first_token = own("time_to_first_token_seconds", "From a request's arrival to its first token")
        self.token_gap = own("time_between_tokens_seconds", "From one token of a sequence to the next")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tgi_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
        return Histogram(f"tgi_{name}", meaning, labels, buckets=buckets, registry=self._registry)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"tgi_{name}", meaning, registry=self._registry).set_function(read)

    def watch(self, replicas: Replicas, held_back: Callable[[], int]) -> None:
        shards = ShardMetrics(replicas.stats)
        self._registry.register(shards)  # first, so that the gauges below see the same scrape

        def without_blocks() -> int:
            return sum(stats.waiting_for_blocks for stats in shards.latest)

        def running() -> int:
            return max(0, sum(batcher.batch_size for batcher in replicas.batchers) - without_blocks())

        def waiting() -> int:
            """An autoscaler watches this, and a pool may be full long before the slots are."""
            return held_back() + sum(batcher.queue_size for batcher in replicas.batchers) + without_blocks()

        def room() -> int:
            return min(running() * self._slot_tokens, sum(stats.pool_tokens for stats in shards.latest))

        self.gauge("queue_size", "Requests waiting for a slot or for room in the pool", waiting)
        self.gauge("batch_current_size", "Requests that are running", running)
        self.gauge("batch_current_max_tokens", "Tokens that those can hold", room)

    def record_delivery(
        self, method: str, seconds: float, tokens_each: Iterable[int], has_joined: bool
    ) -> None:
        self._filter.labels(method).observe(seconds)
        for tokens in tokens_each:
            self._skipped.observe(tokens - 1)
        if has_joined:
            self._joins.labels("backpressure").inc()

    def record_step(self, method: str, step: Step | None, seconds: float) -> None:
        self._steps.labels(method).inc()
        if step is None:
            self._bad_steps.labels(method).inc()
            return
        self._good_steps.labels(method).inc()
        self._call.labels(method).observe(seconds)
        self._forward.labels(method).observe(step.forward_ns / 1e9)
        self._decode.labels(method).observe(step.decode_ns / 1e9)
        if method == "prefill":
            self._joined.observe(len({each.request_id for each in step.generations}.union(step.waiting)))

    def record_encoding(self, windows: int, seconds: float) -> None:
        self.record_step("encode", Step([], None, forward_ns=round(seconds * 1e9)), seconds)
        self._joined.observe(windows)

    def record_request(self, tokens: int, validation: float, total: float) -> None:
        self._input_length.observe(tokens)
        self._validation.observe(validation)
        self._total.observe(total)

    def record_run(self, run: Run) -> None:
        timings = run.timings
        self.record_request(run.input_length, timings.validation, timings.total)
        self._queue.observe(timings.queue)
        self._inference.observe(timings.inference)
        self._per_token.observe(timings.inference / len(run.generations))
        self._max_new_tokens.observe(run.request.max_new_tokens)
        self._generated.observe(len(run.generations))

    def render(self) -> bytes:
        # The library ends each counter's name in _total and adds creation times. TGI has neither.
        text = _CREATION_TIMES.sub(b"", generate_latest(self._registry))
        return _TGI_TOTALS.sub(rb"\1", text)


class ShardMetrics(Collector):
    """The metrics that only a shard knows. Each scrape asks every replica for them.

    `read` gives each replica's stats, or None for one that does not answer.
    """

    def __init__(self, read: Callable[[], list[ShardStats | None]]) -> None:
        self._read = read
        self.latest: list[ShardStats] = []  # of those that answered the last scrape
        self._readings: dict[int, deque[tuple[float, float]]] = defaultdict(deque)  # when, and busy seconds

    def describe(self) -> list[Metric]:
        return []  # or registering would call the shards

    def collect(self) -> Iterator[Metric]:
        replicas = dict(enumerate(self._read()))
        up = {number: stats for number, stats in replicas.items() if stats}
        self.latest = list(up.values())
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
