"""The kinds of tool on /v1/responses: what the model sees, what the client gets, and what it sends back."""

import json
import random

import pytest

from launcher.front.openai.responses.output_items import OnlyValue
from tests.support.responses import gist, served_model, tagged, text_of, user

SEARCH = {"type": "tool_search", "execution": "client"}
PATCH = '*** Add File: "ø.txt"\n+\\ 🌊'


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    with served_model(tiny_model(), tmp_path_factory.mktemp("served")) as model:
        yield model


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def namespace(name, *tools, description=""):
    return {"type": "namespace", "name": name, "description": description, "tools": tools}


def custom(name, syntax, definition):
    return {
        "type": "custom",
        "name": name,
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }


def listed(model):
    """The functions in the last prompt, by name."""
    line = model.prompt.partition("TOOLS ")[2].partition("\n")[0]
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(line or "[]")}


def ended(stdout, stderr="", **outcome):
    return {"stdout": stdout, "stderr": stderr, "outcome": outcome}


KINDS = {  # the tool, the model's call, the item, the client's result, and what the model reads of that
    "custom": (
        custom("patch", "lark", "start: /.+/"),
        ("patch", {"input": PATCH}),
        {"type": "custom_tool_call", "name": "patch", "input": PATCH},
        {"output": [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": "data:,"}]},
        "See\n[An image is left out here, because you can read only text.]",
    ),
    "local_shell": (
        {"type": "local_shell"},
        ("local_shell", {"command": ["ls", "-l"], "timeout_ms": 5}),
        {
            "type": "local_shell_call",
            "action": {"type": "exec", "command": ["ls", "-l"], "env": {}, "timeout_ms": 5},
        },
        {"output": "a.py"},
        "a.py",
    ),
    "shell": (
        {"type": "shell", "environment": {"type": "local"}},
        ("shell", {"commands": ["ls", "cat"]}),
        {"type": "shell_call", "action": {"commands": ["ls", "cat"]}},
        {"output": [ended("a.py", "Oh", type="exit", exit_code=1), ended("", type="timeout")]},
        "Exit code: 1\nstdout:\na.py\nstderr:\nOh\n\nTimed out",
    ),
    "apply_patch": (
        {"type": "apply_patch"},
        ("apply_patch", {"diff": "+a", "path": "a.py", "type": "create_file"}),
        {"type": "apply_patch_call", "operation": {"type": "create_file", "path": "a.py", "diff": "+a"}},
        {"status": "failed", "output": "It exists."},
        "The patch failed. It exists.",
    ),
    "namespace": (
        namespace("sea", function("tide")),
        ("sea__tide", {"at": 6}),
        {"type": "function_call", "namespace": "sea", "name": "tide", "arguments": '{"at": 6}'},
        {"output": "High"},
        "High",
    ),
    "tool_search": (
        SEARCH,
        ("tool_search", {"query": "tide"}),
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "tide"}},
        {"type": "tool_search_output", "tools": [namespace("sea", function("tide", defer_loading=True))]},
        "Found, and now among your tools: sea__tide",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_is_its_kinds_item_and_goes_back_as_the_model_wrote_it(model, kind):
    tool, (name, arguments), expected, result, shown = KINDS[kind]
    [item] = model.respond(tagged(name, **arguments), tools=[tool]).output
    assert gist(item) == {**expected, "status": "completed"}
    result = {"type": f"{item.type}_output", "call_id": item.call_id, **result}
    model.respond("q", tools=[tool], input=[user("Go"), item.model_dump(), result])
    written, _, rest = model.prompt.partition("<tool_call>")[2].partition("</tool_call>")
    assert json.loads(written) == {"name": name, "arguments": arguments}
    assert rest == f"</assistant><tool>{shown}</tool><assistant>"


@pytest.mark.parametrize("kind", ["namespace", "custom", "shell"])
def test_a_cut_call_never_ends_and_leaves_all_before_it(model, kind):
    tool, (name, arguments), *_ = KINDS[kind]
    tools, reply = [function("wait"), tool], "Now\n" + tagged("wait") + "\n" + tagged(name, **arguments)
    whole = model.respond(reply, tools=tools)
    most = whole.usage.output_tokens - len("}}\n</tool_call>") - 1
    cut = model.respond(reply, tools=tools, max_output_tokens=most)
    assert (len(whole.output), cut.status, cut.usage.output_tokens) == (3, "incomplete", most)
    assert [(text_of(each), each.status) for each in cut.output] == [
        ("Now", "completed"),
        ("{}", "completed"),
    ]


def test_a_reply_cut_before_its_call_has_a_name_has_no_item(model):
    cut = model.respond(
        tagged("wait"), tools=[function("wait")], tool_choice="required", max_output_tokens=14
    )
    assert (cut.status, cut.output) == ("incomplete", [])


def test_what_we_wrap_a_tool_in_always_holds(model):
    tools = [custom("answer", "regex", "ebb|flood"), {"type": "apply_patch"}]
    [item] = model.respond(tagged("answer", input="ebbing"), tools=tools, parallel_tool_calls=False).output[
        :1
    ]
    assert item.input == "ebb"
    for operation, more in [("delete_file", {}), ("create_file", {"diff": ""})]:
        [item] = model.respond(tagged("apply_patch", type=operation, path="a"), tools=tools).output
        assert gist(item)["operation"] == {"type": operation, "path": "a", **more}


@pytest.mark.parametrize(
    ("regex", "text"), [(r"\w{1,40}", "Tromsø"), ("(?i)yes|no", "NO"), ("[[:alpha:]]+", "abc")]
)
def test_a_regex_has_rusts_syntax(model, regex, text):
    [item] = model.respond(tagged("say", input=text), tools=[custom("say", "regex", regex)]).output
    assert item.input == text


def test_the_model_is_shown_a_grammar_skills_and_each_namespaces_description(model):
    skills = [{"name": "knots", "description": "Ties them", "path": "/knots"}]
    tools = [
        custom("patch", "lark", "start: hunk+"),
        {"type": "shell", "environment": {"type": "local", "skills": skills}},
        namespace("sea", function("a"), function("b"), description="Salty"),
    ]
    model.respond("q", tools=tools)
    assert [model.prompt.count(each) for each in ("start: hunk+", "knots (/knots): Ties them", "Salty")] == [
        1
    ] * 3


def test_tools_of_one_name_are_told_apart(model):
    tools = [
        *(namespace(name, function("tide")) for name in ("sea", "mcp__bay__", "functions")),
        *map(function, ("tide", "sea__tide")),
    ]
    names = ["sea__tide", "mcp__bay__tide", "tide", "tide_2", "sea__tide_2"]
    output = model.respond("\n".join(map(tagged, names)), tools=tools).output
    assert [*listed(model)] == names
    assert [(each.namespace, each.name) for each in output] == [
        *((name, "tide") for name in ("sea", "mcp__bay__", "functions", None)),
        (None, "sea__tide"),
    ]


def test_a_deferred_tool_shows_once_it_is_found_or_if_nothing_could_find_it(model):
    tide = function("tide", defer_loading=True)
    found = [
        {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {}},
        {"type": "tool_search_output", "call_id": "a", "tools": [tide]},
    ]
    added = {"type": "additional_tools", "role": "developer", "tools": [function("wait")]}
    for tools, items, names in [
        ([SEARCH, tide], [], ["tool_search"]),
        ([SEARCH, tide], found * 2, ["tool_search", "tide"]),
        ([{"type": "tool_search"}, tide], [], ["tide"]),
        ([], [added], ["wait"]),
    ]:
        model.respond("q", tools=tools, input=[user("Go"), *items])
        assert [*listed(model)] == names


def test_hosted_tools_are_left_out(model):
    hosted = [
        {"type": "web_search_preview"},
        {"type": "mcp", "server_label": "a"},
        {"type": "code_interpreter", "container": "a"},
        {"type": "shell", "environment": {"type": "container_auto"}},
    ]
    assert (model.respond("q", tools=hosted).tools, model.prompt) == ([], "<user>Where?</user><assistant>")
    model.respond("q", tools=[function("a", allowed_callers=["programmatic"]), function("b")])
    assert [*listed(model)] == ["b"]


def test_tool_choice_picks_the_tools(model):
    web, note = {"type": "web_search"}, {"type": "custom", "name": "note"}
    tools = [
        web,
        note,
        {"type": "shell"},
        namespace("sea", function("a"), function("b")),
        namespace("bay", function("b")),
    ]

    def allowed(mode, *some):
        return {"type": "allowed_tools", "mode": mode, "tools": some}

    for choice, names, is_forced in [
        ("none", [], False),
        (note, ["note"], True),
        ({"type": "shell"}, ["shell"], True),
        (function("a"), ["sea__a"], True),
        (function("b", namespace="bay"), ["bay__b"], True),
        (function("sea.b"), ["sea__b"], True),
        (allowed("auto", web, {"type": "namespace", "name": "sea"}), ["sea__a", "sea__b"], False),
        (allowed("auto", web), [], False),
        (allowed("required", web, note), ["note"], True),
    ]:
        response = model.respond("q", tools=tools, tool_choice=choice, max_output_tokens=3)
        assert ([*listed(model)], response.output_text) == (names, "" if is_forced else "q")
    for choice, words in [
        (web, "demands the hosted tool `web_search`"),
        ({"type": "mcp", "server_label": "a"}, "demands the hosted tool `mcp`"),
        (allowed("required", web), "demands the hosted tool `web_search`"),
        (function("b"), "give its `namespace`"),
        (function("note"), "the `function` tool note, not in `tools`"),
        ("any", "`tool_choice` should be"),
    ]:
        assert words in model.refusal(tools=tools, tool_choice=choice)


def test_tools_that_cannot_be_offered_are_refused(model):
    indirect = [function("a", allowed_callers=["programmatic"])]
    many = [function(f"f{number}") for number in range(600)]
    for fields, words in [
        ({"tools": [{"type": "file_search"}], "tool_choice": "required"}, "the hosted tool `file_search`"),
        ({"tools": [{"type": "computer"}]}, "a `computer` tool is not supported"),
        ({"tools": [{"type": "function"}]}, "`tools.0.name` is required"),
        ({"tools": [function("a")] * 2}, "two are named a"),
        ({"tools": [namespace("a", *many), namespace("b", *many)]}, "at most 1024 tools"),
        ({"tools": [namespace("a" * 600, function("b" * 600))]}, "at most 1024 characters"),
        ({"tools": [custom("a", "regex", "(")]}, "the tool a"),
        ({"tools": [custom("a", "regex", "a" * 500_001)]}, "`regex` formats must have at most 500000"),
        ({"tools": indirect, "tool_choice": "required"}, "may call none of the `tools`"),
        ({"tools": indirect, "tool_choice": function("a")}, "add `direct` to its `allowed_callers`"),
    ]:
        assert words in model.refusal(**fields)


def test_what_codex_relays_outside_a_call_is_the_users(model):
    content = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": "Row"},
    ]
    message = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": content}
    model.respond("q", input=[message, {"type": "function_call_output", "name": "bell", "output": "Ding"}])
    assert model.prompt == (
        "<user>From the agent /root to /root/a:\nTask:\nRow</user>"
        "<user>Result of a tool: Ding</user><assistant>"
    )


def test_a_custom_tools_input_streams_whole_characters_wherever_it_is_cut():
    rng = random.Random(0)
    for _ in range(500):
        value = "".join(rng.choices('u"\\\n\0ø🌊 }', k=rng.randrange(12)))
        text = json.dumps({"input": value}, ensure_ascii=rng.random() < 0.7, indent=rng.choice([None, 1]))
        cuts = sorted(rng.choices(range(len(text)), k=rng.randrange(len(text))))
        decoder = OnlyValue()
        parts = [decoder.add(text[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(parts) == value
