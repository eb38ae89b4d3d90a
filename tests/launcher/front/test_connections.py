"""Deadlines, the cap on connections, and requests that are not well-formed HTTP."""

import http.client
import json
import socket
from contextlib import ExitStack, suppress

import pytest

from launcher import limits
from launcher.front import server
from launcher.front.core import request_lifetime
from tests.support.fronts import connect, metric, request_bytes, start_request
from tests.support.http_cases import CHATS, chat, generate
from tests.support.shards import wait_until

REQUEST = request_bytes("/generate", generate())
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
# Its last event repeats the prompt, which is 5 MB as JSON: more than the kernel buffers.
HUGE_REPLY = generate("é " * 700_000, truncate=5, return_full_text=True)


def reply_to(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, json.loads(reply.read() or "null")


def read_to_end(connection):
    received = bytearray()
    with suppress(ConnectionResetError):
        while data := connection.recv(1 << 20):
            received += data
    return bytes(received)


@pytest.mark.parametrize(
    ("deadline", "sent", "words"),
    [("HEAD_SECONDS", REQUEST[:30], "its headers"), ("BODY_SECONDS", REQUEST[:-5], "its body")],
)
@pytest.mark.parametrize("after_a_request", [False, True])
def test_a_half_sent_request_gets_408(gated_front, monkeypatch, deadline, sent, words, after_a_request):
    client, _ = gated_front()
    with connect(client) as connection:
        if after_a_request:
            connection.sendall(HEALTH)
            assert reply_to(connection)[0] == 200
        monkeypatch.setattr(limits, deadline, 0.05)
        connection.sendall(sent)
        status, body = reply_to(connection)
        assert (status, body["error_type"]) == (408, "timeout") and words in body["error"]
        assert read_to_end(connection) == b""


def test_an_openai_sdk_gets_its_error_object_from_a_closed_connection_too(gated_front, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    client, _ = gated_front()
    with connect(client) as connection:
        connection.sendall(REQUEST[:-5].replace(b"\r\n", b"\r\nUser-Agent: OpenAI/Python 2.0\r\n", 1))
        status, body = reply_to(connection)
    assert (status, body["error"]["code"]) == (408, "timeout")


def test_a_connection_that_never_speaks_is_closed_but_one_that_waits_for_us_is_not(gated_front, monkeypatch):
    client, backend = gated_front()
    backend.hold()
    with start_request(client, "/generate", generate()) as patient:
        backend.waiting.wait(60)
        for deadline in ("IDLE_SECONDS", "HEAD_SECONDS", "BODY_SECONDS", "UNREAD_SECONDS"):
            monkeypatch.setattr(limits, deadline, 0.05)
        with connect(client) as silent:
            assert read_to_end(silent) == b""
        backend.allow()
        assert reply_to(patient)[0] == 200


def test_an_unread_stream_stops_counting_with_its_last_token_and_is_then_closed(gated_front, monkeypatch):
    client, _ = gated_front(max_concurrent_requests=1, payload_limit=5_000_000)
    with start_request(client, "/generate_stream", HUGE_REPLY) as unread:
        wait_until(lambda: metric(client, "tgi_request_duration_count") == 1)
        assert client.post("/generate", json=generate()).status_code == 200
        monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.05)
        wait_until(
            lambda: (
                metric(client, "tgi_request_success") + metric(client, 'tgi_request_failure{err="dropped"}')
                == 2
            )
        )
        monkeypatch.undo()
        assert not read_to_end(unread).endswith(b"0\r\n\r\n")


def test_a_reply_larger_than_every_buffer_arrives_whole(gated_front):
    client, _ = gated_front(payload_limit=5_000_000)
    assert client.post("/generate", json=HUGE_REPLY).json()["generated_text"].startswith(HUGE_REPLY["inputs"])


def test_at_the_cap_the_slowest_client_makes_way(gated_front, monkeypatch):
    monkeypatch.setattr(server, "connection_cap", lambda _: 8)
    client, backend = gated_front()
    backend.hold()
    with ExitStack() as stack:
        served = stack.enter_context(start_request(client, "/generate", generate()))
        backend.waiting.wait(60)
        stalled = []
        for count in range(2, 12):
            stalled.append(stack.enter_context(connect(client)))
            stalled[-1].sendall(REQUEST[:-5])
            wait_until(lambda count=count: metric(client, "tgi_request_count") == count)
        assert reply_to(stalled[0])[1]["error"] == "The server has too many connections"
        backend.allow()
        stalled[-1].sendall(REQUEST[-5:])
        assert reply_to(served) == reply_to(stalled[-1])


def test_requests_in_progress_leave_connections_for_health_checks(gated_front, monkeypatch):
    monkeypatch.setattr(server, "connection_cap", lambda _: 8)
    # Not counted through /metrics: a scrape is in progress too, and could take the last request's connection.
    begun, read = [], request_lifetime.read_request
    monkeypatch.setattr(request_lifetime, "read_request", lambda *given: begun.append(1) or read(*given))
    client, backend = gated_front()
    backend.hold()
    with ExitStack() as stack:
        for count in range(1, 7):
            stack.enter_context(start_request(client, "/generate", generate()))
            wait_until(lambda count=count: len(begun) == count)
        with start_request(client, "/generate", generate()) as refused:
            assert reply_to(refused)[0] == 429
        assert client.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01\x1b[2J\r\n\r\n", 400),
        (HEALTH[:-2] + b"a: b\r\n" * 200 + b"\r\n", 431),
        (HEALTH[:-2] + b"a: " + b"b" * 65_536 + b"\r\n\r\n", 431),
        (b"GET /" + b"a" * 65_536, 431),
        (b"GET /%1b%0a" + b"a" * 60_000 + b" HTTP/1.1\r\nHost: [\r\n\r\n", 404),
        (REQUEST.partition(b"Content-Length")[0] + b"Transfer-Encoding: chunked\r\n\r\nz\r\n", 400),
    ],
    ids=["TLS", "many headers", "a long header", "an endless path", "a strange path", "a broken chunk"],
)
def test_a_malformed_request_gets_a_short_error_and_no_traceback(gated_front, logs, sent, status):
    client, _ = gated_front()
    with connect(client) as connection:
        connection.sendall(sent)
        given, body = reply_to(connection)
    assert given == status and len(body["error"]) < 300
    assert not [line for line in logs if not line.isprintable()]


def test_pipelined_requests_are_answered_but_not_hoarded(gated_front):
    client, backend = gated_front()
    with connect(client) as connection:
        connection.sendall(REQUEST * 3 + HEALTH[:-2] + b"Connection: close\r\n\r\n")
        assert read_to_end(connection).count(b"200 OK") == 4
    backend.hold()
    with connect(client) as connection:
        connection.sendall(REQUEST + HEALTH * 500_000)  # returns only once most of it has been read
        backend.allow()
        assert read_to_end(connection).count(b"200 OK") <= 1


def test_a_hang_up_behind_a_pipelined_request_is_noticed(gated_front):
    client, backend = gated_front()
    backend.hold()
    with start_request(client, CHATS, chat()) as connection:
        backend.waiting.wait(60)
        connection.sendall(HEALTH)
        connection.shutdown(socket.SHUT_WR)
        wait_until(lambda: metric(client, 'tgi_request_failure{err="dropped"}') == 1, 20)
