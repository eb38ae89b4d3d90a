"""A Python list of calls, [NAME(KEY="TEXT", KEY=5)]: the whole reply of Llama 4, and between tags in LFM2."""

from dataclasses import replace

from launcher.chat.call_format import CallFormat, Members
from launcher.chat.marks import NAME, mark, maybe

LFM2 = CallFormat(
    "lfm2",
    opening=mark("<|tool_call_start|>~[~"),
    head=mark(NAME, "("),
    separator=mark("~, "),
    closing=mark("~", maybe(",~"), "]~<|tool_call_end|>"),
    name_character=r"[^\s<>\[\]{}(),\x22\x27]",
    members=Members(
        before_name=mark("~"),
        name=r"[^\s=,()]+",
        after_name=mark("~=~"),
        between=mark("~, "),
        closing=mark("~", maybe(",~"), ")"),
    ),
    is_python=True,
    write_value=repr,
)

PYTHONIC = replace(
    LFM2,
    name="pythonic",
    opening=mark(maybe("<|python_start|>~"), "[~"),
    closing=mark("~", maybe(",~"), "]", maybe("~<|python_end|>")),
    is_only_at_start=True,
)
