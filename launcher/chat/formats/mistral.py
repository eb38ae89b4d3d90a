"""Mistral since Small 3.2: [TOOL_CALLS]NAME[ARGS]{...}. Some releases put an id before the arguments."""

from launcher.chat.call_format import CallFormat
from launcher.chat.marks import NAME, anything, mark, maybe

MISTRAL = CallFormat(
    "mistral",
    opening=mark("[TOOL_CALLS]~"),
    head=mark(NAME, "~", maybe("[CALL_ID]", anything(r"[^\[]{0,64}")), "[ARGS]"),
)
