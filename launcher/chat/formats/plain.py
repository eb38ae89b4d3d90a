"""What a model is told to write if it has no format of its own: bare JSON, anywhere in its reply."""

from launcher.chat.formats.json_calls import json_calls
from launcher.chat.marks import either, mark, maybe

PLAIN = json_calls(
    "plain",
    opening=mark(either("", "```~", "```json~", "<|python_tag|>~"), maybe("[~")),
    key="parameters",
    lists_several=True,
    separator=either("~, ", "~;~", "~"),
    closing=mark(maybe("~]"), maybe("~```")),
)
