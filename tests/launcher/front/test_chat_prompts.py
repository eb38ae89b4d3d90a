"""No message vanishes from a prompt, and a template's own tool format is used where it has one."""

import json
from contextlib import suppress
from functools import lru_cache

import jinja2
import pytest

from launcher.chat.messages import Message
from launcher.chat.prompts import ChatRequest, write_prompt
from launcher.chat.templates import ChatTemplates
from launcher.front.core.errors import ApiError
from tests.support.http_cases import WEATHER
from tests.support.peers import peer
from tests.support.tool_templates import ALTERNATING, HERMES, LLAMA, MISTRAL, SILENT

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(content, *cities):
    calls = [
        {"id": f"call_{city}", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in cities
    ]
    return say("assistant", content, tool_calls=calls)


def result(city, text):
    return say("tool", text, tool_call_id=f"call_{city}")


ASKED = say("user", "Alpha?")
SIMPLE = [ASKED, calling(None, "Lyon"), result("Lyon", "Bravo")]
PARALLEL = [
    say("system", "Charlie"),
    ASKED,
    calling("Delta", "Lyon", "Nice"),
    result("Nice", "Echo"),
    result("Lyon", "Foxtrot"),
]
LONG = [
    *PARALLEL,
    say("assistant", "Golf"),
    say("user", "Hotel?"),
    calling("", "Metz"),
    result("Metz", "India"),
]
ODD = [
    say("developer", "Juliett"),
    say("system", "Kilo"),
    say("assistant", "Lima"),
    ASKED,
    say("user", "Mike"),
    say("critic", "November"),
    say("system", "Oscar"),
    *SIMPLE[1:],
    say("user", "Papa"),
]
CHATS = [SIMPLE, PARALLEL, LONG, ODD, [say("system", "Quebec"), ASKED], ODD[:7], [say("system", "Romeo")]]


@lru_cache(maxsize=1)
def compiled(template):
    return ChatTemplates({"chat_template": template, **SPECIAL})


def prompt(template, chat, tools=(WEATHER,), **fields):
    messages = [Message.model_validate(each) for each in chat]
    request = ChatRequest(messages, {}, tools=list(tools) or None, instruction="ORDER", **fields)
    return write_prompt(compiled(template), request)


def lost_words(template):
    lost = []
    for chat in CHATS:
        words = [each["content"] for each in chat if each["content"]]
        words += [call["id"][5:] for each in chat for call in each.get("tool_calls", ())]
        with_tools, without = prompt(template, chat).text, prompt(template, chat, ()).text
        lost += [word for word in [*words, "Sun?", "city"] if word not in with_tools]
        lost += [word for word in words if word not in without]
    return lost


@pytest.mark.parametrize(
    "template",
    [
        HERMES,
        LLAMA,
        MISTRAL,
        SILENT,
        ALTERNATING,
        "{{ messages[-1].content }}",
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}",
    ],
    ids=["hermes", "llama", "mistral", "silent", "alternating", "last only", "parts only"],
)
def test_every_message_reaches_the_prompt(template):
    assert lost_words(template) == []


def prompt_of_transformers(template, chat, tools):
    from transformers.utils.chat_template_utils import _compile_jinja_template

    variables = {"messages": chat, "tools": tools, "documents": None, **SPECIAL}
    return _compile_jinja_template(template).render(add_generation_prompt=True, **variables)


def real_templates(tools):
    """Those with which transformers can ask a question. Collections also hold templates for speech."""
    usable = {}
    for path in sorted(peer("chat-templates").glob("*.jinja")):
        template = path.read_text()
        with suppress(jinja2.TemplateError, TypeError):
            prompt_of_transformers(template, [ASKED], tools)
            usable[path.name] = template
    assert len(set(usable.values())) >= 50
    return usable.items()


@pytest.mark.slow
def test_every_message_reaches_the_prompt_of_each_real_template():
    assert {name: lost for name, template in real_templates(None) if (lost := lost_words(template))} == {}


@pytest.mark.slow
def test_a_real_template_with_its_own_format_gives_the_prompt_of_transformers():
    call = {
        "id": "abc123def",
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": "Rome"}},
    }
    chat = [ASKED, say("assistant", "", tool_calls=[call]), say("tool", "Sun", tool_call_id="abc123def")]
    openings = set()
    for name, template in real_templates([WEATHER]):
        ours = prompt(template, chat)
        if ours.calls.is_native:
            openings.add(ours.calls.opening.strip())
            assert ours.text == prompt_of_transformers(template, chat, [WEATHER]), name
    assert openings >= {"<tool_call>", "[TOOL_CALLS]", ""}


@pytest.mark.parametrize("chat", [SIMPLE, PARALLEL, LONG])
@pytest.mark.parametrize(
    ("template", "opening", "key"),
    [
        (HERMES, "<tool_call>\n", "arguments"),
        (LLAMA, "", "parameters"),
        (MISTRAL, "[TOOL_CALLS]", "arguments"),
    ],
    ids=["hermes", "llama", "mistral"],
)
def test_a_templates_own_format_is_used_with_no_order_of_ours(template, opening, key, chat):
    text, calls = prompt(template, chat)
    assert (calls.is_native, calls.opening, calls.key) == (True, opening, key)
    assert "ORDER" not in text and "Result of" not in text


def test_a_result_holds_only_the_result_even_beside_the_clients_own_instruction():
    text = prompt(HERMES, SIMPLE, tool_prompt="Pick one.").text
    assert "<tool>Bravo</tool>" in text and "<user>Alpha?\n---\nPick one.</user>" in text


def test_where_a_turn_holds_one_call_each_is_followed_by_its_own_result():
    text = prompt(LLAMA, PARALLEL).text
    places = [text.index(word) for word in ("Delta", "Lyon", "Foxtrot", "Nice", "Echo")]
    assert places == sorted(places)


def test_a_template_with_no_format_gets_calls_and_results_as_plain_turns():
    assert prompt(SILENT, SIMPLE).text == (
        f"<user>Alpha?\n---\n{json.dumps([WEATHER])}\nORDER"
        '<assistant>{"name": "weather", "parameters": {"city": "Lyon"}}'
        "<user>Result of the weather tool: Bravo<assistant>"
    )


@pytest.mark.parametrize("arguments", ["", " \n", "null", None])
def test_a_past_call_with_no_arguments_has_an_empty_object(arguments):
    call = say("assistant", None, tool_calls=[{"function": {"name": "now", "arguments": arguments}}])
    assert '"arguments": {}}' in prompt(HERMES, [ASKED, call, say("tool", "Noon")]).text


def test_a_template_that_shows_no_message_is_an_error():
    with pytest.raises(ApiError, match="leaves out a message of the role `user`"):
        prompt("{{ bos_token }}", [ASKED])


def test_a_template_that_calls_another_programs_function_is_an_error_that_names_it():
    with pytest.raises(ApiError, match="'pronounce' is undefined"):
        prompt("{{ pronounce(messages[0].content) }}", [ASKED])


@pytest.mark.parametrize("words", ["It is\n", "It is ", "It is\n\n\t", "It is"])
@pytest.mark.parametrize(("template", "is_trimmed"), [(HERMES, False), (LLAMA, True)], ids=["keeps", "trims"])
def test_a_continued_message_ends_as_its_template_writes_it(template, is_trimmed, words):
    text = prompt(template, [ASKED, say("assistant", words)], continues=True).text
    assert text.endswith("<assistant>" + (words.rstrip() if is_trimmed else words))
