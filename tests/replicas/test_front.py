"""The built-in front before several replicas."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from launcher.front.core import replicas as front_replicas
from tests.end_to_end.traffic import OPENINGS, crowd_plan, run_crowd, stream_ids
from tests.support.backends import AppendingBackend
from tests.support.fronts import metric, running_front
from tests.support.replicas import running_replicas
from tests.support.shards import wait_until


@contextmanager
def fronted(model_dir, count=3, **fields):
    with running_replicas(model_dir, count, **fields) as replicas:
        sockets = tuple(replica.socket_path for replica in replicas)
        with running_front(sockets[0], model_dir, replica_sockets=sockets) as client:
            yield client, replicas


def generate(client, prompt, new_tokens=3):
    return client.post("/generate", json={"inputs": prompt, "parameters": {"max_new_tokens": new_tokens}})


def healthy(client):
    return [each["healthy"] for each in client.get("/health").json()["replicas"]]


def test_a_crowd_is_spread_out_and_each_gets_the_tokens_that_it_gets_alone(tiny_model):
    plan = crowd_plan(12, OPENINGS)
    with fronted(tiny_model(), max_batch_size=2, speculate=2, prefill_chunk_tokens=8) as (client, replicas):
        answers, statuses = run_crowd(client, plan)
        assert answers == [stream_ids(client, *entry) for entry in plan] and set(statuses) == {200}
        assert all(metric(client, f'neuron_shard_prompt_tokens_total{{replica="{n}"}}') for n in range(3))
        wait_until(lambda: all(replica.engine.free_slots == 2 for replica in replicas))


def test_each_turn_goes_to_the_replica_that_holds_the_last(tiny_model, logs):
    with fronted(tiny_model(), max_input_tokens=200) as (client, replicas):
        for letter, length in zip("123213", [70] * 3 + [140] * 3, strict=True):
            generate(client, letter * length)
        assert [replica.engine.stats().reused_tokens >= 70 for replica in replicas] == [True] * 3
    assert [line.split("on replica ")[1][0] for line in logs if "Generated" in line] == list("012102")


def test_a_replica_that_dies_idle_loses_no_request_and_health_names_it(tiny_model):
    with fronted(tiny_model()) as (client, replicas):
        assert healthy(client) == [True] * 3
        replicas[0].server.stop(None).wait()
        assert [generate(client, f"{number}").status_code for number in range(6)] == [200] * 6
        assert healthy(client) == [False, True, True] and client.get("/health").status_code == 200
        assert [metric(client, f'neuron_shard_replica_up{{replica="{n}"}}') for n in range(3)] == [0, 1, 1]
        for replica in replicas:
            replica.server.stop(None).wait()
        assert "No replica answers" in generate(client, "a").json()["error"]
        wait_until(lambda: client.get("/health").status_code == 503)


@pytest.mark.parametrize("newcomer", [False, True], ids=["all is quiet", "before a newcomer"])
def test_a_request_that_waits_moves_to_a_replica_with_a_free_slot(tiny_model, logs, monkeypatch, newcomer):
    if newcomer:  # under steady traffic, no probe finds the slot free
        monkeypatch.setattr(front_replicas, "_PROBE_SECONDS", 600)
    released, backends = threading.Event(), []

    class FirstHeld(AppendingBackend):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            backends.append(self)

        def forward(self, spans):
            assert self is not backends[0] or released.wait(60)
            return super().forward(spans)

    prompt = "1" * 70
    with (
        fronted(tiny_model(), 2, load=FirstHeld, max_batch_size=1, max_input_tokens=200) as (
            client,
            replicas,
        ),
        ThreadPoolExecutor(3) as pool,
    ):
        try:
            held = pool.submit(generate, client, prompt)
            wait_until(lambda: replicas[0].engine.free_slots == 0)
            queued = pool.submit(generate, client, prompt)  # behind the first, whose prefix it shares
            if newcomer:
                wait_until(lambda: metric(client, "tgi_queue_size") == 1)
                time.sleep(front_replicas.PATIENCE_SECONDS)
                pool.submit(generate, client, "2")
            moved = queued.result(30)
            assert not held.done()
        finally:
            released.set()
        assert moved.json() == held.result().json()
        assert client.get("/info").json()["max_batch_size"] == 2
    waits = [float(line.split("(")[1].split()[0]) for line in logs if "on replica 1" in line]
    assert waits[0] >= front_replicas.PATIENCE_SECONDS


def test_a_dying_replica_fails_what_it_was_running_and_its_queue_moves_on(tiny_model):
    released = threading.Event()

    class Held(AppendingBackend):
        def forward(self, spans):
            assert released.wait(60)
            return super().forward(spans)

    with (
        fronted(tiny_model(), 2, load=Held, max_batch_size=1) as (client, replicas),
        ThreadPoolExecutor(4) as pool,
    ):
        replies = []
        for number, waiting in enumerate([0, 0, 1, 2]):  # they take turns
            replies.append(pool.submit(generate, client, f"{number}"))
            wait_until(lambda n=number: replicas[n % 2].engine.free_slots == 0)
            wait_until(lambda count=waiting: metric(client, "tgi_queue_size") == count)
        replicas[0].server.stop(None)
        wait_until(replies[0].done)
        released.set()
        assert [reply.result().status_code for reply in replies] == [424, 200, 200, 200]
