"""A TGI router or the built-in front as a process of its own, before a shard that is already running."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from launcher.address import free_address
from launcher.http_config import HttpConfig
from launcher.process.children import Child, python_module
from launcher.router.binary import find_router
from launcher.router.command import RouterTuning, router_command
from launcher.router.log import RouterLog
from tests.support.peers import ROUTER_V2, ROUTER_V3
from tests.support.servers import clean_environment, wait_for

MODEL_ID = "test/model"
ROUTERS = {"v2": ROUTER_V2, "v3": ROUTER_V3}


@contextmanager
def http_side(shard_config, router_path=None, **http_fields):
    """Yields the URL."""
    address, env = free_address("127.0.0.1", 0), clean_environment()
    http = HttpConfig(
        shard_config.socket_path, MODEL_ID, shard_config.model_dir, port=address.port, **http_fields
    )
    with tempfile.TemporaryDirectory() as folder:
        if router_path:
            router = find_router(str(router_path), env)
            command = router_command(router, shard_config, http, RouterTuning(), Path(folder), env)
            child = Child("router", command.argv, command.env, command.cwd, RouterLog().parse)
        else:
            child = Child(
                "front", python_module("launcher.front"), {**env, "NEURON_SHARD_HTTP_CONFIG": http.to_json()}
            )
        with child:
            wait_for(lambda: address.is_healthy() or not child.running, "the HTTP side")
            assert child.running, child.failure()
            yield address.url


def stream_tokens(client, body, hang_up_after=None):
    """The tokens of /generate_stream, all of them or the first few."""
    tokens = []
    with client.stream("POST", "/generate_stream", json=body) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data:"):
                event = json.loads(line.removeprefix("data:"))
                assert "token" in event, event
                tokens.append(event["token"])
                if len(tokens) == hang_up_after:
                    return tokens
    assert event["generated_text"] is not None, "the stream ended early"
    return tokens
