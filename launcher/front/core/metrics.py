"""Prometheus metrics, under the names that TGI's dashboards query."""

import re
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from launcher.front.core.run import Run
from shard.types import Limits, Step

_SECONDS = [round(0.0001 * 1.5**power, 6) for power in range(1, 36)]
_CREATION_TIMES = re.compile(rb"^(# \w+ )?\w+_created\b.*\n", re.MULTILINE)


def _counts(most: int) -> list[int]:
    return [*(2**power for power in range((most - 1).bit_length())), most]


class Metrics:
    def __init__(self, limits: Limits) -> None:
        self._registry = CollectorRegistry()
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

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tgi_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
        return Histogram(f"tgi_{name}", meaning, labels, buckets=buckets, registry=self._registry)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"tgi_{name}", meaning, registry=self._registry).set_function(read)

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
            self._joined.observe(len(step.generations))

    def record_run(self, run: Run) -> None:
        timings = run.timings
        self._total.observe(timings.total)
        self._validation.observe(timings.validation)
        self._queue.observe(timings.queue)
        self._inference.observe(timings.inference)
        self._per_token.observe(timings.inference / len(run.generations))
        self._input_length.observe(run.input_length)
        self._max_new_tokens.observe(run.request.max_new_tokens)
        self._generated.observe(len(run.generations))

    def render(self) -> bytes:
        # The library ends each counter's name in _total and adds creation times. TGI has neither.
        text = _CREATION_TIMES.sub(b"", generate_latest(self._registry))
        return re.sub(rb"_total\b", b"", text)
