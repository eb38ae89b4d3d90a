"""JSON behind a tag, as in Hermes, Qwen 2.5 and 3, Granite, and Mistral's list."""

import re

from launcher.chat.call_format import CallFormat
from launcher.chat.formats.json_calls import json_calls
from launcher.chat.marks import either, exact, mark, maybe

_TAG = r"<[^<>\s]*(?i:call|tool)[^<>\s]*>|\[TOOL_CALLS\]"
_CALL = re.compile(
    rf'(?P<tag>{_TAG})(?P<gap>\s*)(?P<list>\[\s*)?\{{[^{{}}]*"(?P<key>arguments|parameters)":\s*\{{[^{{}}]*\}}'
    r"[^{}]*\}\s*\]?\s*(?P<end></[^<>\s]+>|<[^<>\s]*(?i:call|tool)[^<>\s]*(?:end|suffix)[^<>\s]*>)?"
)


def tagged(
    name: str, tag: str, end: str = "", gap: str = "", in_list: bool = False, key: str = "arguments"
) -> CallFormat:
    opening, closing = (either("[~", ""), either("~]", "")) if in_list else (maybe("[~"), maybe("~]"))
    opening, closing = (
        mark(exact(tag), gap + "~", opening),
        mark(closing, (gap + "~") * bool(end), exact(end)),
    )
    separator = either("~, " if in_list else mark(closing, "\n", opening), "~,~", "~")
    return json_calls(name, opening, key, separator=separator, closing=closing)


HERMES = tagged("hermes", "<tool_call>", "</tool_call>", gap="\n")
MISTRAL_LIST = tagged("mistral-list", "[TOOL_CALLS]", in_list=True)
GRANITE3 = tagged("granite3", "<|tool_call|>", in_list=True)


def tagged_as_in(text: str, name: str) -> CallFormat | None:
    """The format of this tool's call, whose arguments hold no object."""
    call = next((each for each in _CALL.finditer(text) if re.search(rf'"name":\s*"{name}"', each[0])), None)
    if call is None:
        return None
    end = call["end"] if call["end"] and re.search("(?i)call|tool", call["end"]) else ""
    return tagged("tagged", call["tag"], end, call["gap"], bool(call["list"]), call["key"])
