"""The HTTP layer: keys, bodies, CORS, logs, metrics and the API's description."""

import json

import pytest
from jsonschema import Draft202012Validator

from launcher.front.core import request_lifetime
from launcher.front.core.service import Service
from launcher.front.routes import ROUTES
from tests.support.fronts import MODEL_ID, events, metric, running_front, start_request
from tests.support.http_cases import CHATS, GENERATING, LETTERS, OPENAI_STYLE, WEATHER, chat, generate
from tests.support.shards import scripted_shard

JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def front(tiny_model):
    shard = scripted_shard(tiny_model(), "Confidential", max_input_tokens=768, max_total_tokens=1024)
    with shard as socket_path, running_front(socket_path, tiny_model()) as client:
        yield client


def test_the_key_must_be_exact(scripted_front):
    client = scripted_front("Hello", api_key="Sésame")

    def status(path, value):
        return client.post(path, json=generate(), headers={"authorization": value.encode()}).status_code

    assert {client.post(route.path, json=generate()).status_code for route in ROUTES} == {401}
    assert {
        status("/generate", each) for each in ("Bearer sésame", "Bearer Sés", "Basic Sésame", "Sésame")
    } == {401}
    assert status("/generate", "Bearer Sésame") == status("/generate", "bearer Sésame") == 200
    paths = client.get("/api-doc/openapi.json", headers={"authorization": "Bearer Sésame".encode()}).json()[
        "paths"
    ]
    assert paths["/generate"]["post"]["security"] and paths["/info"]["get"]["security"]
    assert "security" not in paths["/health"]["get"]


@pytest.mark.parametrize("chunked", [False, True])
def test_the_payload_limit_is_exact(scripted_front, chunked):
    client = scripted_front("Hello", payload_limit=100)

    def post(size):
        body = json.dumps(generate()).encode().ljust(size)
        return client.post(
            "/generate", content=iter([body[:60], body[60:]]) if chunked else body, headers=JSON
        )

    assert [post(size).status_code for size in (101, 100)] == [413, 200]
    assert "limit of 100 bytes" in post(300_000).json()["error"]


@pytest.mark.parametrize(
    ("content_type", "status"),
    [("application/x-www-form-urlencoded", 415), ("Application/JSON; charset=utf-8", 200)],
)
def test_the_body_must_be_declared_as_json(front, content_type, status):
    reply = front.post("/generate", content=json.dumps(generate()), headers={"content-type": content_type})
    assert reply.status_code == status


def message(content):
    return chat({"role": "user", "content": content})


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/generate", {"input": "Hi"}, "`input` is not supported: the prompt goes in `inputs`"),
        ("/invocations", {"input": "Hi"}, "the prompt goes in `inputs`"),
        ("/invocations", ["Hi"], "the body must be a JSON object"),
        ("/generate", {}, "`inputs` is required"),
        ("/generate", {"inputs": None}, "`inputs` is required"),
        ("/generate", {"inputs": ["Hi"]}, "`inputs` should be a valid string"),
        ("/generate", {"inputs": "Hi", "parameters": 3}, "`parameters` should be an object"),
        ("/generate", generate(max_length=9), "use `max_new_tokens` (in `parameters`)"),
        ("/generate", generate(top_k=True), "`parameters.top_k` should be a valid integer"),
        ("/generate", generate(stop=["a", None]), "`parameters.stop.1` should be a valid string"),
        ("/generate", generate(temperature=1e39), "`temperature` must fit in a 32-bit float"),
        ("/generate", generate(grammar={"type": "regex", "value": ""}), "must be a regular expression"),
        ("/generate", generate(grammar={"type": "json"}), "`value` must be a JSON schema"),
        (CHATS, chat(response_format={"type": "json_schema", "json_schema": {}}), "`json_schema.schema`"),
        (CHATS, {"messages": []}, "`messages` should have at least 1 item"),
        (CHATS, message(None), "needs `content` or `tool_calls` (in `messages.0`)"),
        (CHATS, message([{"type": "text"}]), "`messages.0.content.0.text` is required"),
        (CHATS, chat(max_completion_tokens=7), "disagree"),
        (CHATS, chat(presence_penalty=-3), "`presence_penalty` should be greater than or equal to -2"),
        (CHATS, chat(tools=[{"type": "function", "function": {}}]), "`tools.0.function.name` is required"),
        (
            CHATS,
            chat(tools=[WEATHER], tool_choice={"type": "function"}),
            "`tool_choice.function` is required",
        ),
    ],
)
def test_a_mistake_in_the_body_is_named(front, path, body, words):
    reply = front.post(path, json=body)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert words in reply.json()["error"]


def test_the_settings_limit_requests_and_show_in_info(scripted_front):
    limits = {"max_best_of": 1, "max_stop_sequences": 1, "max_top_n_tokens": 1, "max_client_batch_size": 1}
    client = scripted_front("Hello", disable_grammar_support=True, model_sha="abc", **limits)
    for path, body, words in [
        ("/generate", generate(best_of=2, do_sample=True), "not allowed"),
        ("/generate", generate(stop=["a", "b"]), "up to 1 stop"),
        ("/generate", generate(top_n_tokens=2), "<= 1"),
        ("/v1/completions", {"prompt": ["a", "b"]}, "batch size of 1"),
        ("/generate", generate(grammar=LETTERS), "grammar is not supported"),
        (CHATS, chat(tools=[WEATHER]), "grammar is not supported"),
    ]:
        assert words in client.post(path, json=body).json()["error"]
    expected = {"model_id": MODEL_ID, "model_sha": "abc", "max_best_of": 1, "max_total_tokens": 1536}
    assert expected.items() <= client.get("/info").json().items()


def test_a_stream_is_open_to_the_listed_origins(scripted_front):
    def allowed(client, origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        preflight = client.options("/generate", headers={"origin": origin, **asking})
        reply = client.post("/generate_stream", json=generate(), headers={"origin": origin})
        return preflight.status_code, reply.headers.get("access-control-allow-origin")

    limited = scripted_front("Hello", cors_allow_origin=("https://app.example",))
    assert allowed(scripted_front("Hello", cors_allow_origin=("*",)), "https://other.example") == (200, "*")
    assert allowed(limited, "https://app.example") == (200, "https://app.example")
    assert allowed(limited, "https://other.example") == (400, None)


def test_a_silent_stream_is_kept_alive(gated_front, monkeypatch):
    monkeypatch.setattr(request_lifetime, "KEEP_ALIVE_SECONDS", 0.01)
    client, backend = gated_front()
    backend.hold()
    with (
        start_request(client, "/generate_stream", generate()) as connection,
        connection.makefile("rb") as lines,
    ):
        assert b":\n" in lines


def test_prompts_and_outputs_stay_out_of_the_log(front, logs, monkeypatch):
    assert (
        front.post("/generate", json=generate("Secret", max_new_tokens=20)).json()["generated_text"]
        == "Confidential"
    )
    assert "Secret" in front.post("/generate", json={"Secret": "Secret"}).text

    def broken(service, prompts, *rest):
        raise ValueError(prompts)

    monkeypatch.setattr(Service, "start", broken)
    assert front.post("/generate", json=generate("Secret")).status_code == 500
    assert (
        events(front.post("/generate_stream", json=generate("Secret")))[0]["error_type"]
        == "incomplete_generation"
    )
    text = "\n".join(logs)
    assert all(words in text for words in ("Generated", "failed with 422", "unexpected ValueError"))
    assert "Secret" not in text and "Confidential" not in text


def test_metrics_count_requests_tokens_and_steps(gated_front):
    client, _ = gated_front()
    client.post("/generate", json=generate("qq"))
    client.post("/generate_stream", json=generate("qq"))
    client.post("/generate", json=generate(""))
    client.post("/tokenize", json=generate())
    expected = {
        "tgi_request_count": 3,
        "tgi_request_success": 2,
        'tgi_request_failure{err="validation"}': 1,
        "tgi_request_input_length_sum": 6,
        "tgi_request_generated_tokens_sum": 12,
        "tgi_request_duration_count": 2,
        'tgi_batch_inference_count{method="prefill"}': 2,
        'tgi_batch_inference_success{method="decode"}': 10,
        "tgi_batch_current_size": 0,
    }
    assert {series: metric(client, series) for series in expected} == expected


@pytest.mark.slow
def test_the_published_schemas_describe_real_requests_and_replies(front):
    document = front.get("/api-doc/openapi.json").json()

    def fits(value, content, media_type="application/json"):
        schema = {**content["content"][media_type]["schema"], "components": document["components"]}
        return Draft202012Validator(schema).is_valid(value)

    call = chat(tools=[WEATHER], tool_choice="required", max_tokens=None)
    requests = [
        (case.path, case.body) for case in [*GENERATING.values(), *OPENAI_STYLE.values()] if case.body
    ]
    for path, body in [*requests, ("/invocations", call), (CHATS, {**call, "stream": True})]:
        operation, reply = document["paths"][path]["post"], front.post(path, json=body)
        media_type = reply.headers["content-type"]
        values = events(reply) if media_type == "text/event-stream" else [reply.json()]
        answer = operation["responses"]["200"]
        assert fits(body, operation["requestBody"]), body
        assert all(fits(value, answer, media_type) for value in values if value != "[DONE]"), reply.text
        assert not fits({}, operation["requestBody"]) and not fits({}, answer, media_type)
