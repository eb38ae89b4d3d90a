"""Traces through the OpenTelemetry SDK, which is imported only when --otlp-endpoint is set.

A span holds counts and times, and never a prompt or its answer.
"""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from shard import __version__
from shard.types import SetupError

_DEFAULT_SERVICE = "neuron-shard"
_FLUSH_SECONDS = 0.5  # at exit, so that a collector that is gone does not hold the server up

Attributes = dict[str, str | int]


def require_sdk() -> None:
    try:
        import opentelemetry.exporter.otlp.proto.grpc.trace_exporter
        import opentelemetry.sdk.trace  # noqa: F401
    except ImportError as error:
        raise SetupError(
            f"--otlp-endpoint is set, and the OpenTelemetry SDK cannot be imported ({error})",
            'pip install "neuron-shard[tracing]", or remove the setting',
        ) from None


class Tracing:
    def __init__(self, endpoint: str, service_name: str | None) -> None:
        require_sdk()
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        service = {"service.name": service_name or _DEFAULT_SERVICE, "service.version": __version__}
        # Not the global provider, which would turn on the traces of other libraries too.
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        url = endpoint if "://" in endpoint else f"http://{endpoint}"
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer(_DEFAULT_SERVICE)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)

    @contextmanager
    def request(self, path: str, headers: Mapping[str, str], id_: str) -> Iterator[None]:
        """The current span within the block. It continues the trace that a `traceparent` header names."""
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        with self._tracer.start_as_current_span(
            f"POST {path}",
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            {"http.request.method": "POST", "http.route": path, "request.id": id_},
            record_exception=False,  # a message may quote the request
            set_status_on_exception=False,
        ):
            yield

    def current_span(self) -> Any:
        from opentelemetry.trace import get_current_span

        return get_current_span()

    def mark_failed(self, error_type: str) -> None:
        from opentelemetry.trace import StatusCode

        span = self.current_span()
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR)

    def sequence(self, parent: Any, phases: Sequence[tuple[str, float, float]], facts: Attributes) -> None:
        """Records a sequence that is over. Each phase has a name, a start and an end in monotonic time."""
        from opentelemetry.trace import set_span_in_context

        offset = time.time_ns() - time.monotonic_ns()
        spans = [(name, offset + int(start * 1e9), offset + int(end * 1e9)) for name, start, end in phases]
        whole = self._tracer.start_span(
            "generate", set_span_in_context(parent), attributes=facts, start_time=spans[0][1]
        )
        for name, start_ns, end_ns in spans:
            self._tracer.start_span(name, set_span_in_context(whole), start_time=start_ns).end(end_ns)
        whole.end(spans[-1][2])
