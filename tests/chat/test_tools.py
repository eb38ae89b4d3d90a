"""Which tools a chat's body offers."""

import pytest

from launcher.chat.errors import ToolError
from launcher.chat.formats import FORMATS
from launcher.front.core.bodies import parse
from launcher.front.openai.bodies import ChatBody
from launcher.settings.table import CALL_FORMATS


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def offer(**fields):
    return parse(ChatBody, {"messages": [{"role": "user", "content": "Hi"}], **fields}).conversation().offer


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(tool, names)]}}


@pytest.mark.parametrize(
    ("choice", "names", "is_optional"),
    [
        ("auto", "abc", True),
        (None, "abc", True),
        ("required", "abc", False),
        ("b", "b", False),
        ({"type": "function", "function": {"name": "a"}}, "a", False),
        (allowed("auto", "c", "a"), "ac", True),
        (allowed("required", "b", "c"), "bc", False),
    ],
)
def test_the_choice_decides_which_tools_may_be_called(choice, names, is_optional):
    offered = offer(tools=[*map(tool, "abc")], tool_choice=choice)
    assert ("".join(each.name for each in offered.tools), offered.is_optional) == (names, is_optional)


def test_nothing_is_offered_without_tools_or_with_the_choice_none():
    assert offer() is offer(tools=[]) is offer(tools=[tool("a")], tool_choice="none") is None
    assert offer(tools=[tool("a")], tool_choice=allowed("auto")) is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [tool("a"), tool("a")]}, "a name of its own"),
        ({"tools": [tool("no_tool")]}, "other than `no_tool`"),
        ({"tool_choice": "required"}, "there are no `tools`"),
        ({"tool_choice": "a"}, "name a not found"),
        ({"tools": [tool("a")], "tool_choice": allowed("auto", "b")}, "name b not found"),
        ({"tools": [tool("a", {"type": "string"})]}, "must be a schema of type `object`"),
    ],
)
def test_an_impossible_offer_is_refused(fields, cause):
    with pytest.raises(ToolError, match=cause):
        offer(**fields)


def test_the_setting_lists_every_format():
    assert tuple(FORMATS) == CALL_FORMATS
