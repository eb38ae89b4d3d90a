"""No message vanishes from a prompt, and a template's own tool format is used where it has one."""

import json
from contextlib import suppress
from functools import lru_cache

import jinja2
import pytest

from launcher.chat.conversation import Conversation
from launcher.chat.errors import TemplateError
from launcher.chat.formats import FORMATS, PLAIN
from launcher.chat.messages import THOUGHT_KEYS, Message
from launcher.chat.prompts import write_prompt
from launcher.chat.templates import ChatTemplates
from launcher.chat.tools import Tool, ToolOffer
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
INTERRUPTED = [
    *SIMPLE,
    say("user", "Sierra?"),
    calling("", "Metz"),
    result("Metz", "Tango"),
    say("user", "Uniform?"),
]
CHATS = [
    SIMPLE,
    PARALLEL,
    LONG,
    INTERRUPTED,
    ODD,
    [say("system", "Quebec"), ASKED],
    ODD[:7],
    [say("system", "Romeo")],
]


@lru_cache(maxsize=1)
def compiled(template):
    return ChatTemplates({"chat_template": template, **SPECIAL})


def prompt(template, chat, tools=(WEATHER,), chosen=None, **fields):
    messages = [Message.model_validate(each) for each in chat]
    offer = ToolOffer.of([Tool(**tool["function"]) for tool in tools])
    return write_prompt(compiled(template), Conversation(messages, offer=offer, **fields), chosen)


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
        "function": {"name": "weather", "arguments": {"city": "Lyon"}},
    }
    chat = [ASKED, say("assistant", "", tool_calls=[call]), say("tool", "Sun", tool_call_id="abc123def")]
    formats = []
    for name, template in real_templates([WEATHER]):
        ours = prompt(template, chat)
        if ours.calls is not PLAIN and "Lyon" in (
            theirs := prompt_of_transformers(template, chat, [WEATHER])
        ):
            formats.append(ours.calls.name)
            assert ours.text == theirs, name
    assert set(formats) >= {"tagged", "llama3", "mistral", "qwen-xml", "gemma4", "glm", "lfm2", "harmony"}


@pytest.mark.slow
def test_a_real_template_keeps_its_format_however_a_chat_goes():
    for name, template in real_templates([WEATHER]):
        assert len({prompt(template, chat).calls.name for chat in CHATS}) == 1, name


@pytest.mark.parametrize("chat", [SIMPLE, PARALLEL, LONG, INTERRUPTED])
@pytest.mark.parametrize(
    ("template", "written"),
    [
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
        (LLAMA, '{"name": "f", "parameters": {}}'),
        (MISTRAL, '[TOOL_CALLS][{"name": "f", "arguments": {}}]'),
    ],
    ids=["hermes", "llama", "mistral"],
)
def test_a_templates_own_format_is_used_with_no_order_of_ours(template, written, chat):
    text, calls = prompt(template, chat)
    assert calls.write([("f", {})]) == written
    assert "reply only with" not in text and "Result of" not in text


@pytest.mark.parametrize("template", [HERMES, SILENT], ids=["another format", "none"])
def test_a_chosen_format_is_the_only_one_that_the_model_sees(template):
    text, calls = prompt(template, SIMPLE, chosen=FORMATS["mistral"])
    assert calls is FORMATS["mistral"] and "<tool_call>" not in text
    assert "[TOOL_CALLS]NAME[ARGS]" in text and '[TOOL_CALLS]weather[ARGS]{"city": "Lyon"}' in text


def test_a_result_holds_only_the_result_even_beside_the_clients_own_instruction():
    text = prompt(HERMES, SIMPLE, tool_prompt="Pick one.").text
    assert "<tool>Bravo</tool>" in text and "<user>Alpha?\n---\nPick one.</user>" in text


def test_where_a_turn_holds_one_call_each_is_followed_by_its_own_result():
    text = prompt(LLAMA, PARALLEL).text
    places = [text.index(word) for word in ("Delta", "Lyon", "Foxtrot", "Nice", "Echo")]
    assert places == sorted(places)


def test_a_template_with_no_format_gets_calls_and_results_as_plain_turns():
    assert prompt(SILENT, SIMPLE, tool_prompt="ORDER").text == (
        f"<user>Alpha?\n---\n{json.dumps([WEATHER])}\nORDER"
        '<assistant>{"name": "weather", "parameters": {"city": "Lyon"}}'
        "<user>Result of the weather tool: Bravo<assistant>"
    )


@pytest.mark.parametrize("arguments", ["", " \n", "null", None])
def test_a_past_call_with_no_arguments_has_an_empty_object(arguments):
    call = say("assistant", None, tool_calls=[{"function": {"name": "now", "arguments": arguments}}])
    assert '"arguments": {}}' in prompt(HERMES, [ASKED, call, say("tool", "Noon")]).text


def test_a_template_that_shows_no_message_is_an_error():
    with pytest.raises(TemplateError, match="leaves out a message of the role `user`"):
        prompt("{{ bos_token }}", [ASKED])


def test_a_template_that_calls_another_programs_function_is_an_error_that_names_it():
    with pytest.raises(TemplateError, match="'pronounce' is undefined"):
        prompt("{{ pronounce(messages[0].content) }}", [ASKED])


@pytest.mark.parametrize("words", ["It is\n", "It is ", "It is\n\n\t", "It is"])
@pytest.mark.parametrize(("template", "is_trimmed"), [(HERMES, False), (LLAMA, True)], ids=["keeps", "trims"])
def test_a_continued_message_ends_as_its_template_writes_it(template, is_trimmed, words):
    text = prompt(template, [ASKED, say("assistant", words)], continues=True).text
    assert text.endswith("<assistant>" + (words.rstrip() if is_trimmed else words))


@pytest.mark.parametrize("lead", ["<|action|><|plugin|>\n", "functools"])
def test_whatever_a_template_puts_before_bare_json_is_its_tag(lead):
    template = LLAMA.replace("{% set call =", lead + "{% set call =")
    assert prompt(template, SIMPLE).calls.write([("f", {})]).startswith(lead.strip() + "{")


@pytest.mark.parametrize(
    ("stumble", "is_listed"),
    [
        ("{{ '' + t.function.parameters.properties.n.default }}", True),
        ("{{ t.function.parameters.x.y }}", False),
    ],
    ids=["over a default", "over anything"],
)
def test_a_template_that_stumbles_over_a_schema_keeps_its_format(stumble, is_listed):
    template = (
        f"{{% for t in tools or [] if t.function.name.startswith('count') %}}{stumble}{{% endfor %}}{HERMES}"
    )
    tool = {"function": {"name": "count", "parameters": {"properties": {"n": {"default": 1}}}}}
    text, calls = prompt(template, [ASKED], [tool])
    assert calls.write([("f", {})]).startswith("<tool_call>") and ("TOOLS" in text) == is_listed


@pytest.mark.slow
def test_thinking_before_a_call_goes_back_to_each_real_template_that_shows_it():
    function = {"name": "weather", "arguments": {"city": "Lyon"}}
    thought = dict.fromkeys(THOUGHT_KEYS, "Victor")
    call = say(
        "assistant", "", tool_calls=[{"id": "abc123def", "type": "function", "function": function}], **thought
    )
    chat, shown = [ASKED, call, say("tool", "Sun", tool_call_id="abc123def")], {}
    for name, template in real_templates([WEATHER]):
        with suppress(jinja2.TemplateError, TypeError):
            if "Victor" in prompt_of_transformers(template, chat, [WEATHER]):
                shown[name] = "Victor" in prompt(template, chat).text
    lost = [name for name in shown if not shown[name]]
    # These show it only beside a call in their own format, and they get the plain one.
    assert len(shown) >= 20 and all("command-r7b" in name or "MiniMax-M2" in name for name in lost), lost


@pytest.mark.parametrize("name", ["llama4", "olmo3", "muse"])
def test_a_format_with_fixed_tags_is_recognised(name):
    call = {
        "llama4": '<|python_start|><|python_end|>{"name": "NAME", "parameters": {"x": 1}}',
        "olmo3": "<function_calls>NAME(x=1)</function_calls>",
        "muse": ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n'
        '<atem:parameter name="x">1</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
    }[name].replace("NAME", "{{ call.function.name }}")
    template = (
        "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        f"{{% for call in m.tool_calls %}}{call}{{% endfor %}}{{% endfor %}}<assistant>"
    )
    assert prompt(template, SIMPLE).calls is FORMATS[name]
