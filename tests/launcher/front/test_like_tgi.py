"""One table of requests, put to the built-in front and, where it is present, to TGI's own router."""

import json

import pytest

from tests.support.fronts import events, http_client, running_front
from tests.support.http_cases import (
    CASES,
    CHATS,
    COMPLETIONS,
    LETTERS,
    PROMPT,
    WEATHER,
    chat,
    complete,
    generate,
)
from tests.support.http_shapes import matches
from tests.support.peers import ROUTER_V3, peer
from tests.support.servers import serving
from tests.support.shards import running_shard

OWN_VALUES = {"created", "model", "system_fingerprint", "owned_by"}


@pytest.fixture(scope="module")
def front(tiny_model):
    shard = running_shard(tiny_model(), max_input_tokens=64, max_total_tokens=128)
    with shard as socket_path, running_front(socket_path, tiny_model()) as client:
        yield client


@pytest.fixture(scope="module")
def router(tiny_model):
    flags = [
        "--router",
        peer(ROUTER_V3),
        "--model-id",
        tiny_model(),
        "--backend",
        "cpu",
        "--dtype",
        "float32",
    ]
    limits = ["--max-batch-size", 4, "--max-input-tokens", 64, "--max-total-tokens", 128]
    with serving(*flags, *limits) as server, http_client(server.url) as client:
        yield client


def send(client, path, body):
    if body is None:
        return client.get(path)
    content = body if isinstance(body, bytes) else json.dumps(body)
    return client.post(path, content=content, headers={"content-type": "application/json"})


def content_of(response):
    return events(response) if response.headers["content-type"] == "text/event-stream" else response.json()


def checked(client, case):
    response = send(client, case.path, case.body)
    assert response.status_code == case.status, response.text
    assert case.shape is None or matches(content_of(response), case.shape), response.text
    return response


def comparable(value, key=None):
    """Without what names a server or a moment, with choices in order, and with room for rounding."""
    if key == "delta":  # the router repeats the role in each
        return value["content"]
    if isinstance(value, dict):
        return {name: comparable(item, name) for name, item in value.items() if name not in OWN_VALUES}
    if isinstance(value, list):
        items = sorted(value, key=lambda choice: choice["index"]) if key == "choices" else value
        return [comparable(item) for item in items]
    if key == "id" and isinstance(value, str):
        return ""
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


@pytest.mark.parametrize("name", CASES)
def test_the_front_gives_tgis_status_and_shape(front, name):
    response = checked(front, CASES[name])
    if response.is_error:
        assert matches(response.json(), {"error": str, "error_type": str})


@pytest.mark.parametrize("name", CASES)
def test_the_router_gives_the_same_answer(front, router, name):
    case = CASES[name]
    theirs, ours = checked(router, case), checked(front, case)
    assert {header for header in theirs.headers if header.startswith("x-")} <= set(ours.headers)
    if case.shape is not None and case.same_values:
        assert comparable(content_of(ours)) == comparable(content_of(theirs))
        for header in ("x-prompt-tokens", "x-generated-tokens", "x-compute-characters"):
            assert ours.headers.get(header) == theirs.headers.get(header)


def test_info_has_all_of_the_routers_keys_and_its_limits(front, router):
    ours, theirs = front.get("/info").json(), router.get("/info").json()
    assert theirs.keys() <= ours.keys()
    assert all(ours[key] == theirs[key] for key in theirs if key.startswith("max_"))


def test_every_metric_has_a_namesake_of_the_same_type_in_the_router(front, router):
    def declared(client):
        client.post("/generate", json=generate())
        client.post("/generate", json=generate(""))
        return {line for line in client.get("/metrics").text.splitlines() if line.startswith("# TYPE")}

    assert declared(front) - declared(router) <= {"# TYPE tgi_batch_inference_failure counter"}


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}

# The path, the body, the router's status, the front's, and words of the front's reply.
DIFFERENCES = {
    "unknown key": ("/generate", generate(temprature=0.5), 200, 422, "did you mean `temperature`"),
    "misplaced key": ("/generate", {"inputs": PROMPT, "top_k": 1}, 200, 422, "inside `parameters`"),
    "stream on /generate": ("/generate", {**generate(), "stream": True}, 200, 422, "use /generate_stream"),
    "best of none": ("/generate", generate(best_of=0), 200, 422, "`best_of` must be > 0"),
    "best of greedy twins": ("/generate", generate(best_of=2, temperature=1), 200, 422, "must use sampling"),
    "empty stop": ("/generate", generate(stop=[""]), 200, 422, "empty string"),
    "null flag": ("/generate", generate(details=None), 422, 200, "generated_text"),
    "adapter": ("/generate", generate(adapter_id="mine"), 424, 422, "`adapter_id` is not supported"),
    "broken regex": ("/generate", generate(grammar={**LETTERS, "value": "(a"}), 424, 422, "grammar"),
    "schema of a number": (
        "/generate",
        generate(grammar={"type": "json", "value": {"const": 7}}),
        422,
        200,
        "7",
    ),
    "image": (CHATS, chat(IMAGE), 200, 422, "`image_url` content is not supported"),
    "two choices": (CHATS, chat(n=2), 200, 422, "`n` is not supported"),
    "presence penalty": (CHATS, chat(presence_penalty=0.5), 200, 422, "use `frequency_penalty`"),
    "logit bias": (CHATS, chat(logit_bias=[1.0]), 200, 422, "`logit_bias` is not supported"),
    "top_p of one": (CHATS, chat(top_p=1, temperature=1), 422, 200, "choices"),
    "stop as a string": (CHATS, chat(stop="zz"), 422, 200, "choices"),
    "OpenAI's JSON mode": (CHATS, chat(response_format={"type": "json_object"}), 422, 200, '"content":"{'),
    "format beside unused tools": (
        CHATS,
        chat(response_format=LETTERS, tools=[WEATHER], tool_choice="none"),
        422,
        200,
        "qwxz",
    ),
    "echo": (COMPLETIONS, complete(echo=True), 200, 422, "`echo` is not supported"),
    "completion names a model": (COMPLETIONS, complete(model="gpt-4o"), 424, 200, "choices"),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_the_front_differs_on_purpose(front, name):
    path, body, _, status, words = DIFFERENCES[name]
    response = send(front, path, body)
    assert response.status_code == status
    assert words in response.text


@pytest.mark.parametrize("name", DIFFERENCES)
def test_the_router_does_differ(router, name):
    path, body, status, _, _ = DIFFERENCES[name]
    assert send(router, path, body).status_code == status
