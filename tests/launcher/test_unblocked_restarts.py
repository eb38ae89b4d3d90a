"""The HTTP side comes back although files are gone, a replica is frozen or nobody reads the log."""

import fcntl
import os
import shutil
from contextlib import suppress

import httpx
import pytest

from tests.answering.models import write_encoder
from tests.support.servers import HTTP_SIDES, NEURON_SHARD, free_port, launched, router_for, serving, wait_for
from tests.support.stand_ins import FAST_NEURON_SHARD

pytestmark = pytest.mark.slow

NEVER = 3600  # as a --device-timeout, so that the launcher's watch cannot be what ends a wait
PATIENCE = 60


def kill_http_side(server, word="launcher.front"):
    old = server.child(word)
    old.kill()
    wait_for(lambda: not old.is_running(), "the launcher to notice", PATIENCE)


def wait_for_health(server):
    def is_healthy():
        assert server.process.poll() is None, server.output()
        with suppress(httpx.TransportError):
            return server.get("/health").status_code == 200

    wait_for(is_healthy, server.output, PATIENCE)


def chat(server):
    body = {"messages": [{"role": "user", "content": "Paris"}], "max_tokens": 4, "temperature": 0}
    reply = server.post("/v1/chat/completions", body).json()
    return reply["choices"], reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize("side", HTTP_SIDES)
def test_it_needs_neither_the_cache_nor_the_models_folder(tiny_model, tmp_path, side):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (temporary := tmp_path / "tmp").mkdir()
    env = {"NEURON_SHARD_CACHE": tmp_path / "cache", "TMPDIR": temporary, "STAND_IN_FAULT": "short patience"}
    flags = "--model-id", model, "--router", router_for(side)
    with serving(*flags, env=env, command=FAST_NEURON_SHARD) as server:
        before = chat(server)
        shutil.rmtree(tmp_path / "cache")
        shutil.rmtree(model)
        for _ in ("with no folder", "with another model's template in its place"):
            kill_http_side(server, "launcher.front" if side == "builtin" else "text-generation-router")
            wait_for_health(server)
            assert chat(server) == before
            model.mkdir(exist_ok=True)
            (model / "chat_template.json").write_text('{"chat_template": "Another"}')
        assert server.generate("Paris", max_new_tokens=2).status_code == 200
    assert not os.listdir(temporary)


def test_nor_does_the_front_that_answers_questions(tmp_path):
    (tmp_path / "model").mkdir()
    model, port = write_encoder(tmp_path / "model", "bert"), free_port()
    question = {"inputs": {"question": "How many apples?", "context": "Joe got 5 apples"}}
    env = {"NEURON_SHARD_CACHE": tmp_path / "cache"}
    with launched(*NEURON_SHARD, "--model-id", model, "--port", port, env=env) as server:
        server.wait_for_log("Ready on")
        server.url = f"http://127.0.0.1:{port}"
        before = server.post("/invocations", question).json()
        shutil.rmtree(tmp_path / "cache")
        shutil.rmtree(model)
        kill_http_side(server, "launcher.front")
        wait_for_health(server)
        assert server.post("/invocations", question).json() == before and "answer" in before


def replicas(model, **env):
    flags = "--model-id", model, "--router", "builtin", "--replicas", 2, "--device-timeout", NEVER
    return serving(*flags, env=env, command=FAST_NEURON_SHARD)


def test_a_frozen_replica_is_left_out_and_rejoins_when_it_thaws(tiny_model):
    with replicas(tiny_model()) as server:
        for number in (1, 0):
            (frozen := server.replica(number)).suspend()
            kill_http_side(server)
            wait_for_health(server)
            assert [server.generate("a", max_new_tokens=2).status_code for _ in range(2)] == [200, 200]
            frozen.resume()
            server.wait_for_log(f"Replica {number} answers again")
        assert server.output().count("restarting in") == 2


def test_a_front_waits_for_a_replica_when_all_are_loading(tiny_model):
    with replicas(tiny_model(), STAND_IN_FAULT="paused reload") as server:
        for number in (0, 1):
            server.replica(number).kill()
            server.wait_for_log(f"replica {number}: paused")
        kill_http_side(server)
        with pytest.raises(AssertionError, match="gave up"):
            wait_for(lambda: "front cannot start" in server.output(), "a failed start", 5)
        (server.folder / "resume").touch()
        wait_for_health(server)
        assert server.output().count("restarting in") == 1


@pytest.mark.skipif(not hasattr(fcntl, "F_SETPIPE_SZ"), reason="needs Linux")
@pytest.mark.parametrize("json_output", [False, True])
def test_an_unread_log_stops_neither_requests_restarts_nor_sigterm(tiny_model, tmp_path, json_output):
    os.mkfifo(log := tmp_path / "log")
    unread, port = os.open(log, os.O_RDONLY | os.O_NONBLOCK), free_port()
    fcntl.fcntl(unread, fcntl.F_SETPIPE_SZ, 8192)
    flags = "--model-id", tiny_model(), "--router", "builtin", "--port", port, "--replicas", 2
    command = *FAST_NEURON_SHARD, *flags, "-g", NEVER, f"--json-output={json_output}"
    with open(unread), launched("sh", "-c", 'exec "$@" >"$0" 2>&1', log, *command) as server:
        server.url = f"http://127.0.0.1:{port}"
        wait_for_health(server)
        assert {server.generate("a", max_new_tokens=1).status_code for _ in range(80)} == {200}
        server.replica(1).kill()
        kill_http_side(server)
        wait_for_health(server)
        wait_for(lambda: all(each["healthy"] for each in server.get("/health").json()["replicas"]), "both")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
