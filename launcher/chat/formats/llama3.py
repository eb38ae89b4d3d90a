"""Llama 3 replies with nothing but {"name": NAME, "parameters": {...}}, or marks it with a tag."""

from launcher.chat.formats.json_calls import json_calls
from launcher.chat.marks import either, mark, maybe

LLAMA3 = json_calls(
    "llama3",
    opening=mark("<|python_tag|>~", maybe("[~")),
    key="parameters",
    bare_opening=maybe("[~"),
    separator=either("~; ", "~,~", "~"),
    closing=maybe("~]"),
)
