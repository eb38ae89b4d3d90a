"""What a request to Anthropic's routes means, and what is refused. No server runs here."""

import pytest

from launcher.chat.errors import ToolError
from launcher.chat.prompts import write_prompt
from launcher.chat.templates import ChatTemplates
from launcher.front.anthropic.blocks import signature
from launcher.front.anthropic.bodies import MessagesBody
from launcher.front.anthropic.tools import CLIENT_TOOLS
from launcher.front.core.bodies import parse
from launcher.front.core.errors import ApiError
from launcher.limits import MAX_MESSAGES, MAX_NAME_CHARACTERS, MAX_PAST_CALLS, MAX_TOOLS
from tests.support.http_cases import CITY
from tests.support.tool_templates import HERMES, MISTRAL

CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
WEATHER = {"name": "weather", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}, "defer_loading": True}
WEB = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
USE = {"type": "tool_use", "id": "toolu_abc123def", "name": "weather", "input": {"city": "Rome"}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_abc123def", "content": "Sun"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Body"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def thinking(words, signed="from-another-server"):
    return {"type": "thinking", "thinking": words, "signature": signed}


def speaker(role):
    def say(*blocks, **more):
        content = [text(each) if isinstance(each, str) else each for each in blocks]
        return {"role": role, "content": content, **more}

    return say


user, assistant, system = map(speaker, ("user", "assistant", "system"))


def conversation(*messages, **fields):
    body = {"messages": [*messages] or [user("Hi")], "max_tokens": 9, **fields}
    return parse(MessagesBody, body).conversation()


def turns(*messages, **fields):
    return [(each.role, each.text) for each in conversation(*messages, **fields).messages]


def prompt(template, *messages, **fields):
    return write_prompt(ChatTemplates({"chat_template": template}), conversation(*messages, **fields)).text


def offered(*messages, **fields):
    offer = conversation(*messages, **fields).offer
    return [tool.name for tool in offer.tools] if offer else []


def test_claude_codes_requests_only_ever_add_to_the_prompt():
    def request(check, *messages):
        billing = f"x-anthropic-billing-header: cc_version=2.1.358; cch={check};"
        return prompt(
            HERMES,
            user(text("Where?", **CACHED)),
            system("Plan first", output_config={"effort": "medium"}),
            *messages,
            system=[text(billing), text("You help.", **CACHED), text("Be brief.")],
            tools=[{**WEATHER, **CACHED}, CLOCK],
            metadata={"user_id": '{"session_id": "1"}'},
            max_tokens=32000,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
            **CACHED,
        )

    first = request("1fdf3")
    second = request("eb6c6", assistant(USE), user({**RESULT, **CACHED}), system("9 tokens left"))
    assert "<system>You help.\n\nBe brief.</system><user>Where?\n\n<system-reminder>\nPlan first\n" in first
    assert second.startswith(first) and "billing" not in second
    assert "<tool>Sun\n\n<system-reminder>\n9 tokens left\n</system-reminder></tool>" in second


def test_only_the_billing_line_leaves_a_system_text():
    quoted = "Explain x-anthropic-billing-header: a"
    assert turns(system=f"x-anthropic-billing-header: cch=1;\n{quoted}")[0] == ("system", quoted)


def test_system_messages_open_the_chat_follow_the_assistant_or_expire():
    brief = system("Now", clear_at="next_user_message")
    assert turns(system("B"), user("Hi"), brief, assistant("Yes"), user("So"), brief, system="A") == [
        ("system", "A\n\nB"),
        ("user", "Hi"),
        ("assistant", "Yes"),
        ("user", "So\n\n<system-reminder>\nNow\n</system-reminder>"),
    ]
    assert [role for role, _ in turns(user("Hi"), assistant("Yes"), system("Go"))][-1] == "user"


def test_our_ids_and_a_late_system_message_suit_mistrals_template():
    written = prompt(MISTRAL, user("Hi"), assistant(USE), user(RESULT), system("Go on"), tools=[WEATHER])
    assert '"id": "abc123def"}][RESULT abc123def]Sun' in written


def test_results_come_before_words_and_show_a_failure():
    found = {"type": "search_result", "title": "T", "source": "S", "content": [text("C")]}
    failed = {**RESULT, "is_error": True, "content": [text("No"), {**DOCUMENT, "title": "Log"}]}
    empty = {"type": "tool_result", "tool_use_id": "other"}
    assert turns(user("Hi"), assistant(USE), user("See", failed), user(empty, found))[2:] == [
        ("tool", "Error: No\n\nLog\n\nBody"),
        ("tool", ""),
        ("user", "See\n\nT\n\nS\n\nC"),
    ]


@pytest.mark.parametrize(
    ("ending", "continued"),
    [
        ([assistant("It is"), assistant(" su")], "It is su"),
        ([assistant()], ""),
        ([assistant(thinking("Hm"))], ""),
    ],
)
def test_the_assistants_last_words_are_continued(ending, continued):
    chat = conversation(user("Hi"), *ending)
    assert (chat.continued, len(chat.messages)) == (continued, 2 if continued else 1)


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        ({"keep": "all"}, "abcd"),
        ({"keep": {"type": "all"}}, "abcd"),
        ({"keep": {"type": "thinking_turns", "value": 2}}, "bcd"),
        ({}, "cd"),
    ],
)
def test_past_thinking_is_kept_for_the_turns_that_were_asked_for(edit, kept):
    chat = conversation(
        *(user("1"), assistant(thinking("a"), {"type": "redacted_thinking", "data": "Secret"}, "One")),
        *(user("2"), assistant(thinking("", signature("b")), thinking(""), "Two")),
        *(user("3"), assistant(thinking("c"), USE), user(RESULT), assistant(thinking("d"), "Three")),
        *(user("4"), assistant("Four"), user("5")),
        context_management={"edits": [{"type": "clear_thinking_20251015", **edit}]},
    )
    assert "".join(message.thought for message in chat.messages) == kept
    assert chat.messages[5].tool_calls[0].function.arguments == USE["input"]


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "False,,"),
        ({"thinking": {"type": "disabled"}}, "False,,"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, "True,2000,"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "True,,low"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "True,,"),
    ],
)
def test_the_settings_for_thinking_reach_the_template(fields, shown):
    template = "{{ messages[0].content }}{{ enable_thinking }},{{ thinking_budget }},{{ reasoning_effort }}"
    assert prompt(template, **fields) == "Hi" + shown


def test_the_last_effort_counts():
    later = {"role": "system", "output_config": {"effort": "low"}}
    assert conversation(user("Hi"), later, output_config={"effort": "max"}).effort == "low"


def test_hosted_tools_are_left_out():
    by_code = {**WEATHER, "name": "inner", "allowed_callers": ["code_execution_20250825"]}
    hosted = [WEB, {"type": "mcp_toolset", "mcp_server_name": "a"}, by_code]
    assert offered(tools=[*hosted, WEATHER], tool_choice={"type": "any"}) == ["weather"]
    assert offered(tools=hosted, mcp_servers=[{"type": "url", "name": "a"}]) == []


def test_a_deferred_tool_shows_once_it_is_named_or_if_nothing_could_find_it():
    tools, search = [WEATHER, CLOCK], {"type": "tool_search_tool_bm25_20251119", "name": "search"}
    found = user({**RESULT, "content": [{"type": "tool_reference", "tool_name": "clock"}]})
    assert offered(tools=tools) == ["weather"]
    assert offered(user("Hi"), assistant(USE), found, tools=tools) == ["weather", "clock"]
    assert offered(tools=[*tools, search]) == ["weather", "clock"]
    assert offered(tools=tools, tool_choice={"type": "tool", "name": "clock"}) == ["clock"]


def test_a_system_message_adds_and_withdraws_tools():
    changes = system(
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": CLOCK}},
    )
    assert offered(user("Hi"), assistant(USE), user(RESULT), changes, tools=[WEATHER]) == ["clock"]


@pytest.mark.parametrize("kind", [kind for kind in CLIENT_TOOLS if not kind.startswith("wait")])
def test_anthropics_own_client_tools_get_a_schema(kind):
    [tool] = conversation(tools=[{"type": kind, "name": "own", "input_examples": [{"a": 1}]}]).offer.tools
    assert tool.name == "own" and "command" in tool.schema["properties"]
    assert tool.description == CLIENT_TOOLS[kind].description + '\nExample input: {"a":1}'


def test_media_in_a_result_become_a_note():
    pdf = {"type": "document", "title": "Map", "source": IMAGE["source"], "citations": {"enabled": True}}
    mixed = {"type": "document", "source": {"type": "content", "content": [text("See"), IMAGE]}}
    image, file = (
        f"[{what} is left out here, because you can read only text.]" for what in ("An image", "A file")
    )
    result = turns(user("Hi"), assistant(USE), user({**RESULT, "content": [IMAGE, pdf, mixed]}))[-1]
    assert result == ("tool", "\n\n".join([image, "Map", file, "See", image]))


def test_the_model_is_told_of_a_running_call_and_may_wait_for_it():
    wait = {"type": "wait_20261101", "name": "wait", "max_wait_seconds": 30}
    chat = conversation(user("Hi"), assistant(USE), user({**RESULT, "status": "running"}), tools=[wait])
    [tool] = chat.offer.tools
    assert chat.messages[-1].text == "Still running: Sun"
    assert [*tool.schema["properties"]] == ["timeout_seconds"] and "at most 30 seconds" in tool.description


def edit(kind):
    return {"context_management": {"edits": [{"type": kind}]}}


@pytest.mark.parametrize(
    ("messages", "fields", "words"),
    [
        ([user(IMAGE)], {}, "content of the type `image` is not supported"),
        ([user({**RESULT, "content": [USE]})], {}, "(in `messages.0.content.0.content.0`)"),
        (
            [user("Hi"), assistant("{")],
            {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
            "the last message cannot be the assistant's",
        ),
        ([], {"tools": [CLOCK], "tool_choice": {"type": "any"}}, "deferred or withdrawn"),
        ([], {"system": [IMAGE]}, "`image` is not supported"),
        (
            [user({**DOCUMENT, "source": IMAGE["source"]})],
            {},
            "a `document` with a source of the type `base64`",
        ),
        ([user({**DOCUMENT, "citations": {"enabled": True}})], {}, "`citations` are not supported"),
        ([assistant({"type": "server_tool_use"})], {}, "`server_tool_use` is not supported"),
        ([user({"text": "Hi"})], {}, "an object with a `type` is required"),
        ([user({"type": "text"})], {}, "`messages.0.content.0.text` is required"),
        ([user(USE)], {}, "the role `user` cannot hold a `tool_use` block"),
        ([{"role": "user"}], {}, "a message needs `content`"),
        ([user("Hi", clear_at="never")], {}, "only a `system` message may have `clear_at`"),
        ([assistant()], {}, "`messages` must have some content"),
        ([assistant(thinking("", signature("abc")[:-1]))], {}, "`signature` is damaged"),
        ([], {"max_tokens": None}, "`max_tokens` is required"),
        ([], {"thread": {"type": "create"}}, "`thread` is not supported"),
        ([], {"resumption": {"type": "enabled", "token": "a"}}, "`resumption` is not supported"),
        ([], {"stop": ["a"]}, "use `stop_sequences`"),
        ([], {"safeguards": [{"type": "dangerous_tool_use"}]}, "`safeguards` is not supported"),
        ([], {"output_config": {"task_budget": {}}}, "`task_budget` is not supported"),
        ([], {"output_config": {"format": {}}, "output_format": {}}, "not both"),
        ([], edit("clear_tool_uses_20250919"), "`clear_tool_uses_20250919` is not supported"),
        ([], {"tools": [{"type": "computer_20250124", "name": "computer"}]}, "`computer_20250124` is not"),
        ([], {"tools": [{"name": "weather"}]}, "needs `name` and `input_schema` (in `tools.0`)"),
        ([], {"tools": [WEATHER, WEATHER]}, "a name of its own"),
        ([], {"tool_choice": {"type": "tool"}}, "give `name`"),
        ([], {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "x"}}, "x not found"),
        ([], {"tools": [WEB], "tool_choice": {"type": "any"}}, "`web_search`, a hosted tool"),
        (
            [],
            {"tools": [WEATHER, WEB], "tool_choice": {"type": "tool", "name": "web_search"}},
            "a hosted tool",
        ),
        ([user("a")] * (MAX_MESSAGES + 1), {}, f"at most {MAX_MESSAGES} items"),
        ([user(*[RESULT] * (MAX_MESSAGES + 1))], {}, f"at most {MAX_MESSAGES} messages"),
        ([assistant(*[USE] * (MAX_PAST_CALLS + 1))], {}, f"at most {MAX_PAST_CALLS} tool calls"),
        ([assistant({**USE, "name": "a" * (MAX_NAME_CHARACTERS + 1)})], {}, f"at most {MAX_NAME_CHARACTERS}"),
        ([], {"tools": [WEATHER] * (MAX_TOOLS + 1)}, f"at most {MAX_TOOLS} items"),
        (
            [
                user("Hi"),
                system({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": CLOCK}}),
            ],
            {"tools": [WEATHER] * MAX_TOOLS},
            f"at most {MAX_TOOLS} tools",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(messages, fields, words):
    with pytest.raises((ApiError, ToolError)) as refusal:
        conversation(*messages, **fields)
    assert words in str(refusal.value)
