"""No stream leaves a client with the start of a call, which some would mend and run."""

import asyncio
import json

import pytest

from launcher.front.core import request_lifetime
from launcher.front.core.reply_writer import Reply
from tests.support.fronts import events
from tests.support.http_cases import CHATS, WEATHER, chat
from tests.support.responses import EVENT, RESPONSES, served_model, tagged

REPLY = "So." + tagged("weather", city="Rome") + "\n" + tagged("weather", city="q" * 400)
FUNCTION = {"type": "function", **WEATHER["function"]}
LONG = "q" * 1200  # of the 1,800 tokens, it leaves too few for the second call
COUNTED = {"tools": [WEATHER], "stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    with served_model(tiny_model(), tmp_path_factory.mktemp("served")) as model:
        yield model


def arguments(chunks):
    calls = [call for each in chunks for call in each["choices"][0]["delta"].get("tool_calls", ())]
    return [(call["index"], call["function"]["arguments"]) for call in calls]


def test_under_a_limit_a_chat_streams_only_whole_calls_and_every_logprob(model):
    model.reply, body = REPLY, chat(max_tokens=200, logprobs=True, **COUNTED)
    *chunks, counts, _ = events(model.client.post(CHATS, json=body))
    indices, texts = zip(*arguments(chunks), strict=True)
    assert (set(indices), "".join(texts)) == ({0}, '{"city": "Rome"}')
    assert (chunks[-1]["choices"][0]["finish_reason"], counts["usage"]["completion_tokens"]) == (
        "length",
        200,
    )
    [plain] = model.client.post(CHATS, json={**body, "stream": False}).json()["choices"]
    scored = [token for each in chunks for token in each["choices"][0]["logprobs"]["content"]]
    assert len(scored) == 200 and scored == plain["logprobs"]["content"]


def test_under_a_limit_a_response_announces_only_whole_calls(model):
    model.reply = REPLY
    body = {"input": "Hi", "temperature": 0, "tools": [FUNCTION], "max_output_tokens": 200, "top_logprobs": 1}
    told = events(model.client.post(RESPONSES, json={**body, "stream": True}))
    added = [each["item"]["type"] for each in told if each["type"] == "response.output_item.added"]
    assert (added, told[-1]["type"]) == (["message", "function_call"], "response.incomplete")


@pytest.mark.parametrize(
    ("text", "fields", "words"),
    [(LONG, {}, "the context ran out"), ("Hi", {"stop": "[TOOL_CALLS]"}, "a stop ended the reply")],
    ids=["context", "stop"],
)
def test_a_chat_that_has_streamed_the_start_of_a_cut_call_ends_in_an_error(model, text, fields, words):
    model.reply = REPLY.replace("qq", "q[TOOL_CALLS]", len(fields))
    body = chat({"role": "user", "content": text}, max_tokens=None, **fields, **COUNTED)
    *chunks, counts, failure, _ = events(model.client.post(CHATS, json=body))
    assert (arguments(chunks)[-1][0], chunks[-1]["choices"][0]["finish_reason"]) == (1, "length")
    assert words in failure["error"]["message"]
    plain = model.client.post(CHATS, json={**body, "stream": False}).json()
    assert plain["choices"][0]["finish_reason"] == "length"
    assert plain["usage"]["total_tokens"] == counts["usage"]["total_tokens"]


def test_such_a_response_fails_unless_the_call_was_never_announced(model):
    def last(**fields):
        return EVENT.validate_python(
            events(model.client.post(RESPONSES, json={**body, **fields}))[-1]
        ).response

    model.reply = REPLY
    body = {"input": LONG, "temperature": 0, "tools": [FUNCTION], "stream": True}
    failed = last()
    assert (failed.status, failed.usage.total_tokens, len(failed.output)) == ("failed", 1800, 2)
    assert "the context ran out" in failed.error.message
    codex = events(model.client.post(RESPONSES, json={**body, "client_metadata": {"x-codex-id": "0"}}))
    assert codex[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert model.client.post(RESPONSES, json={**body, "stream": False}).json()["status"] == "incomplete"
    model.reply = tagged("shell", commands=["q" * 900])
    assert last(input="q" * 800, tools=[{"type": "shell"}]).status == "incomplete"


@pytest.mark.parametrize(
    ("path", "body", "says_nothing"),
    [
        (CHATS, chat(), lambda event: event["choices"][0]["delta"] == {"role": "assistant", "content": ""}),
        (
            RESPONSES,
            {"input": "Hi"},
            lambda event: event["sequence_number"] == 2 and not event["response"]["output"],
        ),
    ],
    ids=["chat", "response"],
)
def test_a_silent_stream_begins_anyway_and_then_has_events(
    gated_front, monkeypatch, path, body, says_nothing
):
    monkeypatch.setattr(request_lifetime, "KEEP_ALIVE_SECONDS", 0.01)
    client, backend = gated_front()
    backend.hold()
    with client.stream("POST", path, json={**body, "stream": True}) as reply:
        lines = reply.iter_lines()
        assert reply.status_code == 200 and ":" in lines
        data = next(line for line in lines if line.startswith("data: "))
        assert says_nothing(json.loads(data.removeprefix("data: ")))


def test_a_stream_that_writes_no_events_counts_as_silent():
    async def send(message):
        written.append(message.get("body", b""))

    async def hold_a_call():
        reply = Reply({}, send)
        reply.plan_stream({})
        await reply.events([])
        await reply.keep_alive()

    written = []
    asyncio.run(hold_a_call())
    assert b"".join(written) == b":\n\n"
