"""Gemma 4: <|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:5}<tool_call|>."""

from typing import Any

from launcher.chat.call_format import CallFormat, Members
from launcher.chat.marks import NAME, mark, maybe
from launcher.chat.sandbox import template_json
from shard.grammar.rules import BARE_NAME

_QUOTE = '<|"|>'


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_written(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else template_json(value)


GEMMA4 = CallFormat(
    "gemma4",
    opening=mark("<|tool_call>~"),
    head=mark("call:~", NAME, "~{"),
    closing=mark("~<tool_call|>"),
    members=Members(
        before_name=mark("~", maybe(_QUOTE)),
        name=BARE_NAME,
        after_name=mark(maybe(_QUOTE), "~:~"),
        between=mark("~,~"),
        closing=mark("~", maybe(",~"), "}"),
    ),
    is_python=True,  # its template writes None
    quote=_QUOTE,
    write_value=_written,
)
