"""/v1/responses, checked against the types of OpenAI's SDK."""

import json

import pytest

from tests.support.fronts import events
from tests.support.http_cases import CITY, WEATHER
from tests.support.responses import EVENT, RESPONSES, respond, sdk_of, served_model, tagged, text_of, user

TOOL = {"type": "function", **WEATHER["function"], "strict": True}
CALL = '{"name": "weather", "parameters": {"city": "Rome"}}'
CODEX = {"client_metadata": {"x-codex-installation-id": "0000"}}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    with served_model(tiny_model(), tmp_path_factory.mktemp("served")) as model:
        yield model


def test_words_with_usage_and_logprobs(model):
    whole = model.respond("qqq", include=["message.output_text.logprobs"])
    assert (whole.output_text, whole.status, whole.usage.output_tokens) == ("qqq", "completed", 4)
    assert len(whole.output[0].content[0].logprobs) == 4
    cut = model.respond("qqq", max_output_tokens=2, top_logprobs=2)
    assert (cut.output_text, cut.status, cut.output[0].status) == ("qq", "incomplete", "incomplete")
    assert cut.incomplete_details.reason == "max_output_tokens"
    assert [each.top_logprobs[0].token for each in cut.output[0].content[0].logprobs] == ["q", "q"]
    assert model.respond("qqzq", stop="z").output_text == "qq"
    assert [text_of(each) for each in model.respond("").output] == [""]


def test_each_event_is_named_by_its_type_and_the_stream_has_no_closing_line(model):
    model.reply = "<think>Hm</think>q"
    stream = model.client.post(RESPONSES, json={"input": "Hi", "temperature": 0, "stream": True})
    told = [EVENT.validate_python(each) for each in events(stream)]
    names = [line.removeprefix("event: ") for line in stream.text.splitlines() if line.startswith("event: ")]
    assert names == [each.type for each in told]
    assert told[0].response.output == []


def test_thinking_words_and_calls_are_items_that_can_be_sent_back(scripted_front):
    prompts = []
    script = f"<think>Hm</think>Wait [{CALL}, {CALL}]"
    client = scripted_front(lambda prompt: prompts.append(prompt) or script, reasoning=True)
    first = respond(client, sdk_of(client), tools=[TOOL])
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
    items = [user("Where?"), *(each.model_dump() for each in first.output), *results]
    respond(client, sdk_of(client), instructions="Be brief.", input=items)
    result = "Result of the weather tool: Sun"
    assert prompts[-1] == (
        f"<s>system: Be brief.<|eot|>user: Where?<|eot|>assistant: Wait\n[{CALL}, {CALL}]<|eot|>"
        f"user: {result}\n\n{result}<|eot|>assistant:"
    )


def test_thinking_and_effort_reach_the_template(model):
    def thought(text):  # as Codex sends it back
        content = [{"type": "reasoning_text", "text": text}]
        return {"type": "reasoning", "summary": [], "content": content, "encrypted_content": None}

    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "No"}]}
    sealed = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "abc"}
    items = [user("A"), thought("Old"), said, user("B"), sealed, thought("New"), said]
    earlier, later = (
        "<user>A</user><assistant>",
        "No</assistant><user>B</user><assistant><think>New</think>No",
    )
    model.respond("q", input=items, reasoning={"effort": "low", "summary": "auto", "context": "all_turns"})
    assert model.prompt.startswith(f"[low]{earlier}<think>Old</think>{later}")
    items.append({"type": "configuration_update", "reasoning": {"effort": "high"}})
    model.respond("q", input=items, reasoning={"effort": "low", "context": "current_turn"})
    assert model.prompt.startswith(f"[high]{earlier}{later}")


def test_keys_that_cannot_change_the_answer_do_not(model):
    model.respond("q")
    bare = model.prompt
    harmless = {
        **CODEX,
        "reasoning": {"effort": None, "summary": None, "generate_summary": None},
        "include": ["reasoning.encrypted_content", "web_search_call.action.sources"],
        "text": {"verbosity": "low"},
        "stream_options": {"reasoning_summary_delivery": "sequential_cutoff"},
        "prompt_cache_retention": "24h",
        "service_tier": "priority",
        "store": False,
        "max_tool_calls": 3,
        "image": {},
    }
    assert (model.respond("q", **harmless).output_text, model.prompt) == ("q", bare)


def test_a_messages_parts_are_lines(model):
    model.respond("q", input=[{"role": "user", "content": user("one")["content"] + user("two")["content"]}])
    assert model.prompt == "<user>one\ntwo</user><assistant>"


def test_a_number_that_no_reply_could_repeat_is_refused(model):
    def post(**fields):
        content = json.dumps({"input": "Hi", "temperature": 0, **fields}).replace('"huge"', "1e999")
        return model.client.post(RESPONSES, content=content, headers={"content-type": "application/json"})

    for key, value in [("metadata", {"a": "huge"}), ("tools", [{**TOOL, "parameters": {"default": "huge"}}])]:
        assert f"`{key}` holds a number that is too large" in post(**{key: value}).json()["error"]
    model.reply = tagged("tool_search", query="huge").replace('"huge"', "1e999")
    assert "cannot be read" in post(tools=[{"type": "tool_search", "execution": "client"}]).json()["error"]


def test_codex_gets_its_call_as_the_only_item(model):
    command = {"type": "function", "name": "exec_command", "parameters": {"properties": {"cmd": {}}}}
    tools = [command, {"type": "web_search", "external_web_access": False}]
    response = model.respond(
        tagged("exec_command", cmd="ls"), tools=tools, reasoning={"summary": "auto"}, **CODEX
    )
    assert [(each.name, each.arguments) for each in response.output] == [("exec_command", '{"cmd": "ls"}')]
    assert (response.status, [each.type for each in response.tools]) == ("completed", ["function"])
    assert "web_search" not in model.prompt


def test_a_format_and_a_named_tool_bind_a_random_model(gated_front):
    client, _ = gated_front()
    sdk, city = sdk_of(client), {"type": "json_schema", "name": "city", "strict": True, "schema": CITY}
    typed = respond(client, sdk, text={"format": city})
    [call] = respond(client, sdk, tools=[TOOL], tool_choice={"type": "function", "name": "weather"}).output
    assert {json.loads(each)["city"] for each in (typed.output_text, call.arguments)} <= {"Paris", "Rome"}
    assert respond(client, sdk, guided_choice=["ebb", "flood"]).output_text in ("ebb", "flood")
    assert respond(client, sdk, structured_outputs={"regex": "ebb"}).output_text == "ebb"


def test_a_failure_after_the_first_token_is_a_streams_last_event(model):
    model.reply = "<think>Hm"
    body = {"input": "Hi", "temperature": 0, "tools": [TOOL], "tool_choice": "required", "stream": True}
    last = EVENT.validate_python(events(model.client.post(RESPONSES, json=body))[-1])
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert "inside its thinking" in last.response.error.message


def test_only_codex_is_told_of_a_long_prompt_inside_its_stream(model):
    long = {"input": "q" * 1600}
    assert "less than 1500 tokens" in model.refusal(**long)
    assert model.client.post(RESPONSES, json={**long, **CODEX}).status_code == 422
    told = events(model.client.post(RESPONSES, json={**long, **CODEX, "stream": True}))
    assert [each["type"] for each in told] == ["response.created", "response.in_progress", "response.failed"]
    assert told[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert model.respond("q", **long, truncate_prompt_tokens=9).usage.input_tokens == 9


def test_what_cannot_be_honoured_is_refused_by_name(model):
    call = {"type": "function_call", "call_id": "a", "name": "a", "arguments": ""}
    for fields, words in [
        ({"previous_response_id": "resp_1"}, "`previous_response_id` is not supported: this server keeps no"),
        ({"store": True}, "`store`"),
        ({"truncation": "auto"}, "`truncation` is not supported"),
        ({"reasoning": {"mode": "pro"}}, "`mode` is not supported: leave it out (in `reasoning`)"),
        (
            {"input": [{"type": "item_reference", "id": "a"}]},
            "`item_reference` is not supported: this server",
        ),
        ({"input": [user("a"), {"type": "compaction"}]}, "in a message (in `input.1`)"),
        ({"input": [{"type": "configuration_update", "tools": []}]}, "`tools` is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "`input_image` content"),
        (
            {"input": [{"type": "custom_tool_call", "call_id": "a", "name": "a"}]},
            "`input.0.input` is required",
        ),
        ({"input": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "`tool_calls` is not"),
        ({"input": [{"role": "tool", "content": "a", "tool_call_id": "a"}]}, "`function_call_output`"),
        ({"input": [5]}, "`input.0` should be an object"),
        ({"input": [{"type": "reasoning"}]}, "`input` must hold a message"),
        ({"input": [{"role": "user", "content": "a"}] * 10_001}, "at most 10000 messages"),
        ({"input": [call] * 10_001}, "at most 10000 tool calls"),
        ({"model": "m" * 1025}, "`model` should have at most 1024"),
        ({"max_output_tokens": 5000, **CODEX}, "must be <= 1800"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "bird"}}}}, "grammar"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "given twice"),
    ]:
        assert words in model.refusal(**fields)
