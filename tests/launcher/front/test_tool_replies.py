"""Calls and thinking in a model's output, in each format. Streamed and plain replies must agree."""

import json
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launcher.front.openai.call_finder import CallFinder, CallHeads

from launcher.chat.prompts import CallFormat
from launcher.chat.tools import ToolOffer
from launcher.front.openai.bodies import Function
from tests.support.fronts import answer_of, metric
from tests.support.http_cases import CHATS, CITY, QUESTION, WEATHER, chat
from tests.support.tool_templates import HERMES, LLAMA, MISTRAL, SILENT, templated_front

ROME, PARIS = ("weather", {"city": "Rome"}), ("weather", {"city": "Paris"})
TYPED = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


def written(call, key="arguments", **more):
    return json.dumps({"name": call[0], key: call[1], **more})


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


def test_a_forced_reply_is_a_list_of_calls_only_if_the_client_asks(front):
    client = front(SILENT, f"[{written(ROME, 'parameters')}, {written(PARIS, 'parameters')}]")
    forced = {"tools": [WEATHER], "tool_choice": "required"}
    assert answer_of(client, **forced, parallel_tool_calls=True)[2] == [ROME, PARIS]
    assert len(answer_of(client, **forced)[2]) == 1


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
    assert refusal.status_code == 422 and "send_mail" in refusal.json()["error"]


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
    client = front(SILENT + ending, script, reasoning=True)
    assert answer_of(client, stop="END") == (thought, "Rome", [], "stop")
    only_paris = {"type": "regex", "value": "Paris"}
    assert answer_of(client, response_format=only_paris) == (thought, "Paris", [], "stop")


def test_a_call_may_follow_thinking_and_one_inside_it_is_not_made(front):
    thought = written(PARIS)
    client = front(HERMES, f"<think>{thought}</think>{written(ROME)}", reasoning=True)
    for choice in ("auto", "required"):
        assert answer_of(client, tools=[WEATHER], tool_choice=choice) == (thought, "", [ROME], "tool_calls")
    assert answer_of(client, tools=[WEATHER], tool_choice="required", max_tokens=12)[1:] == ("", [], "length")


def test_without_the_flag_thinking_is_content(front):
    assert answer_of(front(SILENT, "<think>Hm"))[:2] == ("", "<think>Hm")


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


TRICKY = st.text('{}[]<>"\\`n \n', max_size=8)


@given(TRICKY, st.lists(st.dictionaries(TRICKY, TRICKY, max_size=2), max_size=3), st.integers(1, 9))
def test_calls_are_found_wherever_tokens_are_cut(words, arguments, size):
    words += "."
    text = words + "".join(f"\n<tool_call>\n{written(('é', each))}\n</tool_call>" for each in arguments)
    text = text.replace("\\u00e9", "é")
    finder = CallFinder(CallHeads(ToolOffer([Function(name="é")], True), CallFormat("<tool_call>\n")), False)
    starts = range(0, len(text), size)
    found = [part for start in starts for part in finder.add(text[start : start + size], start == starts[-1])]

    def joined(call):
        return "".join(part.text for part in found if part.call == call)

    assert joined(None) == words
    assert [json.loads(joined(call)) for call in range(len(finder.names))] == arguments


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
    client = front(HERMES, "<think>Hm.", reasoning=True)
    for fields in ({"tools": [WEATHER], "tool_choice": "required"}, {"response_format": TYPED}):
        reply = client.post(CHATS, json=chat(max_tokens=None, **fields))
        assert reply.status_code == 424 and "thinking" in reply.json()["error"]
    for fields in ({}, {"tools": [WEATHER], "parallel_tool_calls": False}):
        assert answer_of(client, **fields) == ("Hm.", "", [], "stop")
