"""A chat's prompt, with every message in it.

A template may refuse a chat, or leave some of it out without a word. So the chat is first rendered with a
mark in each message. If one is missing, the next layout is tried, from the chat as it is to plain turns.
"""

import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from launcher.front.core import chat_layouts as layouts
from launcher.front.core.chat_layouts import Chat, said
from launcher.front.core.chat_templates import ChatTemplate, ChatTemplates, Json, TemplateLimitError
from launcher.front.core.errors import ApiError, template_error
from launcher.front.core.messages import Message, PastFunction, PastToolCall

Step = Callable[[Chat], Chat]


class CallFormat(NamedTuple):
    """How a model writes a call: `opening`, then {"name": NAME, key: {...}}, alone or in a list."""

    opening: str = ""
    key: str = "parameters"
    in_list: bool = False
    has_id: bool = False  # which follows the arguments
    is_native: bool = False


PLAIN_CALLS = CallFormat()  # what a model is told to write if its template has no format that we can read


class ChatPrompt(NamedTuple):
    text: str
    calls: CallFormat


@dataclass(frozen=True)
class ChatRequest:
    messages: Chat
    variables: Json
    continues: bool = False  # the last message is left open
    tools: list[Json] | None = None
    instruction: str = ""  # on how to call a tool, for a template that gives none
    tool_prompt: str = ""  # the client's own instruction, for any template


@dataclass(frozen=True)
class _Layout:
    template: ChatTemplate
    steps: tuple[Step, ...] = ()
    calls: CallFormat = PLAIN_CALLS

    def render(self, request: ChatRequest) -> str:
        """Raises the template's error, or one that names what the template left out."""
        chat = request.messages
        for step in self.steps:
            chat = step(chat)
        arranged = replace(request, messages=chat)
        marks = _Marks()
        marks.check(self._render(marks.put_in(arranged, self.calls.is_native)))
        return self._render(arranged)

    def _render(self, request: ChatRequest) -> str:
        is_native = self.calls.is_native
        instruction = request.tool_prompt or ("" if is_native else request.instruction)
        return self.template.render(
            request.messages, request.variables, request.tools, instruction, request.continues, is_native
        )


class _Marks:
    def __init__(self) -> None:
        self._stem = f"m{uuid.uuid4().hex[:12]}"
        self._places: list[str] = []

    def put_in(self, request: ChatRequest, in_tools: bool) -> ChatRequest:
        tools = request.tools
        if tools and in_tools:
            function = tools[-1]["function"]
            marked = {**function, "name": function["name"] + self._next("the tools")}
            tools = [*tools[:-1], {**tools[-1], "function": marked}]
        return replace(request, messages=[*map(self._marked, request.messages)], tools=tools)

    def _marked(self, message: Message) -> Message:
        changes: Json = {}
        if message.text or message.role == "tool":
            changes["content"] = message.text + self._next(f"a message of the role `{message.role}`")
        if message.tool_calls:
            changes["tool_calls"] = [*map(self._marked_call, message.tool_calls)]
        return message.model_copy(update=changes)

    def _marked_call(self, call: PastToolCall) -> PastToolCall:
        name = call.function.name + self._next("a tool call")
        return call.model_copy(update={"function": call.function.model_copy(update={"name": name})})

    def _next(self, place: str) -> str:
        self._places.append(place)
        return f"{self._stem}{len(self._places)}x"

    def check(self, text: str) -> None:
        found = set(re.findall(rf"{self._stem}([0-9]+)x", text))
        for number, place in enumerate(self._places, 1):
            if str(number) not in found:
                raise template_error(f"the model's chat template leaves out {place}: use /v1/completions")


def write_prompt(templates: ChatTemplates, request: ChatRequest) -> ChatPrompt:
    refusal = None
    for layout in _layouts(templates, request):
        try:
            return ChatPrompt(layout.render(request), layout.calls)
        except TemplateLimitError:
            raise
        except ApiError as error:
            refusal = refusal or str(error)
    raise ApiError(422, "template_error", str(refusal))


def _layouts(templates: ChatTemplates, request: ChatRequest) -> Iterator[_Layout]:
    has_traffic = any(message.tool_calls or message.role == "tool" for message in request.messages)
    if request.tools or has_traffic:
        template = templates.choose(with_tools=bool(request.tools))
        if calls := _call_format(template):
            yield _Layout(template, (), calls)
            yield _Layout(template, _native_steps(template, calls), calls)
        elif template.shows_calls and not request.tools:
            yield _Layout(template)
    template = templates.choose(with_tools=False)
    steps: tuple[Step, ...] = (layouts.with_tools_in_words,)
    yield _Layout(template, steps)
    yield _Layout(template, (*steps, layouts.with_alternating_turns))
    yield _Layout(template, (*steps, layouts.with_alternating_turns, layouts.without_system_turn))
    yield _Layout(template, (*steps, layouts.as_one_question))


# A template's habits are learnt from what it makes of small chats.

_PROBE_ID = "probe0001"
_PROBE_SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number"}}}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "Probes", "parameters": _PROBE_SCHEMA}}
]
_PROBE_CALL = re.compile(
    r"(?P<opening>(?:<[^<>\s]*tool_call[^<>\s]*>|\[TOOL_CALLS\])\s*)?(?P<list>\[\s*)?"
    r'\{\s*"name":\s*"probe",\s*"(?P<key>arguments|parameters)":\s*\{\s*"x":\s*1\s*\}(?P<id>,\s*"id")?'
)


def _probe_exchange(count: int, words: str | None) -> list[Message]:
    call = PastToolCall(id=_PROBE_ID, function=PastFunction(name="probe", arguments={"x": 1}))
    result = Message.model_validate({"role": "tool", "content": "Done", "tool_call_id": _PROBE_ID})
    calling = Message(role="assistant", content=words, tool_calls=[call] * count)
    return [said("user", "Probe"), calling, *[result] * count]


def _try(layout: _Layout, chat: Chat) -> str:
    try:
        return layout.render(ChatRequest(chat, {}, tools=_PROBE_TOOLS))
    except ApiError:
        return ""


@lru_cache(maxsize=8)
def _call_format(template: ChatTemplate) -> CallFormat | None:
    """The template's own format, if it lists tools, shows results, and writes a call as JSON."""
    if not (template.shows_tools and template.shows_calls):
        return None
    call = _PROBE_CALL.search(
        _try(_Layout(template, (), CallFormat(is_native=True)), _probe_exchange(1, None))
    )
    if call is None:
        return None
    return CallFormat(
        call["opening"] or "", call["key"], bool(call["list"]), bool(call["id"]), is_native=True
    )


@lru_cache(maxsize=8)
def _native_steps(template: ChatTemplate, calls: CallFormat) -> tuple[Step, ...]:
    """The least rearranging with which the template shows all of a demanding chat."""
    exchange = _probe_exchange(2, "Probing")
    chat = [said("system", "Be brief"), *exchange, said("assistant", "Probed"), *exchange]
    always: tuple[Step, ...] = (layouts.with_short_ids, layouts.with_alternating_turns)
    for_words = [(), (layouts.with_words_before_calls,), (layouts.with_words_in_the_question,)]
    for_calls = [(), (layouts.with_results_in_order, layouts.with_one_call_a_turn)]
    for_system = [(), (layouts.without_system_turn,)]
    for system, words, several in product(for_system, for_words, for_calls):
        steps = (*always, *system, *words, *several)
        if _try(_Layout(template, steps, calls), chat):
            return steps
    return always
