"""Calls and thinking in a model's output, in each format. Streamed and plain replies must agree."""

import json
from contextlib import ExitStack

import pytest

from tests.support.fronts import answer_of, events, metric
from tests.support.http_cases import CHATS, CITY, QUESTION, WEATHER, chat
from tests.support.tool_templates import HERMES, LLAMA, MISTRAL, SILENT, templated_front

ROME, PARIS = ("weather", {"city": "Rome"}), ("weather", {"city": "Paris"})
WRONG = ("weather", {"city": "Rxxx"})
THINKS = "{# <think></think> #}"
TYPED = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


def written(call, key="arguments", **more):
    return json.dumps({"name": call[0], key: call[1], **more})


def tagged(call):
    return f"<tool_call>\n{written(call)}\n</tool_call>"


@pytest.fixture
def front(tiny_model, tmp_path):
    with ExitStack() as stack:
        yield lambda *given, **config: stack.enter_context(
            templated_front(tiny_model(), tmp_path, *given, **config)
        )


@pytest.mark.parametrize(
    ("template", "script", "content", "calls"),
    [
        (
            HERMES,
            "Let me see."
            + "".join(f"\n<tool_call>\n{written(each)}\n</tool_call>" for each in (ROME, PARIS)),
            "Let me see.",
            [ROME, PARIS],
        ),
        (LLAMA, f"{written(ROME, 'parameters')}; {written(PARIS, 'parameters')}", "", [ROME, PARIS]),
        (LLAMA, '{"type": "function", ' + written(ROME, "parameters")[1:], "", [ROME]),
        (MISTRAL, f"[TOOL_CALLS][{written(ROME, id='abc123def')}, {written(PARIS)}]", "", [ROME, PARIS]),
        (
            SILENT,
            f"```json\n[{written(ROME, 'parameters')}, {written(PARIS, 'parameters')}]\n```",
            "",
            [ROME, PARIS],
        ),
        (HERMES, 'Use <b> or [{"name": "Ann"}] \n', 'Use <b> or [{"name": "Ann"}] \n', []),
    ],
    ids=["hermes", "llama", "llama with a type", "mistral", "plain", "words"],
)
def test_each_format_is_read_in_one_pass(front, template, script, content, calls):
    client = front(template, script)
    reason = "tool_calls" if calls else "stop"
    assert answer_of(client, tools=[WEATHER]) == ("", content, calls, reason)
    assert metric(client, 'tgi_batch_inference_count{method="prefill"}') == 2


def test_words_under_auto_have_true_usage_and_may_run_out_or_meet_a_stop_string(front):
    client = front(SILENT, "qqq END " + "q" * 100)
    body = chat(tools=[WEATHER], max_tokens=2)
    usage = client.post(CHATS, json=body).json()["usage"]
    prompt = client.post("/chat_tokenize", json=body).json()["tokenize_response"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), 2)
    assert answer_of(client, tools=[WEATHER], max_tokens=2) == ("", "qq", [], "length")
    assert answer_of(client, tools=[WEATHER], stop="END") == ("", "qqq ", [], "stop")
    # Each answer was asked for plain and streamed, and none counts as cancelled.
    assert metric(client, "tgi_request_generated_tokens_count") == 5


@pytest.mark.parametrize(
    ("script", "content", "calls"),
    [(written(ROME, "parameters"), "", [ROME]), ('{"city": "Rome"}', '{"city": "Rome"}', [])],
)
def test_with_a_format_the_reply_is_a_call_or_content_that_fits(front, script, content, calls):
    assert answer_of(front(SILENT, script), tools=[WEATHER], response_format=TYPED)[1:3] == (content, calls)


def test_a_forced_reply_may_be_a_list_of_calls(front):
    client = front(SILENT, f"[{written(ROME, 'parameters')}, {written(PARIS, 'parameters')}]")
    forced = {"tools": [WEATHER], "tool_choice": "required"}
    assert answer_of(client, **forced)[2] == [ROME, PARIS]
    assert answer_of(client, **forced, parallel_tool_calls=False)[2] == [ROME]


def test_a_tool_is_enforced_as_far_as_can_be_and_a_strict_one_is_refused_by_name(front):
    free = ("anything", {"a": [1, {"b": None}]})
    client = front(SILENT, written(free, "parameters"))
    fields = {
        "to": {"type": "string", "pattern": r"^(?!\.)\w+@\w+$"},
        "cc": {"type": "array", "uniqueItems": True},
    }
    mail = {"name": "send-mail", "parameters": {"type": "object", "properties": fields}}
    anything = {"name": "anything", "parameters": {"type": "object"}}

    def offer(*functions):
        return {
            "tools": [{"type": "function", "function": each} for each in functions],
            "tool_choice": "required",
        }

    assert answer_of(client, **offer(anything, mail))[2] == [free]
    refusal = client.post(CHATS, json=chat(**offer(anything, {**mail, "strict": True})))
    assert refusal.status_code == 422 and "send-mail" in refusal.json()["error"]
    streamed = client.post(CHATS, json=chat(**offer(anything, {**mail, "strict": True}), stream=True))
    assert (streamed.status_code, streamed.json()) == (422, refusal.json())


@pytest.mark.parametrize(
    ("ending", "script", "thought"),
    [
        ("", "<think>\nHm, END.\n</think>\n\nRome", "Hm, END."),
        ("<think>\n", "Hm.</think>Rome", "Hm."),
        ("<think></think>", "Rome", ""),
        ("", "Rome", ""),
    ],
)
def test_thinking_is_set_apart_and_a_grammar_starts_after_it(front, ending, script, thought):
    client = front(SILENT + ending, script)
    assert answer_of(client, stop="END") == (thought, "Rome", [], "stop")
    only_paris = {"type": "regex", "value": "Paris"}
    assert answer_of(client, response_format=only_paris) == (thought, "Paris", [], "stop")


def test_a_call_may_follow_thinking_and_one_inside_it_is_not_made(front):
    thought = tagged(PARIS)
    client = front(HERMES, f"<think>{thought}</think>{tagged(ROME)}")
    for choice in ("auto", "required"):
        assert answer_of(client, tools=[WEATHER], tool_choice=choice) == (thought, "", [ROME], "tool_calls")
    assert answer_of(client, tools=[WEATHER], tool_choice="required", max_tokens=12)[1:] == ("", [], "length")


def test_thinking_is_content_if_the_setting_is_off(front):
    assert answer_of(front(SILENT + THINKS, "<think>Hm", reasoning=False))[:2] == ("", "<think>Hm")


def test_the_last_message_is_continued_unless_the_client_says_otherwise(front):
    client = front(SILENT, "")

    def ending(**fields):
        reply = client.post(
            "/chat_tokenize", json=chat(QUESTION, {"role": "assistant", "content": "A\n"}, **fields)
        )
        return (
            reply.json()["templated_text"].partition("<assistant>")[2]
            if reply.is_success
            else reply.status_code
        )

    assert ending() == ending(continue_final_message=True, add_generation_prompt=False) == "A\n"
    assert ending(continue_final_message=False) == ending(add_generation_prompt=True) == "A\n<assistant>"
    assert ending(continue_final_message=True, add_generation_prompt=True) == 422


def test_a_call_that_max_tokens_cuts_leaves_the_words_the_whole_calls_and_the_usage(front):
    note = ("weather", {"city": "fair wind " * 40})
    client = front(HERMES, f"I will save it.\n{tagged(ROME)}\n{tagged(note)}")
    assert answer_of(client, tools=[WEATHER], max_tokens=200) == ("", "I will save it.", [ROME], "length")
    usage = client.post(CHATS, json=chat(tools=[WEATHER], max_tokens=200)).json()["usage"]
    assert usage["completion_tokens"] == 200


def test_a_reply_of_only_calls_has_null_content_and_streams_its_arguments(front):
    client, body = front(HERMES, tagged(ROME)), chat(tools=[WEATHER], max_tokens=None)
    assert client.post(CHATS, json=body).json()["choices"][0]["message"]["content"] is None
    assert len(events(client.post(CHATS, json={**body, "stream": True}))) > 5


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (HERMES, f"Oslo? {tagged(ROME)}\n{tagged(WRONG)}"),
        (MISTRAL, f"Oslo? [TOOL_CALLS][{written(ROME)}, {written(WRONG)}]"),
        (LLAMA, f"{written(ROME, 'parameters')}; {written(WRONG, 'parameters')}"),
        (SILENT, f"Oslo? {written(ROME, 'parameters')}\n{{\n  {written(WRONG, 'parameters')[1:]}"),
    ],
    ids=["hermes", "mistral", "llama", "plain"],
)
def test_under_auto_only_a_strict_tools_calls_are_held_to_its_schema(front, template, script):
    client, strict = front(template, script), {**WEATHER, "function": {**WEATHER["function"], "strict": True}}
    assert answer_of(client, tools=[strict])[2] == [ROME, ROME]
    assert answer_of(client, tools=[strict], parallel_tool_calls=False)[2] == [ROME]
    assert answer_of(client, tools=[WEATHER])[2] == [ROME, WRONG]


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (HERMES, f"{tagged(ROME)}\n{tagged(ROME)}"),
        (HERMES + THINKS, f"<think>Hm</think>\n\n{tagged(ROME)}\n{tagged(ROME)}"),
        (MISTRAL, f"[TOOL_CALLS][{written(ROME)}, {written(ROME)}]"),
    ],
    ids=["hermes", "after thinking", "mistral"],
)
def test_a_bound_reply_may_be_in_the_models_own_format(front, template, script):
    client = front(template, script)
    for fields in ({"tool_choice": "required"}, {"response_format": TYPED}):
        assert answer_of(client, tools=[WEATHER], **fields)[1:] == ("", [ROME, ROME], "tool_calls")


def test_a_call_cannot_be_demanded_of_no_allowed_tool(front):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}}
    refusal = front(HERMES, "").post(CHATS, json=chat(tools=[WEATHER], tool_choice=choice))
    assert "list one in `allowed_tools`" in refusal.json()["error"]


def test_the_setting_overrides_the_templates_format(front):
    client = front(HERMES, '[weather(city="Rome")]', tool_call_format="pythonic")
    assert answer_of(client, tools=[WEATHER])[2] == [ROME]


@pytest.mark.parametrize(
    ("template", "whole", "begun"),
    [
        (HERMES, f"<tool_call>\n{written(ROME)}\n</tool_call>", '\n<tool_call>\n{"name": "wea'),
        (SILENT, "[" + written(ROME, "parameters"), ", "),
    ],
    ids=["in its name", "in a list"],
)
def test_a_reply_that_runs_out_as_a_further_call_begins_says_so(front, template, whole, begun):
    client = front(template, whole + begun)
    tokens = client.post(CHATS, json=chat(tools=[WEATHER], max_tokens=None)).json()["usage"][
        "completion_tokens"
    ]
    assert answer_of(client, tools=[WEATHER], max_tokens=tokens - 1)[2:] == ([ROME], "length")


def test_a_model_that_ends_while_thinking_fails_a_request_that_needs_a_call_or_a_format(front):
    client = front(HERMES, "<think>Hm.")
    for fields in ({"tools": [WEATHER], "tool_choice": "required"}, {"response_format": TYPED}):
        reply = client.post(CHATS, json=chat(max_tokens=None, **fields))
        assert reply.status_code == 424 and "thinking" in reply.json()["error"]
    for fields in ({}, {"tools": [WEATHER], "parallel_tool_calls": False}):
        assert answer_of(client, **fields) == ("Hm.", "", [], "stop")
