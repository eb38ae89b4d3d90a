"""The loaded model outlives its HTTP side, and nothing that a client sends garbles the log."""

import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from launcher.process import shard_watch
from launcher.process.restarts import MOST_RESTARTS, WINDOW_SECONDS, Restarts
from shard.config import ShardConfig
from shard.types import Request, Sampling
from shard.wire.client import ShardClient
from tests.support.servers import HTTP_SIDES, is_gone, launched, router_for
from tests.support.stand_in_router import write_router
from tests.support.stand_ins import FAST_NEURON_SHARD

pytestmark = pytest.mark.slow

RECURSIVE = {"type": "object", "properties": {"next": {"$ref": "#"}}}
TREE = {
    "$defs": {
        "Node": {
            "type": "object",
            "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}}},
        }
    },
    "type": "object",
    "properties": {"root": {"$ref": "#/$defs/Node"}},
}


@pytest.fixture
def start(tiny_model):
    def launch(router, *flags, fault=""):
        env = {"MODEL_ID": tiny_model(), "PORT": 0, "STAND_IN_FAULT": fault}
        return launched(*FAST_NEURON_SHARD, "--router", router, *flags, env=env)

    return launch


def wait_for_restart(server, number=1):
    server.wait_for_log(rf"(?s)(is serving again.*?){{{number}}}")


def test_pauses_grow_to_a_cap_and_the_limit_is_on_recent_deaths():
    restarts = Restarts()
    pauses = [restarts.pause_after(now, False) for now in range(MOST_RESTARTS + 1)]
    assert pauses == [0, 0.5, 1, 2, 4, 4, 4, 4, 4, 4, None]
    assert restarts.pause_after(WINDOW_SECONDS + 20, False) == 0


def test_requests_alone_never_reach_the_limit():
    restarts = Restarts()
    assert [restarts.pause_after(now, True) for now in range(100)][-1] == 4


@pytest.mark.parametrize("side", ["v2", "v3"])
def test_a_recursive_schema_costs_a_router_but_not_the_model(start, side):
    with start(router_for(side), fault="short patience") as server:
        before = server.wait_until_ready().generate("Paris", max_new_tokens=5).json()
        shard = server.child("shard")
        for number, schema in enumerate([RECURSIVE, TREE, RECURSIVE], 1):  # more than the limit
            server.child("text-generation-router").rlimit(psutil.RLIMIT_CORE, (0, 0))
            with pytest.raises(httpx.TransportError):
                server.generate("Paris", grammar={"type": "json", "value": schema})
            wait_for_restart(server, number)
            assert server.generate("Paris", max_new_tokens=5).json() == before
        assert "a recursive JSON schema" in server.output()
        assert not is_gone(shard)
        server.process.terminate()
        assert server.wait() == 0


@pytest.mark.parametrize("side", HTTP_SIDES)
def test_the_slots_of_a_killed_http_side_are_freed(start, side):
    with (
        start(router_for(side), "--max-batch-size", 1, fault="pause") as server,
        ThreadPoolExecutor() as pool,
    ):
        lost = pool.submit(server.wait_until_ready().generate, "Paris", max_new_tokens=30)
        server.wait_for_log("paused")
        server.child("launcher.front" if side == "builtin" else "text-generation-router").kill()
        assert isinstance(lost.exception(), httpx.TransportError)
        (server.folder / "resume").touch()
        wait_for_restart(server)
        with ShardClient(server.socket_path) as client:
            assert client.prefill(7, [Request(7, "Paris", 1, Sampling())]).generations
        assert server.generate("Paris", max_new_tokens=3).status_code == 200


def test_a_router_that_has_panicked_or_is_stopped_is_replaced(start, tmp_path):
    with start(write_router(tmp_path), fault="short patience") as server:
        server.wait_until_ready()
        first = server.child("router")
        server.get("/panic")
        wait_for_restart(server)
        second = server.child("router")
        second.suspend()
        wait_for_restart(server, 2)
        assert is_gone(first) and is_gone(second)
        assert server.get("/health").status_code == 200
        assert re.search(
            r"(?s)can no longer batch requests.*backend\.rs.*stopped by a signal", server.output()
        )


def test_a_router_that_keeps_dying_ends_the_server(start, tmp_path):
    with start(write_router(tmp_path), fault="short patience") as server:
        Path(server.wait_until_ready().socket_path + ".refuse").touch()
        server.child("router").send_signal(signal.SIGTERM)
        assert server.wait() == 1
        assert "told to refuse, after 2 restarts within 300 s" in server.last_line()
        assert "The router process was killed by SIGTERM" in server.output()


def test_a_router_that_never_served_is_not_started_again(start, tmp_path):
    with start(write_router(tmp_path)) as server:
        Path(server.socket_path + ".refuse").touch()
        assert server.wait() == 1
        assert "The router process exited with status 1: Error: told to refuse" in server.last_line()
        assert "restarting" not in server.output()


def test_a_shard_that_runs_but_never_answers_is_killed(monkeypatch, tmp_path):
    """As under a cgroup's freezer, where the process does not count as stopped."""
    monkeypatch.setattr(shard_watch, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(shard_watch, "_WATCHDOG_LEAD_SECONDS", 0.05)
    killed = threading.Event()
    shard = SimpleNamespace(running=True, is_suspended=False, kill=killed.set)
    watch = shard_watch.ShardWatch(
        shard, ShardConfig("", socket_path=str(tmp_path / "s"), device_timeout=0.05)
    )
    assert not killed.wait(0.3), "loading may take any time"
    watch.expect_answers()
    assert killed.wait(60)
    watch.close()
    assert "frozen for longer than --device-timeout" in watch.verdict


@pytest.mark.parametrize("side", HTTP_SIDES)
@pytest.mark.parametrize("style", ["text", "json"])
def test_a_schemas_format_forges_no_line(start, side, style):
    forgery = "x\n2026-01-01 00:00:00.000 ERROR   forged\x1b[2J\u2028"
    schema = {"type": "object", "properties": {"a": {"type": "string", "format": forgery}}, "required": ["a"]}
    with start(router_for(side), f"--json-output={style == 'json'}") as server:
        server.wait_until_ready().generate(
            "Paris", grammar={"type": "json", "value": schema}, max_new_tokens=2
        )
        server.process.terminate()
        assert server.wait() == 0
        lines = server.output().splitlines()
    if style == "json":
        lines = [json.loads(line)["message"] for line in lines]
    assert all(line.isprintable() and not line.startswith("2026-01-01 00:00:00") for line in lines)
