"""The `anthropic` package, unmodified, against a front on a loopback port."""

import re
from functools import lru_cache
from typing import Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel

from tests.support.fronts import MODEL_ID, events
from tests.support.http_cases import CITY
from tests.support.tool_templates import HERMES, templated_front

anthropic = pytest.importorskip("anthropic")

KEY = "a-test-key"
TEMPLATE = HERMES.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
WEATHER = {"name": "weather", "input_schema": CITY}
THINKING = {"type": "enabled", "budget_tokens": 1024}
ROME, PARIS = ({"type": "tool_use", "name": "weather", "input": {"city": each}} for each in ("Rome", "Paris"))


def call(city):
    return f'\n<tool_call>\n{{"name": "weather", "arguments": {{"city": {city}}}}}\n</tool_call>'


TWO_CALLS = "Let me see." + call('"Rome"') + call('"Paris"')
SCRIPTS = {
    "words": "On the Seine\u2028🗼 END of it",
    "calls": TWO_CALLS,
    "thought": "<think>Hm, ø</think>Yes",
    "loop": "<think>Ask first.</think>" + TWO_CALLS,
    "elsewhere": call('"Oslo"'),
    "infinite": "So." + call("1e999"),
    "json": '{"city": "Oslo"}',
    "endless": "q" * 400,
}


@lru_cache
def script(prompt):
    if "<tool>" in prompt:
        has_all = re.search(
            "Ask first.Let me see.*<tool>Sun in Rome.*<tool>Error: .*Paris", prompt, re.DOTALL
        )
        return "Only Rome is known." if has_all else prompt
    return " sunny" if prompt.endswith("<assistant>It is") else SCRIPTS[re.search(r"<user>(\w+)", prompt)[1]]


@pytest.fixture(scope="module")
def front(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("anthropic")
    with templated_front(tiny_model(), folder, TEMPLATE, script, api_key=KEY, reasoning=True) as client:
        client.headers["x-api-key"] = KEY
        yield client


@pytest.fixture(scope="module")
def claude(front):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=str(front.base_url), api_key=KEY, http_client=http, max_retries=0, timeout=60
    ) as client:
        yield client


def asking(question, *more, **fields):
    messages = [{"role": "user", "content": question}, *more]
    return {"model": "claude-any", "max_tokens": 300, "messages": messages, **fields}


def blocks(message):
    return [block.model_dump(exclude_none=True, exclude={"id", "signature"}) for block in message.content]


def answer(claude, *given, **fields):
    """The plain reply, after checking that the stream adds up to the same."""
    body = asking(*given, **fields, extra_body={"temperature": 0})
    plain = claude.messages.create(**body)
    with claude.messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    anthropic.types.Message.model_validate(plain.to_dict())
    assert blocks(streamed) == blocks(plain)
    assert streamed.model_dump(exclude={"id", "content"}) == plain.model_dump(exclude={"id", "content"})
    return plain


def text(words):
    return {"type": "text", "text": words}


def count(claude, question, **fields):
    body = asking(question, **fields)
    del body["max_tokens"]
    return claude.messages.count_tokens(**body).input_tokens


def test_words_end_by_themselves_or_at_a_stop_sequence(claude):
    whole = answer(claude, "words", max_tokens=32000)
    assert (blocks(whole), whole.stop_reason, whole.model) == ([text(SCRIPTS["words"])], "end_turn", MODEL_ID)
    cut = answer(claude, "words", stop_sequences=["none", " END"])
    assert blocks(cut) == [text("On the Seine\u2028🗼")]
    assert (cut.stop_reason, cut.stop_sequence, whole.stop_sequence) == ("stop_sequence", " END", None)


def test_a_prefill_is_continued(claude):
    assert blocks(answer(claude, "words", {"role": "assistant", "content": "It is"})) == [text(" sunny")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_tool_runner_finishes_a_loop_with_its_thinking(claude, stream, display):
    asked = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        asked.append(city)
        return {"Rome": "Sun in Rome"}[city]

    body = asking("loop", tools=[weather], thinking={**THINKING, "display": display}, stream=stream)
    last = claude.beta.messages.tool_runner(**body, max_iterations=3).until_done()
    assert (asked, last.stop_reason) == (["Rome", "Paris"], "end_turn")
    assert blocks(last) == [text("Only Rome is known.")]


@pytest.mark.parametrize(
    ("choice", "content"),
    [
        ({"type": "auto"}, [text("Let me see."), ROME, PARIS]),
        ({"type": "auto", "disable_parallel_tool_use": True}, [text("Let me see."), ROME]),
        ({"type": "none"}, [text(TWO_CALLS)]),
    ],
)
def test_the_model_may_make_several_calls_one_or_none(claude, choice, content):
    message = answer(claude, "calls", tools=[WEATHER], tool_choice=choice)
    ids = {block.id for block in message.content[1:]}
    assert (blocks(message), message.stop_reason) == (content, "tool_use" if ids else "end_turn")
    assert len(ids) == len(content) - 1 and all(re.fullmatch(r"toolu_\w+", each) for each in ids)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{**WEATHER, "strict": True}]},
        {"tools": [WEATHER], "tool_choice": {"type": "any"}},
        {
            "tools": [{**WEATHER, "name": "other"}, WEATHER],
            "tool_choice": {"type": "tool", "name": "weather"},
        },
    ],
)
def test_a_strict_or_forced_call_fits_its_schema(claude, fields):
    assert answer(claude, "elsewhere", tools=[WEATHER]).content[0].input == {"city": "Oslo"}
    message = answer(claude, "elsewhere", **fields)
    assert message.stop_reason == "tool_use" and blocks(message)[0] in (ROME, PARIS)


def test_a_cut_call_never_reaches_the_client(claude):
    length = answer(claude, "calls", tools=[WEATHER]).usage.output_tokens
    most = length - len('s"}}\n</tool_call>')
    cut = answer(claude, "calls", tools=[WEATHER], max_tokens=most)
    assert blocks(cut) == [text("Let me see."), ROME]
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", most)


@pytest.mark.parametrize(
    ("fields", "thoughts"),
    [
        ({"thinking": THINKING}, ["Hm, ø"]),
        ({}, ["Hm, ø"]),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, [""]),
        ({"thinking": {"type": "disabled"}}, []),
    ],
)
def test_thinking_is_shown_hidden_or_left_out(claude, fields, thoughts):
    message = answer(claude, "thought", **fields)
    assert blocks(message) == [*({"type": "thinking", "thinking": each} for each in thoughts), text("Yes")]
    assert all(block.signature for block in message.content[:-1])
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens


class City(BaseModel):
    city: Literal["Paris", "Rome"]


def test_an_output_format_binds_the_reply(claude, front):
    body = asking("json", extra_body={"temperature": 0})
    city = claude.messages.parse(**body, output_format=City).parsed_output
    older = asking("json", output_format={"type": "json_schema", "schema": CITY}, temperature=0)
    [block] = front.post("/v1/messages", json=older).json()["content"]
    assert City.model_validate_json(block["text"]) == city


def test_the_stop_reason_tells_a_full_context_from_max_tokens(claude):
    question = "endless " + "q" * 1450
    room = 1800 - count(claude, question)
    for most, reason in [(room, "max_tokens"), (room + 1, "model_context_window_exceeded")]:
        message = claude.messages.create(**asking(question, max_tokens=most))
        assert (message.stop_reason, message.usage.output_tokens) == (reason, room)


def test_no_tokens_may_be_asked_for(claude):
    message = answer(claude, "words", max_tokens=0)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)


def test_the_count_is_that_of_the_request(claude, front):
    fields = {"system": "Be brief.", "tools": [WEATHER], "thinking": THINKING}
    tokens = answer(claude, "words", **fields).usage.input_tokens
    assert count(claude, "words", **fields) == tokens > count(claude, "words")
    same_body = front.post("/v1/messages/count_tokens?beta=true", json=asking("words", **fields))
    assert same_body.json() == {"input_tokens": tokens}


@pytest.mark.parametrize("length", [1600, 150_000])
def test_a_prompt_that_is_too_long_is_counted_and_refused_in_anthropics_words(claude, length):
    tokens = count(claude, "q" * length)
    assert tokens == count(claude, "q") + length - 1
    with pytest.raises(anthropic.BadRequestError) as refusal:
        claude.messages.create(**asking("q" * length), stream=True)
    assert refusal.value.body["error"]["message"] == f"prompt is too long: {tokens} tokens > 1500 maximum"


def test_reused_tokens_are_counted_apart_from_the_first_event_on(reusing_front):
    front, _ = reusing_front()
    body = asking("q" * 200, max_tokens=2)
    first = front.post("/v1/messages", json=body).json()["usage"]
    start, *_, end, _ = events(front.post("/v1/messages", json={**body, "stream": True}))
    assert first["cache_read_input_tokens"] == 0
    for usage in (start["message"]["usage"], end["usage"]):
        assert usage["cache_read_input_tokens"] > 100
        assert sum(usage[key] for key in usage if key.endswith("input_tokens")) == first["input_tokens"]


def test_the_models_are_listed_and_described(claude):
    [model] = claude.models.list()
    anthropic.types.ModelInfo.model_validate(model.to_dict())
    assert (model.id, model.max_input_tokens) == (MODEL_ID, 1500)
    assert claude.models.retrieve(MODEL_ID) == model
    with pytest.raises(anthropic.NotFoundError) as refusal:
        claude.models.retrieve("other")
    assert refusal.value.body["error"]["type"] == "not_found_error"
    assert refusal.value.request_id == refusal.value.body["request_id"]


def test_a_call_that_no_reply_could_hold_is_an_error_also_in_mid_stream(claude):
    body = asking("infinite", tools=[WEATHER])
    with pytest.raises(anthropic.InternalServerError, match="call of weather cannot be read"):
        claude.messages.create(**body)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(claude.messages.create(**body, stream=True))


def test_a_stream_has_anthropics_events_as_the_published_schemas_describe_them(front):
    document = front.get("/api-doc/openapi.json").json()
    operation, body = document["paths"]["/v1/messages"]["post"], asking("loop", tools=[WEATHER])

    def fits(value, place, media_type="application/json"):
        schema = {**place["content"][media_type]["schema"], "components": document["components"]}
        return Draft202012Validator(schema).is_valid(value)

    stream, replies = front.post("/v1/messages", json={**body, "stream": True}), operation["responses"]
    names = re.findall("^event: (.*)", stream.text, re.MULTILINE)
    block = "content_block_start (content_block_delta )+content_block_stop "
    assert re.fullmatch(f"message_start ({block}){{4}}message_delta message_stop", " ".join(names))
    assert names == [each["type"] for each in events(stream)]
    assert all(fits(each, replies["200"], "text/event-stream") for each in events(stream))
    assert fits(body, operation["requestBody"]) and not fits({}, operation["requestBody"])
    assert fits(front.post("/v1/messages", json=body).json(), replies["200"])
    assert fits(front.post("/v1/messages", json={}).json(), replies["400"]) and "422" not in replies
