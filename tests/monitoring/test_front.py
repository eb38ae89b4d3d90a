"""Request ids, the metrics beyond TGI's, and traces."""

import re
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from launcher.front.core import metrics as front_metrics
from launcher.front.core.tracing import require_sdk
from shard.types import SetupError, ShardStats
from tests.support.backends import AppendingBackend
from tests.support.collector import running_collector
from tests.support.fronts import metric, running_front
from tests.support.servers import free_port, serving
from tests.support.shards import CHUNKED, running_shard, wait_until
from tests.support.stand_ins import FAST_NEURON_SHARD

BODY = {"inputs": "Secret " + "1234 " * 10, "parameters": {"max_new_tokens": 30}}
TRACE_ID, CALLER_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def start(tiny_model):
    @contextmanager
    def front(**config):
        with (
            running_shard(tiny_model(), AppendingBackend, speculate=3, **CHUNKED) as socket_path,
            running_front(socket_path, tiny_model(), **config) as client,
        ):
            yield client

    return front


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_requests_id_is_in_its_reply_and_in_both_logs(start, logs, path):
    with start() as client:
        made_up = [client.post(path, json=BODY).headers["x-request-id"] for _ in range(2)]
        given = client.post(path, json=BODY, headers={"X-Request-Id": "Root=1-67/job_7"})
        refused = client.post(path, json={}).headers["x-request-id"]
    assert given.headers["x-request-id"] == "Root=1-67/job_7" and made_up[0] != made_up[1]
    for id_ in [*made_up, "Root=1-67/job_7"]:
        assert f"Request {id_}: Generated 30" in str(logs) and f"Request {id_} ran in slot" in str(logs)
    assert f"Request {refused}: POST {path} failed with 422" in str(logs)


def test_an_id_that_could_mislead_is_replaced(start):
    with start() as client:
        for given in [b"", b"a" * 129, b"a: POST / failed", b"\xe9", b"a\tb", b"{0}", b"<b>"]:
            reply = client.get("/nowhere", headers={b"x-request-id": given})
            assert re.fullmatch("[0-9a-f]{32}", reply.headers["x-request-id"])


def test_the_metrics_count_tokens_reuse_and_drafts(start):
    with start() as client:
        replies = [client.post("/generate", json=BODY) for _ in range(2)]
        wait_until(lambda: metric(client, "tgi_request_success") == 2)

        def own(name):
            return metric(client, f'neuron_shard_{name}{{replica="0"}}')

        prompt = int(replies[0].headers["x-prompt-tokens"])
        reused = (prompt - 1) // 8 * 8  # whole blocks, before the token that must be computed
        assert (own("prompt_tokens_total"), own("prefix_hit_tokens_total")) == (2 * prompt, reused)
        assert (own("replica_up"), own("slots"), own("slots_in_use")) == (1, 4, 0)
        assert metric(client, "neuron_shard_time_to_first_token_seconds_count") == 2
        assert metric(client, "neuron_shard_time_between_tokens_seconds_count") == 2 * 29
        accepted = metric(client, "tgi_request_skipped_tokens_sum")
        assert 0 < accepted == own("accepted_draft_tokens_total") <= own("drafted_tokens_total")
        assert own("device_busy_seconds_total") > 0
        assert client.get("/health").content == b""


def test_the_busy_share_is_of_recent_time_and_survives_a_restart(monkeypatch):
    def share(now, busy):
        monkeypatch.setattr(front_metrics, "time", SimpleNamespace(monotonic=lambda: now))
        stats[:] = [ShardStats(1, 0, 0, 0, 0, 0, busy, False, [])]
        return list(metrics.collect())[-1].samples[0].value

    stats = []
    metrics = front_metrics.ShardMetrics(lambda: stats)
    readings = [(0, 5), (10, 15), (20, 17), (20.5, 17.1), (30, 1), (40, 4)]
    assert [share(*reading) for reading in readings] == pytest.approx([0, 1, 0.2, 0.2, 0, 0.3])


def attributes(holder):
    return {each.key: each.value.string_value or each.value.int_value for each in holder.attributes}


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_trace_continues_the_callers_and_holds_no_text(start, monkeypatch, scheme):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")

    def spans():
        return [span for batch in received for scope in batch.scope_spans for span in scope.spans]

    with (
        running_collector() as (address, received),
        start(otlp_endpoint=scheme + address, otlp_service_name="mine") as client,
    ):
        reply = client.post("/generate", json=BODY, headers={"traceparent": f"00-{TRACE_ID}-{CALLER_ID}-01"})
        client.post("/generate_stream", json={"inputs": ["Secret"]}, headers={"traceparent": "nonsense"})
        wait_until(lambda: len(spans()) == 7)
    named = {span.name: span for span in spans()}
    refused, request, sequence = (
        named.pop("POST /generate_stream"),
        named["POST /generate"],
        named["generate"],
    )
    assert {span.trace_id.hex() for span in named.values()} == {TRACE_ID} != {refused.trace_id.hex()}
    assert request.parent_span_id.hex() == CALLER_ID and sequence.parent_span_id == request.span_id
    phases = [named[name] for name in ("validate", "queue", "prefill", "decode")]
    times = [time for span in phases for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert times == sorted(times) and {span.parent_span_id for span in phases} == {sequence.span_id}
    assert abs(times[0] - request.start_time_unix_nano) < 30e9
    assert attributes(request)["request.id"] == reply.headers["x-request-id"]
    assert attributes(sequence)["gen_ai.usage.output_tokens"] == 30
    assert attributes(refused)["error.type"] == "validation"
    assert attributes(received[0].resource)["service.name"] == "mine" and "Secret" not in str(received)


def test_without_the_flag_nothing_is_sent_whatever_the_sdks_variables_say(start, monkeypatch):
    with running_collector() as (address, received):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{address}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
        with start() as client:
            assert client.post("/generate", json=BODY).status_code == 200
    assert not received


@pytest.mark.slow
def test_a_collector_that_is_gone_holds_up_neither_requests_nor_the_exit(tiny_model):
    pytest.importorskip("opentelemetry.sdk")
    flags = "--model-id", tiny_model(), "--router", "builtin", "--otlp-endpoint", f"127.0.0.1:{free_port()}"
    with serving(*flags, env={"OTEL_BSP_SCHEDULE_DELAY": 1}, command=FAST_NEURON_SHARD) as server:
        assert server.generate("a", max_new_tokens=2).status_code == 200
        server.wait_for_log("front: .*export")
        assert server.generate("a", max_new_tokens=2).status_code == 200
        server.process.terminate()
        assert server.wait() == 0 and "cut off" not in server.output()


def test_a_missing_sdk_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(SetupError, match=r"neuron-shard\[tracing\]"):
        require_sdk()
