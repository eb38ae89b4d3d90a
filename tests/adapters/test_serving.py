"""Whole servers, whose processes are killed."""

import shutil

import pytest

from tests.support.churn import Churn, ask, is_answer_of, listed, unload
from tests.support.fronts import http_client
from tests.support.servers import serving, wait_for

pytestmark = pytest.mark.slow
SHAPE = ("--dtype", "float32", "--max-total-tokens", 128, "--block-size", 8)


def healthy(client):
    return [each["healthy"] for each in client.get("/health").json()["replicas"]]


def test_every_replica_gets_each_change_and_every_restart_keeps_it(tiny_model, root):
    model, first = tiny_model(), f"first={root}/attention"
    flags = ("--model-id", model, "--adapter-root", root, "--lora-adapters", first, *SHAPE)
    with serving(*flags, "--replicas", 2) as server, http_client(server.url) as client:
        churn = Churn(client, model, sorted(root.iterdir()))
        churn.run(changes=4, seed=1)
        assert len(churn.judge()) > 2
        assert all(f"on replica {number}: " in server.output() for number in (0, 1))

        server.replica(0).kill()
        churn.change("a", shutil.copytree(root / "everywhere", root / "moved"))
        unload(client, "first").raise_for_status()
        (root / "moved").rename(root / "aside")  # the server has a copy
        assert healthy(client) == [False, True]
        wait_for(lambda: all(healthy(client)), server.output)
        server.replica(1).kill()
        wait_for(lambda: healthy(client) == [True, False], server.output)
        assert is_answer_of(model, root / "everywhere", ask(client, "a"))

        names = listed(client)
        server.child("launcher.front").kill()
        server.wait_for_log("The front is serving again")
        assert listed(client) == names and "first" not in names
        assert is_answer_of(model, root / "everywhere", ask(client, "a"))

    (root / "aside").rename(root / "moved")
    with serving(*flags) as server, http_client(server.url) as client:
        assert sorted(listed(client)) == sorted(names)
        assert all(is_answer_of(model, churn.current(name), ask(client, name)) for name in names)


def test_changes_under_load_match_peft_on_the_native_engine(tiny_model, root):
    native = ("--emulate", "--num-cores", 2, "--few-graphs", "--max-loras", 2, "--max-lora-rank", 8)
    with (
        serving("--model-id", tiny_model(), "--adapter-root", root, *SHAPE, *native) as server,
        http_client(server.url) as client,
    ):
        churn = Churn(client, tiny_model(), sorted(root.iterdir()))
        churn.run(changes=5, seed=2, clients=3)
        assert len(churn.judge()) > 2
