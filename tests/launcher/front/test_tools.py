import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from launcher.chat.tools import CallReader, ToolOffer
from launcher.front.core.bodies import parse
from launcher.front.core.errors import ApiError
from launcher.front.openai.bodies import ChatBody


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def offer(**fields):
    return ToolOffer.of(parse(ChatBody, {"messages": [{"role": "user", "content": "Hi"}], **fields}))


def allows(tools, call, **fields):
    return Draft202012Validator(offer(tools=tools, **fields).grammar().value).is_valid(call)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("auto", ["a", "b"]),
        (None, ["a", "b"]),
        ("required", ["a", "b"]),
        ("b", ["b"]),
        ({"type": "function", "function": {"name": "a"}}, ["a"]),
    ],
)
def test_the_choice_decides_which_calls_the_grammar_allows(choice, names):
    calls = [{"name": "a", "parameters": {}}, {"name": "b", "parameters": {}}, {"name": "no_tool"}]
    assert [
        each["name"] for each in calls if allows([tool("a"), tool("b")], each, tool_choice=choice)
    ] == names


def test_nothing_is_offered_without_tools_or_with_the_choice_none():
    assert offer() is offer(tools=[]) is offer(tools=[tool("a")], tool_choice="none") is None


def test_each_tool_keeps_its_own_definitions():
    def holding(kind):
        properties = {"x": {"$ref": "#/$defs/X"}, "next": {"$ref": "#"}}
        return {"$id": "urn:tool", "properties": properties, "$defs": {"X": {"type": kind}}}

    tools = [tool("count", holding("integer")), tool("say", holding("string"))]
    assert allows(tools, {"name": "count", "parameters": {"x": 1, "next": {"x": 2}}})
    assert allows(tools, {"name": "say", "parameters": {"x": "one"}})
    assert not allows(tools, {"name": "count", "parameters": {"next": {"x": "two"}}})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [tool("a"), tool("a")]}, "a name of its own"),
        ({"tools": [tool("no_tool")]}, "other than `no_tool`"),
        ({"tool_choice": "required"}, "there are no `tools`"),
        ({"tool_choice": "a"}, "name a not found"),
        ({"tools": [tool("a", {"type": "string"})]}, "must be a schema of type `object`"),
    ],
)
def test_an_impossible_offer_is_refused(fields, cause):
    with pytest.raises(ApiError, match=cause):
        offer(**fields).grammar()


tricky_text = st.text('{}"\\ é\n', max_size=5)
arguments = st.dictionaries(
    tricky_text,
    st.recursive(
        tricky_text, lambda inner: st.lists(inner) | st.dictionaries(tricky_text, inner), max_leaves=4
    ),
)


@given(tricky_text, arguments, st.integers(1, 9), st.sampled_from([None, 1]))
def test_a_call_is_read_wherever_its_tokens_are_cut(name, arguments, size, indent):
    text = json.dumps({"name": name, "parameters": arguments}, indent=indent, ensure_ascii=False)
    reader = CallReader()
    read = "".join(reader.add(text[start : start + size]) for start in range(0, len(text), size))
    assert (reader.name, json.loads(read), reader.complete) == (name, arguments, True)


def test_a_call_that_is_cut_short_is_not_complete():
    reader = CallReader()
    assert reader.add('{"name": "a", "parameters": {"x": {"y": "}}"}') == '{"x": {"y": "}}"}'
    assert not reader.complete
