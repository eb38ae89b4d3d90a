"""One caller cannot keep the places, the slots or the memory from the others."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest

from launcher.front.core import output_memory, service
from launcher.front.core.reply_writer import Reply
from shard.wire import codec
from tests.support.fronts import from_address, metric, start_request
from tests.support.http_cases import CHATS, COMPLETIONS, chat, complete
from tests.support.shards import wait_until

SHORT = complete("hi", max_tokens=2)
FIRST_TOKENS = "neuron_shard_time_to_first_token_seconds_count"


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as threads:
        yield threads


def in_progress(client):
    return metric(client, "tgi_queue_size") + metric(client, "tgi_batch_current_size")


def status_within(forwards, client, backend, pool, body=SHORT):
    """Sends the request while the model is held, and then lets it run only so many times."""
    backend.hold()
    assert backend.waiting.wait(60)
    before = in_progress(client)
    reply = pool.submit(client.post, COMPLETIONS, json=body, timeout=20)
    wait_until(lambda: reply.done() or in_progress(client) > before)
    backend.allow(forwards)
    return reply.result().status_code


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, complete("hello", n=128, max_tokens=1500)),
        (COMPLETIONS, complete("hello", n=100, max_tokens=60)),
        (COMPLETIONS, complete([*"abcd"], n=32, max_tokens=1500, stream=True)),
        (CHATS, chat(n=128, max_tokens=1400)),
    ],
)
def test_a_short_request_is_served_at_once_beside_many_choices(gated_front, pool, path, body):
    client, backend = gated_front()
    backend.hold()
    with start_request(client, path, body):
        assert [status_within(10, client, backend, pool) for _ in range(5)] == [200] * 5
    backend.allow()
    wait_until(lambda: in_progress(client) == 0)


@pytest.mark.parametrize("slots", [1, 2, 4])
def test_choices_that_take_turns_are_those_of_separate_requests(gated_front, slots):
    client, _ = gated_front(slots)
    together = client.post(COMPLETIONS, json=complete(["a", "b"], n=5, seed=7, temperature=1)).json()
    alone = [complete(prompt, seed=7 + copy, temperature=1) for prompt in "ab" for copy in range(5)]
    texts = [client.post(COMPLETIONS, json=body).json()["choices"][0]["text"] for body in alone]
    assert [choice["text"] for choice in together["choices"]] == texts and len(set(texts)) == 10
    assert in_progress(client) == 0


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("known_by", ["address", "user"])
def test_a_caller_goes_before_the_backlog_of_another(gated_front, pool, slots, known_by):
    client, backend = gated_front(slots)
    backend.hold()
    with ExitStack() as stack:
        for number in range(30):
            # More users get an address no more turns.
            user = f"user-{number}" if known_by == "address" else "busy"
            stack.enter_context(start_request(client, COMPLETIONS, complete(max_tokens=20, user=user)))
        wait_until(lambda: metric(client, "tgi_request_count") == 30 and in_progress(client) >= 30 - slots)
        other = stack.enter_context(from_address(client, "127.0.0.2")) if known_by == "address" else client
        backend.allow(1)
        wait_until(lambda: metric(client, 'tgi_batch_inference_count{method="prefill"}'))
        assert status_within(50, other, backend, pool) == 200


def test_when_all_places_are_taken_the_caller_with_most_loses_its_newest(gated_front, pool):
    client, backend = gated_front(1, max_concurrent_requests=4)
    backend.hold()
    with ExitStack() as stack:
        connections = [stack.enter_context(start_request(client, COMPLETIONS, complete()))]
        assert backend.waiting.wait(60)
        for waiting in range(1, 4):
            connections.append(stack.enter_context(start_request(client, COMPLETIONS, complete())))
            wait_until(lambda: metric(client, "tgi_queue_size") == waiting)  # noqa: B023
        assert client.post(COMPLETIONS, json=SHORT).status_code == 429
        other = stack.enter_context(from_address(client, "127.0.0.2"))
        replies = [pool.submit(other.post, COMPLETIONS, json=SHORT) for _ in range(2)]
        wait_until(lambda: metric(client, 'tgi_request_failure{err="overloaded"}') == 3)
        assert other.post(COMPLETIONS, json=SHORT).status_code == 429  # each has half
        backend.allow()
        assert [reply.result().status_code for reply in replies] == [200, 200]
        assert [each.recv(12)[-3:] for each in connections] == [b"200", b"200", b"429", b"429"]


@pytest.mark.parametrize("choices", [[8], [4, 4]])
@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.2"])
def test_choices_that_have_begun_cannot_keep_all_the_places(gated_front, pool, choices, address):
    client, backend = gated_front(16, chunk=16, max_concurrent_requests=8)  # it counts forwards
    with ExitStack() as stack:
        for begun, n in enumerate(choices, 1):
            backend.hold()
            stack.enter_context(start_request(client, COMPLETIONS, complete(n=n, max_tokens=1500)))
            wait_until(lambda: metric(client, "tgi_request_count") == begun)  # noqa: B023
            backend.allow(30)
            wait_until(lambda: metric(client, FIRST_TOKENS) == n * begun)  # noqa: B023
        other = stack.enter_context(from_address(client, address))
        assert status_within(10, other, backend, pool) == 200
        assert client.post(COMPLETIONS, json=complete(n=8)).status_code == 429


def test_choices_that_start_again_under_their_grammar_are_not_refused(gated_front, pool):
    client, backend = gated_front(3, max_concurrent_requests=4, reasoning=True)
    body = chat(n=4, response_format={"type": "regex", "value": "[a-z]{20}"})
    backend.hold()
    with start_request(client, COMPLETIONS, complete(max_tokens=1500)):
        assert backend.waiting.wait(60)
        asking = pool.submit(client.post, CHATS, json=body)
        wait_until(lambda: metric(client, "tgi_queue_size") == 4)
        backend.allow()
        reply = asking.result()
    assert reply.status_code == 200, reply.text
    assert [choice["message"]["content"].isalpha() for choice in reply.json()["choices"]] == [True] * 4


LONG_SLOTS = {"max_batch_size": 64, "max_total_tokens": 2048}


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_would_not_fit_in_memory_is_refused_at_once(reusing_front, stream):
    client, backend = reusing_front(LONG_SLOTS)
    huge = {"n": 128, "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    for path, body in [(CHATS, chat(top_logprobs=5, **huge)), (COMPLETIONS, complete(logprobs=5, **huge))]:
        reply = client.post(path, json=body, timeout=10)
        assert reply.status_code == 422
        assert "256000 tokens with 6 logprob(s) each" in reply.text
    assert not backend.calls


def test_echoed_logprobs_count_for_more_than_generated_ones(reusing_front):
    client, backend = reusing_front()
    reply = client.post(COMPLETIONS, json=complete([5] * 750, n=128, echo=True, logprobs=5, max_tokens=0))
    assert reply.status_code == 422 and "the limit is 95238" in reply.text and not backend.calls


@pytest.fixture
def least_memory(monkeypatch):
    """A request may take what one sequence may: 1536 tokens with 6 logprobs each, or 8.3 MB."""
    monkeypatch.setattr(output_memory, "LEAST_OUTPUT_BYTES", 0)


@pytest.mark.slow
def test_one_sequence_always_fits_and_choices_get_what_fits_by_default(reusing_front, least_memory):
    client, _ = reusing_front()
    alone = client.post(COMPLETIONS, json=complete(max_tokens=None, logprobs=5, echo=True)).json()
    assert alone["usage"]["total_tokens"] == 1536
    many = client.post(CHATS, json=chat(max_tokens=None, top_logprobs=5, n=128)).json()
    assert {(len(each["logprobs"]["content"]), each["finish_reason"]) for each in many["choices"]} == {
        (52, "length")
    }


def test_a_reply_of_unusually_long_tokens_is_stopped(reusing_front, monkeypatch):
    monkeypatch.setattr(output_memory, "_TEXT_SHARE", output_memory.LEAST_OUTPUT_BYTES // 500)
    client, _ = reusing_front()
    reply = client.post(COMPLETIONS, json=complete(n=8, max_tokens=500))
    assert reply.status_code == 422 and "limit of 500 bytes of text" in reply.text
    assert client.post(COMPLETIONS, json=SHORT).status_code == 200


@pytest.mark.parametrize("prompt", ["q" * 100, [*range(104, 204)]], ids=["text", "ids"])
def test_echoes_of_unusually_long_tokens_are_refused_at_once(reusing_front, monkeypatch, prompt):
    monkeypatch.setattr(output_memory, "_TEXT_SHARE", output_memory.LEAST_OUTPUT_BYTES // 500)
    client, backend = reusing_front()
    reply = client.post(COMPLETIONS, json=complete(prompt, n=8, echo=True, max_tokens=0))
    assert reply.status_code == 422 and "limit of 500 bytes of text" in reply.text and not backend.calls
    assert client.post(COMPLETIONS, json=complete(prompt, echo=True, max_tokens=0)).status_code == 200


def test_requests_with_many_choices_share_a_budget_that_others_do_not_need(gated_front, monkeypatch):
    monkeypatch.setattr(service, "LEAST_OUTPUT_BUDGET", 0)
    client, backend = gated_front()
    large = complete(n=128, max_tokens=1000, logprobs=1)
    with start_request(client, COMPLETIONS, large):
        assert backend.waiting.wait(60)
        assert client.post(COMPLETIONS, json=large).status_code == 429
        for body in (SHORT, SHORT | {"n": 2}, complete(max_tokens=200, logprobs=5)):
            assert client.post(COMPLETIONS, json=body).status_code == 200


def test_the_largest_reply_alone_does_not_use_up_the_budget(gated_front, monkeypatch):
    monkeypatch.setattr(service, "LEAST_OUTPUT_BUDGET", 0)
    client, backend = gated_front()
    with start_request(client, COMPLETIONS, complete(n=128, max_tokens=1000, logprobs=1)):
        assert backend.waiting.wait(60)
        reply = client.post(COMPLETIONS, json=complete(n=2, max_tokens=30, logprobs=5))
        assert reply.status_code == 200, reply.text


def test_echoed_logprobs_count_until_they_are_read(reusing_front, monkeypatch):
    monkeypatch.setattr(service, "LEAST_OUTPUT_BUDGET", 0)
    client, _ = reusing_front(max_concurrent_requests=4)  # for a budget of 0.5 MB
    body, written, is_read = complete([5] * 700, echo=True, logprobs=5), Event(), Event()
    json_parts = Reply.json_parts

    async def to_a_slow_reader(*given):
        if not written.is_set():
            written.set()
            await asyncio.to_thread(is_read.wait, 60)
        await json_parts(*given)

    monkeypatch.setattr(Reply, "json_parts", to_a_slow_reader)
    with start_request(client, COMPLETIONS, body):
        assert written.wait(60)
        status = client.post(COMPLETIONS, json=body).status_code
        is_read.set()
    assert status == 429
    wait_until(lambda: client.post(COMPLETIONS, json=body).status_code == 200)


def test_no_step_carries_the_logprobs_of_a_whole_prompt(reusing_front, monkeypatch):
    sizes, write_step = [], codec.write_step

    def measured(message, step):
        write_step(message, step)
        sizes.append(message.ByteSize())

    monkeypatch.setattr(codec, "write_step", measured)
    body = complete([*range(4, 324)] * 2, echo=True, logprobs=5, max_tokens=0)
    chunked, whole = (reusing_front({"prefill_chunk_tokens": chunk})[0] for chunk in (4, 0))
    choices = chunked.post(COMPLETIONS, json=body).json()["choices"]
    assert max(sizes) < sum(sizes) / 10
    assert json.dumps(choices) == json.dumps(whole.post(COMPLETIONS, json=body).json()["choices"])
    assert [row is None for row in choices[0]["logprobs"]["top_logprobs"]] == [True] + [False] * 639
