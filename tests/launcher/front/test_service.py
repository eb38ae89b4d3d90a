"""The queue, hang-ups, and failures in the shard."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.front.core.run import Run
from shard.text import Vocabulary
from shard.types import FinishReason, GeneratedText, Generation, Request, Token
from tests.support.fronts import events, metric, running_front, start_request
from tests.support.http_cases import CHATS, COMPLETIONS, chat, complete, generate
from tests.support.shards import CHUNKED, scripted_shard, wait_until

LONG = 1400
DROPPED = 'tgi_request_failure{err="dropped"}'
LONG_REQUESTS = [
    ("/generate", generate(max_new_tokens=LONG)),
    ("/generate", generate(max_new_tokens=LONG, best_of=2, do_sample=True)),
    ("/generate_stream", generate(max_new_tokens=LONG)),
    (CHATS, chat(max_tokens=LONG)),
    ("/invocations", chat(max_tokens=LONG, stream=True)),
    (COMPLETIONS, complete(["a", "b"], max_tokens=LONG, stream=True)),
]


@pytest.mark.parametrize(("path", "body"), LONG_REQUESTS)
def test_hanging_up_frees_the_slot_and_the_place_in_the_queue(gated_front, path, body):
    client, backend = gated_front(slots=1, max_concurrent_requests=2)
    backend.hold()
    with start_request(client, path, body):
        backend.allow(3)
        wait_until(lambda: len(backend.calls) == 3)
    wait_until(lambda: metric(client, DROPPED) == 1)
    backend.allow()
    assert client.post(COMPLETIONS, json=complete(["a", "b"], max_tokens=1)).status_code == 200
    assert len(backend.calls) < 10


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_request_abandoned_in_the_queue_never_runs(gated_front, path):
    client, backend = gated_front(slots=1)
    backend.hold()
    with start_request(client, "/generate", generate()):
        backend.waiting.wait(60)
        with start_request(client, path, generate()):
            wait_until(lambda: metric(client, "tgi_queue_size") == 1)
        wait_until(lambda: metric(client, "tgi_queue_size") == 0)
        backend.allow()
        assert client.post("/generate", json=generate()).status_code == 200
    assert [name for name, _ in backend.calls].count("prompts") == 2


def test_a_request_that_waits_for_the_pool_counts_as_queued(gated_shard, tiny_model):
    shape = {"max_input_tokens": 60, "max_total_tokens": 64, "max_batch_total_tokens": 64, **CHUNKED}
    socket_path, backend = gated_shard(**shape)
    bodies = [{"inputs": f"{digit} " * 10, "parameters": {"max_new_tokens": 40}} for digit in "12"]
    with running_front(socket_path, tiny_model()) as client, ThreadPoolExecutor(2) as pool:

        def own(name):
            return metric(client, f'neuron_shard_{name}{{replica="0"}}')

        def step_until(condition):
            wait_until(lambda: condition() or backend.allow(1))

        assert client.get("/info").json()["max_batch_total_tokens"] == own("pool_tokens") == 64
        backend.hold()
        replies = [pool.submit(client.post, "/generate", json=body) for body in bodies]
        wait_until(lambda: metric(client, "tgi_queue_size") + metric(client, "tgi_batch_current_size") == 2)
        step_until(lambda: own("preemptions_total"))
        assert (own("slots_in_use"), own("waiting_for_blocks"), own("pool_tokens_in_use") > 32) == (
            2,
            1,
            True,
        )
        gauges = ("queue_size", "batch_current_size", "batch_current_max_tokens")
        assert [metric(client, f"tgi_{name}") for name in gauges] == [1, 1, 64]
        backend.allow()
        assert [reply.result().status_code for reply in replies] == [200, 200]
        wait_until(lambda: own("pool_tokens_in_use") == own("waiting_for_blocks") == 0)


def test_a_full_queue_is_429_while_ping_answers_during_the_prefill(gated_front):
    client, backend = gated_front(slots=1, max_concurrent_requests=2)
    backend.hold()
    with ThreadPoolExecutor(2) as pool:
        admitted = [pool.submit(client.post, "/generate", json=generate())]
        backend.waiting.wait(60)
        assert client.post(COMPLETIONS, json=complete(["a", "b"])).status_code == 429
        admitted.append(pool.submit(client.post, "/generate", json=generate()))
        wait_until(lambda: metric(client, "tgi_queue_size") == 1)
        refusal = client.post("/generate", json=generate())
        assert (refusal.status_code, refusal.json()["error_type"]) == (429, "overloaded")
        assert events(client.post("/generate_stream", json=generate())) == [refusal.json()]
        assert client.post(CHATS, json=chat(stream=True)).status_code == 429
        assert client.get("/ping").status_code == 200
        backend.allow()
        assert [each.result().status_code for each in admitted] == [200, 200]
    assert client.post("/generate", json=generate()).status_code == 200


def test_a_request_that_could_never_be_admitted_is_not_told_to_retry(gated_front):
    client, _ = gated_front(max_concurrent_requests=1)
    refusal = client.post(COMPLETIONS, json=complete(["a", "b"]))
    assert refusal.status_code == 422
    assert "--max-concurrent-requests" in refusal.json()["error"]


@pytest.mark.slow
def test_sixteen_streams_on_four_slots_each_get_the_tokens_they_get_alone(gated_front):
    client, _ = gated_front()
    bodies = [generate(f"prompt {n}", max_new_tokens=5 + 3 * n, do_sample=True, seed=n) for n in range(16)]

    def stream(body):
        return events(client.post("/generate_stream", json=body))

    alone = [stream(body) for body in bodies]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(stream, bodies)) == alone
    assert [event["index"] for event in alone[-1]] == list(range(1, 51))


@pytest.mark.slow
def test_an_output_past_1024_tokens_is_one_request_of_the_length_asked(gated_front):
    client, backend = gated_front()
    reply = client.post("/generate", json=generate(max_new_tokens=1100))
    assert reply.headers["x-generated-tokens"] == "1100"
    assert [name for name, _ in backend.calls].count("prompts") == 1


def test_best_of_returns_the_likeliest_of_different_samples(gated_front):
    client, _ = gated_front(max_best_of=4)
    best = client.post("/generate", json=generate(best_of=4, do_sample=True, details=True)).json()["details"]
    sequences = [best, *best["best_of_sequences"]]
    likelihoods = [sum(token["logprob"] for token in each["tokens"]) for each in sequences]
    assert likelihoods[0] == max(likelihoods) > min(likelihoods)
    assert len({each["seed"] for each in sequences}) == 4


@pytest.mark.parametrize("in_company", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (generate(grammar={"type": "regex", "value": "(a"}), 422, "The grammar cannot be used"),
        (generate("~"), 424, "Request failed during generation"),
    ],
)
def test_a_failure_in_the_shard_reaches_only_its_own_client(
    gated_front, tiny_model, in_company, body, status, words
):
    client, backend = gated_front()
    [backend.poison] = Vocabulary.load(tiny_model()).encode("~", False)
    usual = client.post("/generate", json=generate()).json()
    backend.hold()
    with ThreadPoolExecutor(3) as pool:
        # While the first is in its prefill the others queue up, and so join in one batch.
        neighbours = [pool.submit(client.post, "/generate", json=generate())]
        backend.waiting.wait(60)
        failing = pool.submit(client.post, "/generate", json=body)
        neighbours += [pool.submit(client.post, "/generate", json=generate())] if in_company else []
        wait_until(lambda: metric(client, "tgi_queue_size") == 1 + in_company)
        backend.allow()
    assert failing.result().status_code == status
    assert words in failing.result().json()["error"]
    assert all(each.result().json() == usual for each in neighbours)
    assert client.get("/ping").status_code == 200


def test_an_engine_without_prompt_logprobs_lists_the_prompt_without_them(gated_front, logs):
    client, _ = gated_front()
    reply = client.post("/generate", json=generate(decoder_input_details=True, details=True))
    logprobs = [token["logprob"] for token in reply.json()["details"]["prefill"]]
    assert logprobs == [None] * int(reply.headers["x-prompt-tokens"])
    assert any("--enable-prefill-logprobs" in line for line in logs)


def test_a_failure_in_mid_stream_follows_the_tokens_before_it(gated_front):
    client, backend = gated_front()
    usual = events(client.post("/generate_stream", json=generate()))
    backend.poison = usual[2]["token"]["id"]
    *tokens, failure = events(client.post("/generate_stream", json=generate()))
    assert (tokens, failure["error_type"]) == (usual[:3], "generation")


def test_once_the_shard_is_gone_health_is_503_and_requests_fail(tiny_model):
    shard = scripted_shard(tiny_model(), "Hello")
    with running_front(shard.__enter__(), tiny_model()) as client:
        assert client.head("/health").status_code == 200
        shard.__exit__(None, None, None)
        wait_until(lambda: client.get("/ping").status_code == 503)
        assert client.get("/health").json() == {"error": "unhealthy", "error_type": "healthcheck"}
        assert client.post("/generate", json=generate()).status_code == 424


@pytest.mark.parametrize("path", ["/generate", "/tokenize"])
def test_other_clients_are_served_while_a_long_prompt_is_tokenised(gated_front, monkeypatch, path):
    entered, release = threading.Event(), threading.Event()
    client, _ = gated_front()
    submit = ThreadPoolExecutor.submit

    def held_submit(pool, work, *arguments, **options):
        if pool._thread_name_prefix.startswith("validation"):
            return submit(pool, lambda: (entered.set(), release.wait(60), work())[-1])
        return submit(pool, work, *arguments, **options)

    monkeypatch.setattr(ThreadPoolExecutor, "submit", held_submit)
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(client.post, path, json=generate("word " * 2000, truncate=5))
        assert entered.wait(60)
        assert client.post("/generate", json=generate()).status_code == 200
        release.set()
        assert long.result().status_code == 200


def test_tokens_that_come_while_a_client_lags_go_out_together_in_bounded_writes():
    def token(number, last=False):
        ending = GeneratedText("", number, FinishReason.LENGTH, None) if last else None
        return Generation(0, Token(number, 0.0, ""), ending)

    writes = []

    async def lagging(run, fresh):
        writes.append([each.token.id for each in fresh])
        if len(writes) == 1:
            for number in range(2, 71):
                run.take(token(number, last=number == 70))

    run = Run(0, Request(0, "", 4), 1, lagging)
    run.take(token(1))
    asyncio.run(run.follow())
    assert writes == [[1], [*range(2, 66)], [*range(66, 71)]]
