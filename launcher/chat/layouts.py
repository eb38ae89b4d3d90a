"""Ways to rearrange a chat, with every word kept, for a template that would refuse or drop some of it."""

import hashlib
from collections.abc import Sequence
from itertools import groupby, takewhile

from launcher.chat.call_format import CallFormat
from launcher.chat.messages import Message
from launcher.chat.templates import call_of

Chat = Sequence[Message]

_SYSTEM_ROLES = ("system", "developer")


def said(role: str, *texts: str) -> Message:
    return Message(role=role, content="\n\n".join(filter(None, texts)))


def _answered_id(result: Message) -> str:
    return str((result.model_extra or {}).get("tool_call_id") or "")


def _labelled(message: Message) -> str:
    return f"{message.role.capitalize()}: {message.text}"


def with_short_ids(chat: Chat) -> Chat:
    """Mistral's templates insist on ids of nine letters or digits."""

    def short(call_id: str) -> str:
        fits = len(call_id) == 9 and call_id.isalnum()
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def renamed(message: Message) -> Message:
        if message.role == "tool":
            return message.model_copy(update={"tool_call_id": short(_answered_id(message))})
        calls = [call.model_copy(update={"id": short(call.id)}) for call in message.tool_calls or ()]
        return message.model_copy(update={"tool_calls": calls}) if calls else message

    return [renamed(message) for message in chat]


def with_one_call_a_turn(chat: Chat) -> Chat:
    """Each call is followed by its own result, as Llama 3's templates demand."""
    turns: list[Message] = []
    waiting: list[Message] = []  # the calls of the last turn that have not been placed, in reverse
    for message in chat:
        if message.role == "tool":
            if waiting and turns[-1].role == "tool":
                turns.append(waiting.pop())
            turns.append(message)
            continue
        calls = message.tool_calls or []
        turns += [*waiting[::-1], message.model_copy(update={"tool_calls": calls[:1]}) if calls else message]
        waiting = [Message(role=message.role, tool_calls=[call]) for call in reversed(calls[1:])]
    return turns + waiting[::-1]


def with_results_in_order(chat: Chat) -> Chat:
    """Some templates show no ids, so that only its place says which call a result answers."""
    turns: list[Message] = []
    for are_results, group in groupby(chat, lambda message: message.role == "tool"):
        calls = (turns[-1].tool_calls or []) if turns and are_results else []
        places = {call.id: place for place, call in enumerate(calls)}
        turns += sorted(group, key=lambda message: places.get(_answered_id(message), len(calls)))
    return turns


def with_words_before_calls(chat: Chat) -> Chat:
    """What the assistant said as it called a tool gets a turn of its own."""
    turns: list[Message] = []
    for message in chat:
        if message.tool_calls and message.text:
            turns += [said(message.role, message.text), message.model_copy(update={"content": None})]
        else:
            turns.append(message)
    return turns


def with_words_in_the_question(chat: Chat) -> Chat:
    """Where no turn may come between a question and a call, those words are quoted after the question."""
    turns: list[Message] = []
    quotes: dict[int, list[str]] = {}
    question = None
    for message in chat:
        if message.role == "user":
            question = len(turns)
        elif message.tool_calls and message.text and question is not None:
            quotes.setdefault(question, []).append(_labelled(message))
            message = message.model_copy(update={"content": None})
        turns.append(message)
    for place, words in quotes.items():
        turns[place] = said("user", turns[place].text, *words)
    return turns


def with_questions_in_results(chat: Chat) -> Chat:
    """Where only the assistant may follow a result, what the user says there is quoted after it."""
    turns: list[Message] = []
    for message in chat:
        if message.role == "user" and turns and turns[-1].role == "tool":
            turns[-1] = turns[-1].model_copy(update={"content": f"{turns[-1].text}\n\n{_labelled(message)}"})
        else:
            turns.append(message)
    return turns


def _with_calls_written(message: Message, calls: CallFormat) -> Message:
    functions = [call_of(call)["function"] for call in message.tool_calls or ()]
    written = calls.write([(each["name"], each["arguments"]) for each in functions]) if functions else ""
    content = "\n".join(filter(None, [message.text, written]))
    return message.model_copy(update={"content": content, "tool_calls": None}) if written else message


def with_calls_in_words(calls: CallFormat, chat: Chat) -> Chat:
    """Calls become the assistant's text, as the model would have written them."""
    return [_with_calls_written(message, calls) for message in chat]


def with_tools_in_words(calls: CallFormat, chat: Chat) -> Chat:
    """Calls become the assistant's text, and results the user's."""
    names = {call.id: call.function.name for message in chat for call in message.tool_calls or ()}

    def result(message: Message) -> str:
        name = names.get(_answered_id(message))
        return f"Result of {f'the {name}' if name else 'a'} tool: {message.text}"

    turns: list[Message] = []
    for are_results, group in groupby(chat, lambda message: message.role == "tool"):
        if are_results:
            turns.append(said("user", *map(result, group)))
        else:
            turns += with_calls_in_words(calls, list(group))
    return turns


def with_alternating_turns(chat: Chat) -> Chat:
    """At most one system message, then the user and the assistant in turn. Calls and results stay."""
    opening = list(takewhile(lambda message: message.role in _SYSTEM_ROLES, chat))
    rest = [
        message if message.role in ("user", "assistant", "tool") else said("user", _labelled(message))
        for message in chat[len(opening) :]
    ]
    if not rest or rest[0].role != "user":
        rest.insert(0, said("user"))
    turns = [said("system", *(message.text for message in opening))] if opening else []
    for role, group in groupby(rest, lambda message: "tool" if message.tool_calls else message.role):
        alike = list(group)
        turns += alike if role == "tool" or len(alike) == 1 else [said(role, *(each.text for each in alike))]
    return turns


def without_system_turn(chat: Chat) -> Chat:
    """For a chat whose turns alternate: the system message opens the first question."""
    if chat[0].role != "system":
        return chat
    return [said("user", chat[0].text, chat[1].text), *chat[2:]]


def as_one_question(chat: Chat) -> Chat:
    """The last resort, for a template that shows only the latest exchange."""
    ending = [chat[-1]] if chat[-1].role == "assistant" else []
    return [said("user", *map(_labelled, chat[: len(chat) - len(ending)])), *ending]
