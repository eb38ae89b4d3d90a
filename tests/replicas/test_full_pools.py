"""Shares and placement, where a pool is full long before the slots are."""

import threading
from contextlib import ExitStack

import pytest

from launcher.batcher import Batcher
from launcher.front.core import replicas as front_replicas
from shard.types import Request
from shard.wire.client import ShardClient
from tests.engine.test_pool import request, text
from tests.replicas.test_lockstep import Router
from tests.support.replicas import running_replicas
from tests.support.shards import wait_until

POOL = 256
SHAPE = {
    "max_batch_size": 32,
    "max_input_tokens": 100,
    "max_total_tokens": 128,
    "max_batch_total_tokens": POOL,
}


def chat(number, length=20):
    """Three fit in a pool."""
    return request(number, text(0, 16) + text(number + 1, 44), length)


@pytest.fixture
def connect(tiny_model):
    with ExitStack() as stack:

        def connect(count, *version):
            replicas = stack.enter_context(running_replicas(tiny_model(), count, **SHAPE))
            clients = [stack.enter_context(ShardClient(each.socket_path, *version)) for each in replicas]
            return clients, [each.engine for each in replicas]

        yield connect


def test_a_caller_waits_for_few_of_the_requests_that_another_has_queued(connect):
    (client,), (engine,) = connect(1)
    ended, is_queued = [], threading.Event()

    def submit(owner, asked):
        def note(generation):
            if generation.generated_text and (ended.append(owner) or len(ended) == 1):
                submit("late", chat(99, 1))

        batcher.submit(asked, note, len(asked.input_ids), (owner,))

    with Batcher(client, engine.limits, is_alive=lambda: is_queued.wait(60), pool_tokens=POOL) as batcher:
        for number in range(24):
            submit("early", chat(number))
        is_queued.set()
        wait_until(lambda: len(ended) == 25)
    assert ended.index("late") <= 8


def test_the_front_passes_over_a_replica_whose_pool_is_full(connect, monkeypatch):
    clients, engines = connect(2)
    is_queued = threading.Event()
    monkeypatch.setattr(front_replicas.Replicas, "_probe", lambda *_: is_queued.wait(60))
    front = front_replicas.Replicas(clients, engines[0].limits, POOL, None, lambda *_: None)
    placed = [front.number_of(front.submit(chat(number), lambda _: None, 60, ())) for number in range(8)]
    is_queued.set()
    front.close()
    assert placed == [0] * 4 + [1] * 4


@pytest.mark.parametrize(("shared", "placed"), [(64, [5, 3]), (256, [8, 0])])
def test_so_do_replicas_behind_a_router_unless_it_holds_the_prompt(connect, shared, placed):
    clients, engines = connect(2, "v3")
    prompts = ["x" * shared + str(number) * (256 - shared) for number in range(8)]
    Router(clients).prefill([Request(at, text, 2, truncate=60) for at, text in enumerate(prompts)])
    assert [engine.stats().slots_in_use for engine in engines] == placed


def test_a_short_request_passes_other_callers_long_ones_that_have_no_room(connect):
    (client,), (engine,) = connect(1)
    heard = []

    def submit(owner, asked):
        def note(generation):
            heard.append(owner)
            if heard.count("first") == 5 and owner == "first":
                for other, length in (("long", 100), ("longer", 100), ("short", 5)):
                    submit(other, request(0, text(length + len(other), length), 1))

        batcher.submit(asked, note, len(asked.input_ids), (owner,))

    with Batcher(client, engine.limits, pool_tokens=POOL) as batcher:
        submit("first", request(0, text(0, 90), 30))
        submit("second", request(0, text(1, 90), 30))
        wait_until(lambda: len(heard) == 63)
    assert heard.index("short") < 20 < heard.index("long")
