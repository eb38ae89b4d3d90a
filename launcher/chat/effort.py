"""The variables that tell a template whether the model is to think, and how hard."""

from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from launcher.chat.conversation import Conversation
from launcher.chat.errors import TemplateError
from launcher.chat.formats import channels_in
from launcher.chat.formats.harmony import CHANNELS
from launcher.chat.layouts import said
from launcher.chat.templates import ChatTemplate, Json

_SWITCHES = ("enable_thinking", "thinking")
_UP_TO = {"low_effort": "low", "medium_effort": "medium"}  # Nemotron 3 has a switch for thinking less
_EFFORT, _STRENGTH = "reasoning_effort", "reasoning_strength"  # the second is Muse Glimmer's name for it
_RANKS = {"none": 0, "no_think": -1, "minimal": 5, "low": 6, "medium": 7, "high": 8, "xhigh": 9, "max": 10}


def thinking_variables(conversation: Conversation, template: ChatTemplate) -> Json:
    effort, thinks = conversation.effort, conversation.thinks
    if thinks is None and effort is not None:
        thinks = effort != "none"
    switches = {} if thinks is None else {name: thinks for name in _SWITCHES if name in template.names}
    if effort is None:
        return switches
    for switch, most in _UP_TO.items():
        if switch in template.names and effort in _RANKS:
            switches[switch] = bool(thinks) and _RANKS[effort] <= _RANKS[most]
    name = _STRENGTH if _STRENGTH in template.names and _EFFORT not in template.names else _EFFORT
    return {**switches, name: _nearest(template, name, effort)}


@lru_cache(maxsize=64)
def _nearest(template: ChatTemplate, name: str, effort: str) -> str:
    """Clients choose from all the levels, and many a template refuses some of them."""
    if effort not in _RANKS or name not in template.names:
        return effort
    levels = _trained_levels(template, name)
    for level in sorted(levels, key=lambda each: (abs(_RANKS[each] - _RANKS[effort]), -_RANKS[each])):
        with suppress(TemplateError):
            template.render([said("user", "Probe")], {name: level})
            return level
    return effort


def _trained_levels(template: ChatTemplate, name: str) -> Collection[str]:
    """The templates of Muse Glimmer and gpt-oss refuse nothing, and write any word into the prompt."""
    if name == _STRENGTH:
        return ("low", "medium", "high", "xhigh")
    return ("low", "medium", "high") if channels_in(template.source) is CHANNELS else _RANKS
