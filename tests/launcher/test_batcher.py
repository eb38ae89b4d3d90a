import queue
import threading
import weakref

import pytest

from launcher.batcher import Batcher
from launcher.commands.generate_stream import generate
from shard.types import Request, Sampling
from shard.wire.client import ShardClient, ShardError
from tests.support.backends import FakeBackend
from tests.support.shards import make_engine, run_alone, scripted_shard, serving_engine, token_ids, wait_until


def request(number, length=8):
    return Request(0, f"prompt {number}", length, Sampling(top_k=9, seed=number), ignore_eos_token=True)


@pytest.fixture
def parts(tiny_model):
    return make_engine(tiny_model(), FakeBackend, lookahead=True, max_total_tokens=100_000)


@pytest.fixture
def client(parts):
    with serving_engine(parts[0]) as path, ShardClient(path) as client:
        yield client


def submit(batcher, request):
    events = queue.SimpleQueue()
    return batcher.submit(request, events.put), events


def collect(events):
    """The request's generations, or the error that ended it."""
    generations = []
    while not (generations and generations[-1].generated_text):
        event = events.get(timeout=30)
        if isinstance(event, ShardError):
            return event
        generations.append(event)
    return generations


def test_two_loops_share_a_shards_slots_and_everyone_gets_their_own_tokens(client, parts):
    with Batcher(client, client.limits()) as first, Batcher(client, client.limits()) as second:
        streams = [submit((first, second)[n % 2], request(n, 2 + n))[1] for n in range(14)]
        answers = [token_ids(collect(events)) for events in streams]
    assert parts[0].free_slots == 4
    assert answers == [token_ids(run_alone(client, request(n, 2 + n))) for n in range(14)]


def test_cancelling_frees_a_slot_or_a_place_in_the_queue(client, parts):
    with Batcher(client, client.limits()) as batcher:
        tickets = [submit(batcher, request(n, 90_000))[0] for n in range(5)]
        _, events = submit(batcher, request(5))
        wait_until(lambda: (batcher.batch_size, batcher.queue_size) == (4, 2))
        tickets[4].cancel()
        tickets[0].cancel()
        assert len(collect(events)) == 8
        assert tickets[4].started_at is None
        for ticket in tickets:
            ticket.cancel()
        wait_until(lambda: parts[0].free_slots == 4)


def test_a_cancelled_request_is_forgotten_while_every_slot_is_taken(client):
    with Batcher(client, client.limits()) as batcher:
        running = [submit(batcher, request(n, 90_000))[1] for n in range(4)]
        waiting = weakref.ref(submit(batcher, request(4))[0])
        waiting().cancel()
        wait_until(lambda: waiting() is None)
    assert all("shutting down" in str(collect(events)) for events in running)


def test_closing_ends_what_is_left_and_gives_the_slots_back(client, parts):
    with Batcher(client, client.limits()) as batcher:
        streams = [submit(batcher, request(n, 90_000))[1] for n in range(6)]
        wait_until(lambda: batcher.batch_size == 4)
    streams.append(submit(batcher, request(7))[1])
    assert all("shutting down" in str(collect(events)) for events in streams)
    assert parts[0].free_slots == 4


def test_the_loop_outlives_every_kind_of_failure(client, parts):
    with Batcher(client, client.limits(), on_step=lambda *_: 1 / 0) as batcher:
        assert "max_new_tokens" in str(collect(submit(batcher, request(1, 0))[1]))
        assert "Cannot send" in str(collect(submit(batcher, request(1, -1))[1]))
        parts[1].fault = "decode"
        assert "injected fault" in str(collect(submit(batcher, request(1))[1]))
        ticket = batcher.submit(request(1, 90_000), lambda event: 1 / 0)
        wait_until(lambda: ticket.cancelled and parts[0].free_slots == 4)
        assert len(collect(submit(batcher, request(1))[1])) == 8


def test_a_prefill_stays_within_its_token_budget(client, parts):
    entered, proceed = threading.Event(), threading.Event()
    with Batcher(client, client.limits(), max_prefill_tokens=20) as batcher:
        batcher.submit(request(0, 1), lambda event: (entered.set(), proceed.wait()))
        assert entered.wait(30)
        events = queue.SimpleQueue()
        for tokens in (10, 10, 10, 50):
            batcher.submit(request(1, 1), events.put, tokens)
        proceed.set()
        assert all(collect(events) for _ in range(4))
    assert [len(spans) for _, spans in parts[1].calls] == [1, 2, 1, 1]


def test_generate_prints_the_text_or_says_what_is_wrong(tiny_model, capsys, logs):
    with scripted_shard(tiny_model(), "Paris 😀") as path:
        assert generate(path, Request(0, "Where?", 20)) == 0
        assert generate(path, Request(0, "x" * 500, 20)) == 1
    assert generate(path, Request(0, "Where?", 20)) == 1
    assert capsys.readouterr().out == "Paris 😀\n"
    assert "the limit is 128" in logs[-2]
    assert "No shard answers" in logs[-1] and "--model-id" in logs[-1]
