"""Qwen3-Coder and Qwen3.5: <function=NAME><parameter=KEY>VALUE</parameter></function>, between tags."""

import re

from launcher.chat.call_format import CallFormat, Members
from launcher.chat.marks import NAME, Mark, either, exact, mark

_TAG = re.compile(r"<([^<>\s]*tool_call)>\s*<function=")


def _between(tag: str) -> CallFormat:
    opening, closing = mark(exact(f"<{tag}>"), "\n"), mark("\n", exact(f"</{tag}>"))
    return CallFormat(
        "qwen-xml",
        opening=opening,
        bare_opening=Mark(),  # Qwen3-Coder often forgets the first tag
        unopened_end=exact("</function>"),
        separator=mark(closing, "\n", either(opening, "")),
        head=mark("<function=", NAME, ">"),
        closing=closing,
        members=Members(
            before_name=mark("\n<parameter="),
            name=r"[^<>\n]+",
            after_name=mark(">"),
            between=Mark(),
            closing=mark("\n</function>"),
            value_end="</parameter>",
            is_padded=True,
        ),
        is_python=True,
    )


QWEN_XML = _between("tool_call")


def xml_as_in(text: str) -> CallFormat | None:
    """Seed-OSS has a tag of its own."""
    return _between(tag[1]) if (tag := _TAG.search(text)) else None
