"""The HTTP side, in this process, before an encoder that a test can hold up or break."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from launcher.front.answers.spans import Passage
from launcher.front.core.window_batcher import WindowBatcher
from launcher.front.routes import ROUTES
from shard.types import Request, RequestError
from shard.wire.client import ShardError
from shard.wire.extensions import read_windows
from shard.wire.schema import Schema
from tests.answering.models import settings, tokenizer_of
from tests.answering.oracle import assert_same_answers, recorded
from tests.answering.questions import ALL, HARBOUR, QUESTIONS
from tests.support.encoders import encoder_front
from tests.support.fronts import metric, start_request
from tests.support.shards import wait_until

APPLES = {"question": "How many apples?", "context": "Joe got 5 apples"}
DUG = {"question": "When was the harbour dug?", "context": HARBOUR}


def front(folder, **fields):
    return encoder_front(settings(folder), **fields)


@pytest.fixture(scope="module")
def client(tiny_encoder):
    with front(tiny_encoder(), max_client_batch_size=4) as client:
        yield client


def test_concurrent_clients_get_the_pipelines_answers(client):
    def post(case):
        body = {"inputs": {"question": case[0], "context": case[1]}, "parameters": case[2]}
        return client.post("/invocations", json=body).json()

    with ThreadPoolExecutor(8) as pool:
        assert_same_answers(list(pool.map(post, QUESTIONS)), recorded("bert"))


@pytest.mark.parametrize("route", ["/invocations", "/"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (APPLES, 0),
        ({"inputs": APPLES, "parameters": None, "options": {"wait_for_model": True}}, 0),
        ({"inputs": [APPLES]}, 0),
        ({"inputs": [APPLES, DUG]}, [0, 1]),
        ([DUG, APPLES], [1, 0]),
        ({key: [APPLES[key], DUG[key]] for key in APPLES}, [0, 1]),
        ({"inputs": {"question": [DUG["question"]] * 2, "context": HARBOUR}}, [1, 1]),
        ({"question": QUESTIONS[2][0], "context": HARBOUR, "parameters": {"top_k": 3}}, 2),
        ({"question": [QUESTIONS[2][0]] * 2, "context": HARBOUR, "parameters": {"top_k": 3}}, [2, 2]),
    ],
)
def test_each_form_of_the_body(client, route, body, expected):
    record = recorded("bert")
    wanted = [record[at] for at in expected] if isinstance(expected, list) else record[expected]
    assert_same_answers(client.post(route, json=body).json(), wanted)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({**APPLES, "question": " "}, "`question` cannot be empty"),
        ({**APPLES, "question": []}, "`question` cannot be empty"),
        ({**APPLES, "context": ""}, "`context` cannot be empty"),
        (
            [APPLES, {**APPLES, "context": "\u200b"}],
            "`context` has no text that the model can read (in question 2)",
        ),
        ({"question": "Who?"}, "`context` is required"),
        ({"inputs": {"context": "a"}}, "`inputs.question` is required"),
        ({"inputs": [APPLES, {"question": "a"}]}, "`inputs.1.context` is required"),
        ({**APPLES, "context": 5}, "`context` should be a valid string"),
        ({"questoin": "a", "context": "b"}, "did you mean `question`?"),
        ({**APPLES, "top_k": 2}, "put it under `parameters`"),
        ({"question": "a", "context": ["b", "c"]}, "1 question(s) and 2 context(s)"),
        ({"inputs": "Once upon a time"}, "answers questions and generates no text"),
        ({"messages": []}, "answers questions and generates no text"),
        ("text", "must be a JSON object"),
        ([], "from 1 to 4 questions"),
        ({**APPLES, "question": ["a"] * 5}, "from 1 to 4 questions"),
        ({**APPLES, "question": "a" * 4001}, "at most 4000 characters"),
        ({**APPLES, "context": "a " * 100_001}, "at most 200000 characters in one request, and has 200002"),
        ({"question": ["a"] * 4, "context": "a " * 25_001}, "counted once for each question"),
        ({**APPLES, "question": "a " * 400}, "leaves no room for the context"),
        ({"question": "a " * 300, "context": ALL}, "set `doc_stride` below 81"),
        (
            {"question": "a", "context": "a " * 2000, "parameters": {"doc_stride": 379}},
            "at most 1024 windows",
        ),
        ({**APPLES, "parameters": {"max_seq_len": 385}}, "at most 384"),
        ({**APPLES, "parameters": {"top_k": 0}}, "`parameters.top_k`"),
        ({**APPLES, "parameters": {"top_k": 101}}, "`parameters.top_k`"),
        ({**APPLES, "parameters": {"max_answer_len": 0}}, "`parameters.max_answer_len`"),
        ({**APPLES, "parameters": {"max_new_tokens": 5}}, "`max_new_tokens` is not supported"),
    ],
)
def test_a_refusal_names_its_cause(client, body, words):
    reply = client.post(
        "/invocations", content=json.dumps(body), headers={"content-type": "application/json"}
    )
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert words in reply.json()["error"]


def test_a_route_of_generation_says_what_to_send_instead(client):
    paths = {route.path for route in ROUTES} - {"/", "/invocations"}
    for reply in [client.get("/v1/models"), *(client.post(path, json={"inputs": "a"}) for path in paths)]:
        assert reply.status_code == 404
        assert "task is question answering" in reply.text


def test_health_info_docs_metrics_and_the_key(tiny_encoder):
    with front(tiny_encoder(), api_key="sesame") as client:
        assert [client.get(path).status_code for path in ("/ping", "/health", "/metrics")] == [200] * 3
        assert [client.get(path).status_code for path in ("/", "/info", "/docs")] == [401] * 3
        assert client.post("/invocations", json=APPLES).status_code == 401
        client.headers["authorization"] = "Bearer sesame"
        assert [client.get(path).status_code for path in ("/", "/docs")] == [200] * 2
        info = client.get("/info").json()
        assert (info["model_pipeline_tag"], info["max_input_tokens"]) == ("question-answering", 384)
        paths = client.get("/api-doc/openapi.json").json()["paths"]
        assert "requestBody" in paths["/invocations"]["post"] and "/generate" not in paths
        assert client.post("/invocations", json=APPLES).is_success
        wait_until(lambda: metric(client, "tgi_request_success") == 1)
        assert metric(client, "tgi_request_count") == 2
        assert metric(client, 'tgi_batch_inference_success{method="encode"}') == 1
        client.shard.stop(0).wait()
        wait_until(lambda: client.get("/ping").status_code == 503)
        lost = client.post("/invocations", json=APPLES, headers={"authorization": "Bearer sesame"})
        assert (lost.status_code, lost.json()["error_type"]) == (424, "encoder")


def test_waiting_requests_share_a_call_and_one_too_many_is_refused(tiny_encoder):
    with front(tiny_encoder(), max_concurrent_requests=4) as client, ThreadPoolExecutor(4) as pool:
        client.encoder.open.clear()
        replies = [pool.submit(client.post, "/", json=APPLES)]
        wait_until(lambda: client.encoder.batches)
        replies += [pool.submit(client.post, "/", json=APPLES) for _ in range(3)]
        wait_until(lambda: metric(client, "tgi_queue_size") == 3)
        assert client.post("/", json=APPLES).status_code == 429
        client.encoder.open.set()
        assert all(reply.result().is_success for reply in replies)
        assert client.encoder.batches == [1, 3]


def test_the_windows_of_a_client_that_hung_up_are_dropped(tiny_encoder):
    with front(tiny_encoder()) as client:
        client.encoder.open.clear()
        with start_request(client, "/", {**APPLES, "context": ALL * 5}):
            wait_until(lambda: metric(client, "tgi_queue_size") > 4)
        wait_until(lambda: metric(client, "tgi_queue_size") == 0)
        client.encoder.open.set()
        assert client.post("/", json=APPLES).is_success
        assert client.encoder.batches == [4, 1]


@pytest.mark.parametrize(("seconds", "status"), [(60, 200), (0, 503)])
def test_a_request_has_the_drain_to_finish_in(tiny_encoder, seconds, status):
    with front(tiny_encoder(), drain_seconds=seconds) as client, ThreadPoolExecutor(1) as pool:
        client.encoder.open.clear()
        reply = pool.submit(client.post, "/", json=APPLES)
        wait_until(lambda: client.encoder.batches)
        client.server.should_exit = True
        wait_until(lambda: not client.server.servers[0].is_serving())
        if seconds:
            client.encoder.open.set()
        assert reply.result().status_code == status


def test_scores_that_are_not_finite_are_never_an_answer(tiny_encoder):
    with front(tiny_encoder()) as client:
        client.encoder.encode = lambda windows: [
            np.full((w.shape[1], 2), np.nan, np.float32) for w in windows
        ]
        assert "not finite" in client.post("/", json=APPLES).json()["error"]


def test_a_short_request_overtakes_a_long_one(tiny_encoder):
    tokenizer, calls = tokenizer_of(tiny_encoder()), []
    long, short = (Passage(tokenizer, "a", context, 32, 0) for context in (ALL, "b"))

    async def encode(windows):
        calls.append(len(windows))
        await asyncio.sleep(0)
        return [window.T for window in windows]

    async def race():
        batcher = WindowBatcher(encode, 4)
        slow = asyncio.ensure_future(batcher.encode(map(long.window, range(len(long))), len(long)))
        of_short = await batcher.encode(iter([short.window(0)]), 1)
        return len(calls), await slow, of_short

    calls_for_short, of_long, of_short = asyncio.run(race())
    assert calls_for_short <= 3 < len(calls) / 2
    assert [each.T.tolist() for each in of_long] == [long.window(at).tolist() for at in range(len(long))]
    assert of_short[0].T.tolist() == short.window(0).tolist()


def test_the_shard_refuses_what_its_encoder_cannot_take_and_goes_on(tiny_encoder):
    with front(tiny_encoder()) as client:
        for windows, words in (
            ([], "at least one window"),
            ([np.zeros((2, 385), np.int32)], "from 1 to 384 tokens"),
            ([np.array([[10**6], [0]], np.int32)], "ids in a window must be"),
            ([np.array([[1], [9]], np.int32)], "types in a window must be from 0 to 1"),
        ):
            with pytest.raises(ShardError, match=words):
                client.channel.encode(windows)
        uneven = Schema(None)["EncodeRequest"](windows=[{"ids": [1, 2], "token_types": [0]}])
        with pytest.raises(RequestError, match="one token type for each id"):
            read_windows(uneven)
        with pytest.raises(ShardError, match="task is question-answering, and it generates no text"):
            client.channel.prefill(0, [Request(1, "a", 1)])
        assert client.post("/invocations", json=APPLES).is_success
