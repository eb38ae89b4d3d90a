"""The front as a process."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from launcher.front.__main__ import CONFIG_VARIABLE
from launcher.http_config import HttpConfig
from shard.logs import parse_line
from tests.support.fronts import events, http_client, metric
from tests.support.http_cases import generate
from tests.support.servers import free_port, launched
from tests.support.shards import wait_until


def is_listening(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def front_process(tiny_model):
    def start(socket_path, port):
        config = HttpConfig(str(socket_path), "model", str(tiny_model()), port=port)
        return launched(sys.executable, "-m", "launcher.front", env={CONFIG_VARIABLE: config.to_json()})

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
