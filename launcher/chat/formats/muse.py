"""Muse Glimmer: a reply is a row of messages, each to the model itself, to the user or to a tool."""

from launcher.chat.call_format import CallFormat, Members
from launcher.chat.marks import NAME, Mark, anything, either, mark, maybe, optional
from launcher.chat.thinking import ThinkingMarks

_START = mark("<|start|>assistant")
_NEXT = optional(_START)  # the prompt has that of the first message
_OPENING = mark(" to=", NAME, "~<|message|>~<atem:function_calls>\n")
_CLOSING = mark("\n</atem:function_calls>")

MUSE = CallFormat(
    "muse",
    opening=mark(_NEXT, _OPENING),
    head=mark('<atem:invoke name="', NAME, '">'),
    separator=either(mark(_CLOSING, "~<|eom|>", _START, _OPENING), "~"),
    closing=mark(_CLOSING, maybe("~<|eom|>")),
    reserved_names=("self", "user"),
    doubles_names=True,  # its template shows the tool `f` as the recipient `f.*`
    members=Members(
        before_name=mark('\n<atem:parameter name="'),
        name=r"[^\x22<>\n]+",
        after_name=mark('">'),
        between=Mark(),
        closing=mark("\n</atem:invoke>"),
        value_end="</atem:parameter>",
    ),
    is_python=True,
)

RECIPIENTS = ThinkingMarks(
    opening=mark(_NEXT, " to=self<|message|>"),
    closing="<|eom|>",
    before_words=mark(_NEXT, either(" to=user", ""), "<|message|>"),
    after_words="<|eom|>",
    header=either(
        mark("<|start|>", anything(r"[^<\n]{0,1100}+")),
        mark(" to=", anything(r"[^<\s]{0,1100}+"), "<|message|>"),
    ),
)
