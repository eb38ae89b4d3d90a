"""/v1/responses, checked against the types of OpenAI's SDK."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.fronts import events
from tests.support.http_cases import CITY, WEATHER

RESPONSES = "/v1/responses"
TOOL = {"type": "function", **WEATHER["function"], "strict": True}
CALL = '{"name": "weather", "parameters": {"city": "Rome"}}'
EVENT = TypeAdapter(ResponseStreamEvent)


def respond(client, **fields):
    """The response, after checking that a stream's events add up to the same."""
    body = {"input": "Where?", "temperature": 0, **fields}
    plain = Response.model_validate(client.post(RESPONSES, json=body).json())
    stream = client.post(RESPONSES, json={**body, "stream": True})
    told = [EVENT.validate_python(each) for each in events(stream)]
    assert [line[7:] for line in stream.text.splitlines() if line.startswith("event: ")] == [
        e.type for e in told
    ]
    assert [each.sequence_number for each in told] == list(range(len(told)))
    assert (told[0].type, told[-1].type) == ("response.created", f"response.{plain.status}")
    streamed = told[-1].response.output
    assert [each.item for each in told if each.type == "response.output_item.done"] == streamed
    for item, twin in zip(streamed, plain.output, strict=True):
        deltas = "".join(
            each.delta for each in told if each.type.endswith(".delta") and each.item_id == item.id
        )
        assert deltas == text_of(item) == text_of(twin)
    return plain


def text_of(item):
    return item.arguments if item.type == "function_call" else item.content[0].text


def test_words_with_usage_and_logprobs(scripted_front):
    client = scripted_front("qqq")
    whole = respond(client, include=["message.output_text.logprobs"])
    assert (whole.output_text, whole.status, whole.usage.output_tokens) == ("qqq", "completed", 4)
    assert len(whole.output[0].content[0].logprobs) == 4
    cut = respond(client, max_output_tokens=2)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == (
        "qq",
        "incomplete",
        "max_output_tokens",
    )


def test_thinking_words_and_calls_are_items_that_can_be_sent_back(scripted_front):
    prompts = []
    script = f"<think>Hm</think>Wait [{CALL}, {CALL}]"
    client = scripted_front(lambda prompt: prompts.append(prompt) or script, reasoning=True)
    first = respond(client, tools=[TOOL])
    assert [(each.type, text_of(each)) for each in first.output] == [
        ("reasoning", "Hm"),
        ("message", "Wait"),
        *[("function_call", '{"city": "Rome"}')] * 2,
    ]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": "Sun"}
        for each in first.output[2:]
    ]
    question = {"role": "user", "content": [{"type": "input_text", "text": "Where?"}]}
    respond(
        client,
        instructions="Be brief.",
        input=[question, *(each.model_dump() for each in first.output), *results],
    )
    result = "Result of the weather tool: Sun"
    assert prompts[-1] == (
        f"<s>system: Be brief.<|eot|>user: Where?<|eot|>assistant: Wait\n[{CALL}, {CALL}]<|eot|>"
        f"user: {result}\n\n{result}<|eot|>assistant:"
    )


def test_a_format_and_a_named_tool_bind_a_random_model(gated_front):
    client, _ = gated_front()
    typed = respond(
        client, text={"format": {"type": "json_schema", "name": "city", "strict": True, "schema": CITY}}
    )
    [call] = respond(client, tools=[TOOL], tool_choice={"type": "function", "name": "weather"}).output
    assert {json.loads(each)["city"] for each in (typed.output_text, call.arguments)} <= {"Paris", "Rome"}


def test_a_failure_in_a_stream_is_its_last_event(gated_front):
    client, _ = gated_front()
    body = {
        "input": "Hi",
        "stream": True,
        "text": {"format": {"type": "json_schema", "schema": {"type": "bird"}}},
    }
    last = events(client.post(RESPONSES, json=body))[-1]
    assert last["type"] == "response.failed" and "grammar" in last["response"]["error"]["message"]


def test_what_cannot_be_honoured_is_refused_by_name(scripted_front):
    client = scripted_front("q")
    for fields, words in [
        ({"previous_response_id": "resp_1"}, "`previous_response_id` is not supported: this server keeps no"),
        ({"store": True}, "`store`"),
        ({"tools": [{"type": "web_search"}]}, "`web_search` tool is not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "`input.0` must be a message"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "`input_image` content"),
        ({"input": [{"role": "user", "content": "a"}] * 10_001}, "at most 10000 items"),
        ({"model": "m" * 1025}, "`model` should have at most 1024"),
        ({"max_output_tokens": 5000, "stream": True}, "must be <= 1536"),
    ]:
        reply = client.post(RESPONSES, json={"input": "Hi", **fields})
        assert reply.status_code == 422 and words in reply.json()["error"]
