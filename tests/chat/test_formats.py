"""Replies as each family of models writes them, read wherever their tokens are cut."""

import random
from dataclasses import replace

import pytest

from launcher.chat.errors import AnswerError
from launcher.chat.formats import FORMATS
from launcher.chat.messages import Message
from launcher.chat.tools import Tool
from tests.support.writers import CHATML, Reply, asking, shaped, writer

TIDES = Tool("tides", parameters=shaped("port", port="string", days="integer", on="array", exact="boolean"))
NOW = Tool("now")
FIRST, SECOND = ("tides", {"days": 2, "port": "12", "on": ["a", None], "exact": True}), ("now", {})
JSON = '{"days": 2, "port": "12", "on": ["a", null], "exact": true}'
PYTHON = """tides(days=2, port='12', on=["a", None], exact=True), now()"""
NEXT = "<|eom|><|start|>assistant"


def invoking(name, to=None, **values):
    """A message of Muse Glimmer's to a tool."""
    lines = [f'<atem:parameter name="{key}">{value}</atem:parameter>\n' for key, value in values.items()]
    call = f'<atem:invoke name="{name}">\n{"".join(lines)}</atem:invoke>'
    return f" to={to or name}<|message|><atem:function_calls>\n{call}\n</atem:function_calls>"


CALLS = {
    "hermes": f'<tool_call>\n{{"name": "tides", "arguments": {JSON}}}\n</tool_call>\n'
    '<tool_call>{"arguments": {}, "name": "now"}</tool_call>',
    "llama3": f'<|python_tag|>{{"name": "tides", "parameters": {JSON}}}; '
    '{"type": "function", "name": "now", "parameters": {}}',
    "llama4": f'<|python_start|>{{"type": "function", "name": "tides", "parameters": {JSON}}}'
    '{"name": "now", "parameters": {}}<|python_end|>',
    "mistral-list": f'[TOOL_CALLS] [{{"name": "tides", "arguments": {JSON}, "id": "abc123def"}}, '
    '{"name": "now", "arguments": {}}]',
    "mistral": f"[TOOL_CALLS]tides[ARGS]{JSON}[TOOL_CALLS]now[CALL_ID]abc123def[ARGS]{{}}",
    "granite3": f'<|tool_call|>[{{"name": "tides", "arguments": {JSON}}}, '
    '{"name": "now", "arguments": {}}]',
    "qwen-xml": "<tool_call>\n<function=tides>\n<parameter=days>\n2\n</parameter>\n"
    "<parameter=port>\n12\n</parameter>\n"
    '<parameter=on>\n["a", null]\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n</function>\n'
    "</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:tides{days:2,port:<|"|>12<|"|>,on:[<|"|>a<|"|>,null],exact:true}<tool_call|>'
    "<|tool_call>call:now{}<tool_call|>",
    "glm": "<tool_call>tides\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n"
    '<arg_key>port</arg_key><arg_value>12</arg_value><arg_key>on</arg_key><arg_value>["a", null]</arg_value>'
    "<arg_key>exact</arg_key><arg_value>true</arg_value>\n</tool_call>\n<tool_call>now</tool_call>",
    "pythonic": f"[{PYTHON}]",
    "lfm2": f"<|tool_call_start|>[{PYTHON}]<|tool_call_end|>",
    "olmo3": f"<function_calls>{PYTHON.replace(', now', chr(10) + 'now')}</function_calls>",
    "muse": invoking("tides", days="2", port="12", on='["a", null]', exact="true") + NEXT + invoking("now"),
    "harmony": f"<|channel|>commentary to=functions.tides <|constrain|>json<|message|>{JSON}<|end|>"
    "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
    "plain": f'[{{"name": "tides", "parameters": {JSON}}}, {{"name": "now", "parameters": {{}}}}]',
}


def reply(name, text, *tools, seed=None, most=2000, **fields):
    model = writer().model(CHATML, call_format=name)
    rng = None if seed is None else random.Random(seed)
    return writer().reply(model, asking(*tools or (TIDES, NOW), **fields), text, rng, most)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("strict", "choice"), [(False, "auto"), (True, "auto"), (False, "required")])
def test_calls_are_read_as_they_were_written(name, strict, choice):
    tools = [tool._replace(strict=strict) for tool in (TIDES, NOW)]
    for seed in (None, 1, 2):
        assert reply(name, CALLS[name], *tools, choice=choice, seed=seed) == Reply(calls=[FIRST, SECOND])


@pytest.mark.parametrize("name", FORMATS)
def test_only_one_call_is_made_if_the_client_wants_no_more(name):
    for choice in ("auto", "required"):
        assert reply(name, CALLS[name], choice=choice, several=False)[:4] == ("", "", [FIRST], "tool_calls")


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"pythonic", "harmony", "muse"}))
def test_words_may_come_before_and_after(name):
    text = f"Let me see.\n{CALLS[name]}\nOne moment."
    assert reply(name, text) == Reply("", "Let me see.\nOne moment.", [FIRST, SECOND])


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_that_is_cut_anywhere_has_only_whole_calls(name):
    [tokens, _] = writer().write(None, CALLS[name])
    counts = set()
    for most in range(3, len(tokens)):
        cut = reply(name, CALLS[name], most=most)
        assert (cut.calls, cut.reason) == ([FIRST, SECOND][: len(cut.calls)], "length")
        assert "days" not in cut.content
        counts.add(len(cut.calls))
    assert counts >= {0, 1}


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"plain"}))
def test_json_that_is_only_shown_is_no_call(name):
    text = (
        'It would be:\n```json\n{"name": "tides", "arguments": {"port": "Oslo"}}\n```\nor [now()]. Shall I?'
    )
    assert reply(name, text) == Reply("", text, [], "stop")


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_of_a_tool_that_is_not_offered_is_no_call(name):
    assert reply(name, CALLS[name], Tool("other"))[2:] == ([], "stop", 0)


@pytest.mark.parametrize("name", FORMATS)
def test_marks_inside_an_argument_are_its_text(name):
    inner = "hermes" if name in ("qwen-xml", "gemma4", "glm", "muse") else name  # these have no escapes
    call = ("tides", {"port": f"<think>{CALLS[inner]}</think>"})
    assert reply(name, FORMATS[name].write([call])) == Reply(calls=[call])


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("string", " true\n", " true\n"),
        ("string", "", ""),
        ("boolean", "False", False),
        ("number", "1e3", 1000.0),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "007", "007"),
        ({"enum": ["1", "2"]}, "2", "2"),
        ("object", "{'a': [1, True]}", {"a": [1, True]}),
        ("integer", "many", "many"),
        ("array", "[1 2]", "[1 2]"),
        ("number", "NaN", "NaN"),
    ],
)
def test_a_value_between_xml_tags_is_typed_by_the_schema(kind, text, value):
    written = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    [(_, arguments)] = reply("qwen-xml", written, Tool("f", parameters=shaped(x=kind))).calls
    assert (arguments["x"], type(arguments["x"])) == (value, type(value))


def test_pythons_escapes_are_read_as_python_reads_them():
    assert reply("pythonic", r"[tides(port='\xf8\u00f8\'\101\d\n',)]").calls == [
        ("tides", {"port": "øø'A\\d\n"})
    ]


THOUGHT = "<|channel|>analysis<|message|>Use to=functions.now.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("<|channel|>final<|message|>At six.", "At six.", []),
        (
            "<|channel|>commentary<|message|>Looking.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}",
            "Looking.",
            [SECOND],
        ),
    ],
)
def test_harmonys_channels_are_thinking_words_and_calls(text, content, calls):
    for seed in (None, 1):
        assert reply("harmony", THOUGHT + text, seed=seed)[:3] == ("Use to=functions.now.", content, calls)


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("<|channel|>commentary to=functions.now<|channel|>commentary json<|message|>{}", ""),
        ("<|channel|>commentary to=functions.other <|constrain|>json<|message|>{}", "{}"),
    ],
    ids=["doubled", "of another tool"],
)
def test_no_header_of_harmony_is_content(text, content):
    assert reply("harmony", THOUGHT + text)[1:3] == (content, [SECOND] * (not content))
    [tokens, _] = writer().write(None, THOUGHT + text)
    assert {reply("harmony", THOUGHT + text, most=most).content for most in range(1, len(tokens) - 1)} == {""}


@pytest.mark.parametrize("strict", [False, True])
def test_pythons_long_strings_and_tuples_are_read(strict):
    text = '[tides(port="""a "b"\nc""", on=(1, \'\'\'\'\'\', ("", 2,)))]'
    wanted = [("tides", {"port": 'a "b"\nc', "on": [1, "", ["", 2]]})]
    for seed in (None, 1, 2):
        assert reply("pythonic", text, TIDES._replace(strict=strict), seed=seed) == Reply(calls=wanted)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_qwen3_coder_may_forget_its_first_tag(choice):
    bare, words = "<function=now>\n</function>\n</tool_call>", "I will look." * (choice == "auto")
    assert reply("qwen-xml", f"{words}\n\n{bare}\n{bare}", choice=choice) == Reply("", words, [SECOND] * 2)


@pytest.mark.parametrize(
    ("name", "text"), [("llama3", ' {"name": "now", "parameters": {}}'), ("pythonic", " [now()]")]
)
def test_a_continued_message_is_not_the_start_of_a_reply(name, text):
    chat = [*asking().messages, Message(role="assistant", content="You would write")]
    conversation = replace(asking(NOW), messages=chat, continues=True)
    assert writer().reply(writer().model(CHATML, call_format=name), conversation, text)[1:3] == (text, [])


def test_calls_before_a_stop_string_are_to_be_made():
    text = f"{CALLS['hermes']}\nObservation: {CALLS['hermes']}"
    assert reply("hermes", text, stops=["Observation"]) == Reply(calls=[FIRST, SECOND])


@pytest.mark.parametrize(("fields", "count"), [({}, 1), ({"several": True}, 3)])
def test_a_model_with_no_format_that_repeats_a_required_call_makes_it_once(fields, count):
    text = '{"name": "now", "parameters": {}}\n' * 3
    assert reply("plain", text, choice="required", **fields) == Reply(calls=[SECOND] * count)


@pytest.mark.parametrize("inner", ["...", "<parameter=port>\nOslo\n</parameter>"])
def test_a_function_with_neither_of_its_tags_is_an_example(inner):
    text = f"It goes so:\n```\n<function=tides>\n{inner}\n</function>\n```\nShall I?"
    assert reply("qwen-xml", text) == Reply("", text, [], "stop")


def test_parentheses_between_tags_are_no_list():
    tool = Tool("f", "", shaped("x", x={"anyOf": [{"enum": ["all"]}, {"type": "array"}]}), strict=True)
    text = "<tool_call>f<arg_key>x</arg_key><arg_value>(1, 2)</arg_value></tool_call>"
    assert reply("glm", text, tool).vetoes
    assert reply("glm", text, Tool("f", parameters=shaped(x="integer"))).calls == [("f", {"x": "(1, 2)"})]


@pytest.mark.parametrize("start", ["<|start|>assistant ", "<|start|>someone"])
def test_an_odd_header_hides_neither_thinking_nor_a_call(start):
    call = "<|channel|>commentary to=functions.now<|message|>{}"
    messages = ["<|channel|>final<|message|>So.", f"<|channel|>analysis<|message|>{call}", call]
    text = f"<|end|>{start}".join(messages)
    assert reply("harmony", text)[1:3] == ("So.", [SECOND])


@pytest.mark.parametrize("members", ['"type": "function_call", {}', '{}, "type": "function_call"'])
def test_a_call_may_have_any_type(members):
    inner = members.format('"name": "now", "arguments": {}')
    assert reply("hermes", f"<tool_call>{{{inner}}}</tool_call>") == Reply(calls=[SECOND])


TO_SELF = f" to=self<|message|>Perhaps{invoking('now').partition('|>')[2]}{NEXT}"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (" to=user<|message|>Set it to=5, or go to", "Set it to=5, or go to", []),
        ("<|message|>At six.", "At six.", []),
        (f" to=user<|message|>Looking.{NEXT}{invoking('now')}", "Looking.", [SECOND]),
        (invoking("now", to="user"), invoking("now").partition("|>")[2], []),
        (invoking("other"), invoking("other").partition("|>")[2], []),
    ],
    ids=["words", "no recipient", "words and a call", "a call that is only shown", "another tool"],
)
def test_muses_recipients_are_thinking_words_and_calls(text, content, calls):
    thought = "Perhaps" + invoking("now").partition("|>")[2]
    for seed in (None, 1):
        assert reply("muse", TO_SELF + text, seed=seed)[:3] == (thought, content, calls)
        assert reply("muse", text, seed=seed)[:3] == ("", content, calls)


def test_a_cut_reply_of_muses_has_all_its_words_and_no_header():
    text = f" to=self<|message|>Hm{NEXT} to=user<|message|>Go to sea"
    [tokens, _] = writer().write(None, text)
    contents = {reply("muse", text, most=most).content for most in range(1, len(tokens))}
    assert contents == {"", "Go", "Go to", "Go to sea"}


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (invoking("now.now"), [SECOND]),
        (
            invoking("now").replace("</atem:invoke>", '</atem:invoke><atem:invoke name="now"></atem:invoke>'),
            [SECOND] * 2,
        ),
    ],
    ids=["a doubled name", "two in one message"],
)
def test_muse_may_stray_from_its_template(text, calls, choice):
    assert reply("muse", text, choice=choice) == Reply(calls=calls)


def test_a_call_that_muse_sends_to_another_tool_is_still_held_to_its_schema():
    with pytest.raises(AnswerError, match="'port' is a required property"):
        reply("muse", invoking("tides", to="now"), TIDES._replace(strict=True), NOW)


@pytest.mark.parametrize("lead", ["", "<|python_start|><|python_end|>", "<|python_start|>So.<|python_end|>"])
def test_llama_4_may_write_its_json_after_its_tags_or_with_none(lead):
    text = lead + '{"name": "now", "parameters": {}}'
    assert reply("llama4", text) == Reply("", "So." * ("So." in lead), [SECOND])


def test_a_tool_with_the_name_of_one_of_muses_own_recipients_is_called_in_plain_json():
    assert reply("muse", '{"name": "self", "parameters": {}}', Tool("self")).calls == [("self", {})]
