"""A chat's prompt, with every message in it.

A template may refuse a chat, or leave some of it out without a word. So the chat is first rendered with a
mark in each message. If one is missing, the next layout is tried, from the chat as it is to plain turns.
"""

import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from launcher.chat import layouts
from launcher.chat.call_format import CallFormat
from launcher.chat.conversation import Conversation
from launcher.chat.effort import thinking_variables
from launcher.chat.errors import TemplateError
from launcher.chat.formats import PLAIN, format_of_call, format_of_prompt
from launcher.chat.layouts import Chat, said
from launcher.chat.messages import Message, PastFunction, PastToolCall
from launcher.chat.templates import ChatTemplate, ChatTemplates, Json, TemplateLimitError
from launcher.chat.tools import Tool, ToolOffer

Step = Callable[[Chat], Chat]


class Prompt(NamedTuple):
    text: str
    calls: CallFormat  # in which the model is to write them


@dataclass(frozen=True)
class _Layout:
    template: ChatTemplate
    steps: tuple[Step, ...] = ()
    calls: CallFormat = PLAIN
    lists_tools: bool = False  # the template does, in its own way
    instructs: bool = False  # and says how to call them, unless the model knows
    tidies: bool = False  # their schemas, over which the template would stumble

    def render(self, conversation: Conversation) -> str:
        """Raises the template's error, or one that names what the template left out."""
        chat = conversation.messages
        for step in self.steps:
            chat = step(chat)
        tools, marks = conversation.offer.listing(self.tidies) if conversation.offer else None, _Marks()
        marked = marks.in_tools(tools) if tools and self.lists_tools else tools
        marks.check(self._render(conversation, marks.in_chat(chat), marked))
        return self._render(conversation, chat, tools)

    def _render(self, conversation: Conversation, chat: Chat, tools: list[Json] | None) -> str:
        instruction, offer = conversation.tool_prompt, conversation.offer
        if offer and not (instruction or self.instructs):
            instruction = offer.instruction(self.calls, conversation.is_binding)
        variables = {**thinking_variables(conversation, self.template), **conversation.variables}
        return self.template.render(
            chat, variables, tools, instruction, conversation.continues, self.lists_tools
        )


class _Marks:
    def __init__(self) -> None:
        self._stem = f"m{uuid.uuid4().hex[:12]}"
        self._places: list[str] = []

    def in_tools(self, tools: list[Json]) -> list[Json]:
        function = tools[-1]["function"]
        marked = {**function, "name": function["name"] + self._next("the tools")}
        return [*tools[:-1], {**tools[-1], "function": marked}]

    def in_chat(self, chat: Chat) -> Chat:
        return [*map(self._marked, chat)]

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
                raise TemplateError(f"the model's chat template leaves out {place}: use /v1/completions")


def write_prompt(
    templates: ChatTemplates,
    conversation: Conversation,
    chosen: CallFormat | None = None,
    has_token: Callable[[str], bool] = lambda _: False,
) -> Prompt:
    """`chosen` is a format to use in place of the template's."""
    refusal = None
    for layout in _layouts(templates, conversation, chosen, has_token):
        try:
            return Prompt(layout.render(conversation), layout.calls)
        except TemplateLimitError:
            raise
        except TemplateError as error:
            refusal = refusal or str(error)
    raise TemplateError(str(refusal))


def _layouts(
    templates: ChatTemplates,
    conversation: Conversation,
    chosen: CallFormat | None,
    has_token: Callable[[str], bool],
) -> Iterator[_Layout]:
    tools, calls = conversation.offer.tools if conversation.offer else (), chosen or PLAIN
    if not all(calls.can_spell(tool.name) for tool in tools):
        calls = PLAIN
    if tools or any(message.tool_calls or message.role == "tool" for message in conversation.messages):
        template = templates.choose(with_tools=bool(tools))
        written = _format_written(template)
        own = written or _format_expected(template, has_token)
        used = chosen or own
        if (
            used
            and used is not PLAIN
            and template.shows_tools
            and all(used.can_spell(each.name) for each in tools)
        ):
            is_own = own is not None and own.notation == used.notation and own.head == used.head
            listing = _Layout(template, (), used, lists_tools=True, instructs=is_own)
            for each in (listing, replace(listing, tidies=True))[: 1 + bool(tools)]:
                if written and is_own:
                    yield from _as_written(each)
                else:
                    yield replace(each, steps=(partial(layouts.with_calls_in_words, used),))
                yield from _in_words(each)
            calls = used
        elif template.shows_calls and not tools and not chosen:
            yield _Layout(template)
    plain = _Layout(templates.choose(with_tools=False), (), calls)
    if plain.template.shows_calls and any(each.thought and each.tool_calls for each in conversation.messages):
        # A result in the user's turn would make the template drop the thinking before it.
        yield replace(plain, steps=(partial(layouts.with_calls_in_words, calls),))
    yield from _in_words(plain)


def _as_written(layout: _Layout) -> Iterator[_Layout]:
    yield layout
    yield replace(layout, steps=(steps := _native_steps(layout)))
    yield replace(layout, steps=(*steps, layouts.with_questions_in_results))


def _in_words(layout: _Layout) -> Iterator[_Layout]:
    for steps in (
        (),
        (layouts.with_alternating_turns,),
        (layouts.with_alternating_turns, layouts.without_system_turn),
        (layouts.as_one_question,),
    ):
        yield replace(layout, steps=(partial(layouts.with_tools_in_words, layout.calls), *steps))


# A template's habits are learnt from what it makes of small chats.

_PROBE_ID = "probe0001"
_PROBE_SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number"}}}
_PROBE_OFFER = ToolOffer([Tool("probe", "Probes", _PROBE_SCHEMA)])


def _probe_exchange(count: int, words: str | None) -> list[Message]:
    call = PastToolCall(id=_PROBE_ID, function=PastFunction(name="probe", arguments={"x": 1}))
    result = Message.model_validate({"role": "tool", "content": "Done", "tool_call_id": _PROBE_ID})
    calling = Message(role="assistant", content=words, tool_calls=[call] * count)
    return [said("user", "Probe"), calling.model_copy(update={"reasoning": words}), *[result] * count]


def _try(layout: _Layout, chat: Chat) -> str:
    try:
        return layout.render(Conversation(chat, offer=_PROBE_OFFER))
    except TemplateError:
        return ""


@lru_cache(maxsize=8)
def _format_written(template: ChatTemplate) -> CallFormat | None:
    """The format in which the template writes a call, if it also lists tools and shows results."""
    layout, exchange = _Layout(template, lists_tools=True, instructs=True), _probe_exchange(1, None)
    text, prompt = _try(layout, exchange), _try(layout, exchange[:1])
    return format_of_call(text, "probe", prompt) if prompt and template.shows_tools else None


@lru_cache(maxsize=8)
def _format_expected(template: ChatTemplate, has_token: Callable[[str], bool]) -> CallFormat | None:
    text = _try(_Layout(template, lists_tools=True, instructs=True), [said("user", "Probe")])
    return format_of_prompt(text, has_token) if text and not template.shows_calls else None


@lru_cache(maxsize=8)
def _native_steps(layout: _Layout) -> tuple[Step, ...]:
    """The least rearranging with which the template shows all of a demanding chat."""
    exchange = _probe_exchange(2, "Probing")
    chat = [said("system", "Be brief"), *exchange, said("assistant", "Probed"), *exchange]
    always: tuple[Step, ...] = (layouts.with_short_ids, layouts.with_alternating_turns)
    for_words = [(), (layouts.with_words_before_calls,), (layouts.with_words_in_the_question,)]
    for_calls = [(), (layouts.with_results_in_order, layouts.with_one_call_a_turn)]
    for_system = [(), (layouts.without_system_turn,)]
    for system, words, several in product(for_system, for_words, for_calls):
        steps = (*always, *system, *words, *several)
        if _try(replace(layout, steps=steps), chat):
            return steps
    return always
