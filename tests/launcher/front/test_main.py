"""The front as a process."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from launcher.http_config import CONFIG_VARIABLE, HttpConfig
from shard.system.logs import parse_line
from tests.support.fronts import connect, events, http_client, metric, request_bytes
from tests.support.http_cases import CHATS, chat, generate
from tests.support.servers import free_port, launched
from tests.support.shards import wait_until


def is_listening(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def front_process(tiny_model):
    def start(socket_path, port, descriptors=1024, **fields):
        config = HttpConfig(str(socket_path), "model", str(tiny_model()), port=port, **fields)
        command = f'ulimit -n {descriptors} && exec "$0" -m launcher.front'
        return launched("sh", "-c", command, sys.executable, env={CONFIG_VARIABLE: config.to_json()})

    return start


def test_sigterm_finishes_running_and_queued_requests_then_exits_0(front_process, gated_shard):
    socket_path, backend = gated_shard(slots=1)
    port = free_port()
    with front_process(socket_path, port) as front, http_client(f"http://127.0.0.1:{port}") as client:
        wait_until(lambda: is_listening(client))
        backend.hold()
        with ThreadPoolExecutor(2) as pool:
            running = pool.submit(client.post, "/generate_stream", json=generate())
            backend.waiting.wait(60)
            queued = pool.submit(client.post, "/generate", json=generate())
            wait_until(lambda: metric(client, "tgi_queue_size") == 1)
            front.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(client))
            backend.allow()
        assert events(running.result())[-1]["generated_text"] == queued.result().json()["generated_text"]
        assert front.wait() == 0
        assert {parse_line(line)[0] for line in front.output().splitlines()} == {"INFO"}


def test_the_drain_limit_ends_each_request_with_an_error(front_process, gated_shard):
    socket_path, backend = gated_shard(slots=1)
    port = free_port()
    with (
        front_process(socket_path, port, drain_seconds=0.1) as front,
        http_client(f"http://127.0.0.1:{port}") as client,
        ThreadPoolExecutor(3) as pool,
    ):
        wait_until(lambda: is_listening(client))
        backend.allow(2)
        running = pool.submit(client.post, "/generate_stream", json=generate())
        wait_until(lambda: metric(client, 'tgi_batch_inference_count{method="decode"}') == 1)
        chatting = pool.submit(client.post, CHATS, json=chat(stream=True))
        plain = pool.submit(client.post, "/generate", json=generate())
        with connect(client) as half_sent:
            half_sent.sendall(request_bytes("/generate", generate())[:-5])
            wait_until(lambda: metric(client, "tgi_request_count") == 4)
            front.process.send_signal(signal.SIGTERM)
            assert b" 503 " in half_sent.recv(100)
        assert [event.get("error_type") for event in events(running.result())] == [None, None, "shutdown"]
        assert chatting.result().status_code == plain.result().status_code == 503
        backend.allow()
        assert front.wait() == 0


def test_health_answers_with_more_half_sent_bodies_than_descriptors(front_process, gated_shard):
    port = free_port()
    with (
        front_process(gated_shard()[0], port, descriptors=256) as front,
        http_client(f"http://127.0.0.1:{port}", headers={"connection": "close"}) as client,
        ExitStack() as stack,
    ):
        wait_until(lambda: is_listening(client))
        for _ in range(400):
            stack.enter_context(connect(client)).sendall(request_bytes("/generate", generate())[:-5])
        assert (
            client.get("/health").status_code == client.post("/generate", json=generate()).status_code == 200
        )
        lines = [parse_line(line) for line in front.output().splitlines()]
        assert len(lines) < 250 and "ERROR" not in {level for level, _ in lines}


def test_a_taken_port_or_a_missing_shard_is_named(front_process):
    def last_words(port):
        with front_process("/nonexistent/shard-0", port) as front:
            assert front.wait() == 1
            level, text = parse_line(front.last_line())
            assert level == "ERROR"
            return text

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Fix: choose another --port" in last_words(taken.getsockname()[1])
    assert "No shard answers at /nonexistent/shard-0" in last_words(0)
