"""gpt-oss: a reply is a row of messages, each on a channel. A call is one that is addressed to a function."""

from launcher.chat.call_format import CallFormat
from launcher.chat.marks import NAME, anything, either, mark, maybe, optional
from launcher.chat.thinking import ThinkingMarks

_NEXT = optional("<|start|>assistant~")  # the prompt has that of the first message
_ADDRESS = mark(" to=functions.", NAME)
_CHANNEL = mark("<|channel|>", either("commentary", "analysis"))
_GAP = anything(r"[ \t\r\n]", " ")  # without which a type would be a part of the name
_TYPE = either(" <|constrain|>~json", mark(_GAP, "~", either("json", "code")), "")
_FIELD = anything(r"[^<\n]{0,1100}+")

HARMONY = CallFormat(
    "harmony",
    opening=_NEXT,
    head=mark(
        either(mark(_CHANNEL, _ADDRESS, maybe(_CHANNEL)), mark(_ADDRESS, "~", _CHANNEL)),
        _TYPE,
        "~<|message|>",
    ),
    closing=mark(optional(either("<|call|>", "<|end|>"))),
)

CHANNELS = ThinkingMarks(
    opening=mark(_NEXT, "<|channel|>analysis<|message|>"),
    closing="<|end|>",
    before_words=mark(_NEXT, "<|channel|>", either("final", "commentary"), maybe(_TYPE), "<|message|>"),
    after_words="<|end|>",
    header=either(
        mark("<|start|>", _FIELD), mark("<|channel|>", _FIELD, maybe("<|constrain|>", _FIELD), "<|message|>")
    ),
)
