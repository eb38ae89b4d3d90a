"""Llama 4 with its first template: JSON as in Llama 3, which is bare, between its tags, or after them."""

from launcher.chat.formats.json_calls import json_calls
from launcher.chat.marks import either, mark, maybe

TAGS = "<|python_start|><|python_end|>"  # as the template writes them, with the message's words between

LLAMA4 = json_calls(
    "llama4",
    opening=mark(either(mark("<|python_start|>~", maybe("<|python_end|>~")), "<|python_end|>~"), maybe("[~")),
    key="parameters",
    bare_opening=maybe("[~"),
    separator=either("~", "~;~", "~,~"),
    closing=mark(maybe("~]"), maybe("~<|python_end|>")),
)
