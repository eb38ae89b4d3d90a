"""The built-in front (in a thread of this process) or TGI's router on loopback, and ways to call them."""

import json
import socket
import threading
from contextlib import contextmanager

import httpx

from launcher.front.core.service import Service
from launcher.front.server import bind, create_server
from launcher.http_config import HttpConfig
from shard.config import ShardConfig
from shard.wire.client import ShardClient
from tests.support.http_cases import CHATS, chat
from tests.support.peers import ROUTER_V3, peer
from tests.support.routers import MODEL_ID, http_side
from tests.support.shards import wait_until


def http_client(url, **options):
    return httpx.Client(base_url=url, timeout=60, trust_env=False, **options)


def from_address(client, address):
    """A client of the same server at another loopback address."""
    return http_client(client.base_url, transport=httpx.HTTPTransport(local_address=address))


@contextmanager
def running_front(socket_path, model_dir, **config_fields):
    """Yields an httpx client of the front."""
    config = HttpConfig(str(socket_path), MODEL_ID, str(model_dir), **config_fields)
    with bind("127.0.0.1", 0) as listener, ShardClient(str(socket_path)) as shard:
        server = create_server(Service(config, shard))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            with http_client(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(60)


@contextmanager
def running_router(socket_path, model_dir, shape, **config_fields):
    """Yields an httpx client of TGI's v3 router, started as the launcher starts it."""
    shard = ShardConfig(str(model_dir), socket_path=str(socket_path), **shape)
    # The router may close a connection after a refusal that leaves the body unread, so none is reused.
    fresh = httpx.Limits(max_keepalive_connections=0)
    with http_side(shard, peer(ROUTER_V3), **config_fields) as url, http_client(url, limits=fresh) as client:
        yield client


def events(response):
    """The data of a stream's events, parsed; the closing [DONE] stays a string."""
    data = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def metric(client, series):
    values = dict(line.rsplit(" ", 1) for line in client.get("/metrics").text.splitlines() if line)
    return float(values.get(series, 0))


def connect(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)


def request_bytes(path, body):
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


def start_request(client, path, body):
    """Sends a request and reads nothing. Closing the socket that this returns hangs up."""
    connection = connect(client)
    connection.sendall(request_bytes(path, body))
    return connection


def answer_of(client, **fields):
    """A chat's thinking, content, calls and finish reason, after checking that a stream gives the same."""
    body = chat(**{"max_tokens": None, **fields})
    reply = client.post(CHATS, json=body)
    assert reply.status_code == 200, reply.text
    [choice] = reply.json()["choices"]
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
    plain = (message.get("reasoning_content", ""), message["content"] or "", calls, choice["finish_reason"])

    parts = [each["choices"][0] for each in events(client.post(CHATS, json={**body, "stream": True}))[:-1]]
    texts = [
        "".join(part["delta"].get(key, "") for part in parts) for key in ("reasoning_content", "content")
    ]
    pieces = [call for part in parts for call in part["delta"].get("tool_calls", ())]

    def joined(index, key):
        return "".join(piece["function"].get(key, "") for piece in pieces if piece["index"] == index)

    count = len({piece["id"] for piece in pieces if "id" in piece})
    calls = [(joined(index, "name"), json.loads(joined(index, "arguments"))) for index in range(count)]
    assert (*texts, calls, parts[-1]["finish_reason"]) == plain
    return plain
