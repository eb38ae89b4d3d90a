"""Errors on Anthropic's routes have that API's shape and statuses, whatever the client."""

import http.client
import json

import pytest

from launcher import limits
from shard.text import Vocabulary
from tests.support.fronts import connect, events, request_bytes, running_front, start_request
from tests.support.shards import scripted_shard

MESSAGES = "/v1/messages"
BODY = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "temperature": 0, "stream": True}
KEY = "a-test-key"
INVALID = "invalid_request_error"


def error_of(reply):
    body = reply.json()
    assert body.keys() == {"type", "error", "request_id"} and body["type"] == "error"
    assert body["request_id"] == reply.headers["request-id"] == reply.headers["x-request-id"]
    return reply.status_code, body["error"]["type"], body["error"]["message"]


@pytest.fixture(scope="module")
def front(tiny_model):
    shard = scripted_shard(tiny_model(), "Hello", max_input_tokens=768, max_total_tokens=800)
    with (
        shard as socket_path,
        running_front(socket_path, tiny_model(), api_key=KEY, payload_limit=1000) as client,
    ):
        client.headers.update({"x-api-key": KEY, "content-type": "application/json"})
        yield client


def body_with(**fields):
    return {"json": {**BODY, **fields}}


@pytest.mark.parametrize(
    ("request_", "status", "kind", "words"),
    [
        ({"headers": {"x-api-key": "wrong"}}, 401, "authentication_error", "x-api-key"),
        ({"url": MESSAGES + "/batches"}, 404, "not_found_error", "/docs"),
        (
            {"url": "/v1" + MESSAGES, "headers": {"anthropic-version": "2023-06-01"}},
            404,
            "not_found_error",
            "/v1/v1",
        ),
        ({"method": "GET"}, 405, INVALID, "GET"),
        ({"content": "{"}, 400, INVALID, "JSON"),
        ({"headers": {"content-type": "text/plain"}}, 400, INVALID, "Content-Type"),
        (body_with(system="a" * 1000), 413, "request_too_large", "1000 bytes"),
        ({"url": MESSAGES + "/count_tokens", "json": {}}, 400, INVALID, "`messages` is required"),
        (body_with(stop_sequences=[*"abcde"]), 400, INVALID, "`stop_sequences` supports up to 4"),
        (body_with(tool_choice={"type": "any"}), 400, INVALID, "no `tools`"),
        # Only the shard finds this one, after the request has been queued.
        (
            body_with(output_config={"format": {"type": "json_schema", "schema": {"$ref": "#/a"}}}),
            400,
            INVALID,
            "#/a",
        ),
    ],
)
def test_a_refusal_has_its_own_status_even_for_a_stream(front, request_, status, kind, words):
    *given, message = error_of(front.request(**{"method": "POST", "url": MESSAGES, **request_}))
    assert given == [status, kind] and words in message


def test_a_full_queue_is_a_rate_limit(gated_front):
    client, backend = gated_front(slots=1, max_concurrent_requests=1)
    backend.hold()
    with start_request(client, MESSAGES, BODY):
        assert backend.waiting.wait(60)
        assert error_of(client.post(MESSAGES, json=BODY))[:2] == (429, "rate_limit_error")


def test_a_failure_in_the_shard_is_a_status_or_the_streams_last_event(gated_front, tiny_model):
    client, backend = gated_front()
    [backend.poison] = Vocabulary.load(tiny_model()).encode("~", False)
    body = {**BODY, "logit_bias": {str(backend.poison): 100}}  # so the second step fails
    assert error_of(client.post(MESSAGES, json={**body, "stream": False}))[:2] == (500, "api_error")
    stream = client.post(MESSAGES, json=body)
    *_, words, failure = events(stream)
    assert (words["delta"]["text"], failure["error"]["type"]) == ("~", "api_error")
    assert failure["request_id"] == stream.headers["request-id"] and "event: error\n" in stream.text


def test_a_body_that_never_comes_is_a_timeout(front, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    with connect(front) as connection:
        connection.sendall(
            request_bytes(MESSAGES, BODY).replace(b"Host", f"x-api-key: {KEY}\r\nHost".encode())[:-5]
        )
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        assert (reply.status, json.loads(reply.read())["error"]["type"]) == (408, "timeout_error")
