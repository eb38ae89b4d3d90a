"""The formats of calls, and how a model's is recognised."""

from collections.abc import Callable

from launcher.chat.call_format import CallFormat
from launcher.chat.formats.gemma4 import GEMMA4
from launcher.chat.formats.glm import GLM
from launcher.chat.formats.harmony import CHANNELS, HARMONY
from launcher.chat.formats.llama3 import LLAMA3
from launcher.chat.formats.llama4 import LLAMA4, TAGS
from launcher.chat.formats.mistral import MISTRAL
from launcher.chat.formats.muse import MUSE, RECIPIENTS
from launcher.chat.formats.olmo3 import OLMO3
from launcher.chat.formats.plain import PLAIN
from launcher.chat.formats.pythonic import LFM2, PYTHONIC
from launcher.chat.formats.qwen_xml import QWEN_XML, xml_as_in
from launcher.chat.formats.tagged import GRANITE3, HERMES, MISTRAL_LIST, tagged, tagged_as_in
from launcher.chat.thinking import ThinkingMarks

_PROMPT_END = 10  # characters, by which it is found again in a longer chat

FORMATS = {
    each.name: each
    for each in (
        HERMES,
        LLAMA3,
        LLAMA4,
        MISTRAL_LIST,
        MISTRAL,
        GRANITE3,
        QWEN_XML,
        GEMMA4,
        GLM,
        PYTHONIC,
        LFM2,
        OLMO3,
        HARMONY,
        MUSE,
        PLAIN,
    )
}

_FIXED = (MISTRAL, GEMMA4, GLM, LFM2, OLMO3, HARMONY, MUSE, PYTHONIC)  # no template varies their tags


def channels_in(template: str, chosen: CallFormat | None = None) -> ThinkingMarks | None:
    """Where a reply is a row of messages, thinking and words have headers as calls do."""
    for calls, marks, sign in (
        (HARMONY, CHANNELS, "<|channel|>analysis"),
        (MUSE, RECIPIENTS, "to=self<|message|>"),
    ):
        if chosen is calls or sign in template:
            return marks
    return None


def format_of_call(text: str, name: str, prompt: str) -> CallFormat | None:
    """The format in which a template has written a call of this tool, in answer to the prompt."""
    candidates = (tagged_as_in(text, name), xml_as_in(text), *_FIXED)
    if found := next((each for each in candidates if each and each.is_used_in(text, name)), None):
        return found
    calls = PLAIN.reading(PLAIN.opening, PLAIN.head).finditer(text)
    if not (call := next((each for each in calls if each["name"] == name), None)):
        return None
    # Whatever stands between the prompt and bare JSON is the model's tag.
    lead = text[: call.start()].rpartition(prompt.rstrip()[-_PROMPT_END:])
    tag = lead[2].rpartition("think>")[2].strip().rpartition("\n")[2] if lead[1] else ""
    if tag == TAGS:
        return LLAMA4
    key = "arguments" if '"arguments"' in call[0] else "parameters"
    return tagged("tagged", tag, in_list="[" in call[0], key=key) if tag else LLAMA3


def format_of_prompt(text: str, has_token: Callable[[str], bool]) -> CallFormat | None:
    """For a template that lists tools, and expects past calls as the model's own text."""
    if "<|tool_list_start|>" in text or has_token("<|tool_call_start|>"):
        return LFM2
    if "<|tool_call|>" in text:
        return GRANITE3
    return HERMES if "<tool_call>" in text and '"name"' in text else None
