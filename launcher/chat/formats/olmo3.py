"""Olmo 3: Python's calls, one to a line, between <function_calls> and </function_calls>."""

from dataclasses import replace

from launcher.chat.formats.pythonic import LFM2
from launcher.chat.marks import either, mark
from launcher.chat.sandbox import template_json

OLMO3 = replace(
    LFM2,
    name="olmo3",
    opening=mark("<function_calls>~"),
    separator=either("\n", "~,~"),
    closing=mark("~</function_calls>"),
    write_value=template_json,
)
