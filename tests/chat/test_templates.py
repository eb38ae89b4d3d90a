import json
import shutil
from datetime import datetime

import pytest

from launcher.chat.errors import TemplateError
from launcher.chat.messages import Message
from launcher.chat.templates import ChatTemplates
from tests.support.models import CHAT_TEMPLATE, SMOLLM2, real_model

QUESTION = {"role": "user", "content": "Is 1 < 2, né?"}
TOOLS = [{"type": "function", "function": {"name": "compare", "description": "<é>", "parameters": {}}}]
CALL = {"id": "abc", "type": "function", "function": {"name": "compare", "arguments": '{"b": 2, "a": 1}'}}
CALLED = [QUESTION, {"role": "assistant", "content": None, "tool_calls": [CALL]}]
RESULT = {"role": "tool", "content": "yes", "tool_call_id": "abc"}

EVERY_FEATURE = """{{ bos_token }}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% if seen.count == 2 %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {%- generation %}
{{ message | tojson }} {{ message | tojson(indent=2, sort_keys=True) }}
{{ message.content.split(' ')[::-1] }}
    {% endgeneration -%}
{% endfor %}
{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }} {{ mood }}
{{ unk_token }}{{ eos_token }}
"""


def render(template, messages=(QUESTION,), tools=None, **settings):
    chosen = ChatTemplates({"chat_template": template, **settings}).choose(with_tools=bool(tools))
    return chosen.render([Message.model_validate(each) for each in messages], {}, tools, "Call one.")


@pytest.mark.parametrize("model", ["every feature", SMOLLM2])
def test_rendering_equals_transformers(model, tiny_model, tmp_path):
    from transformers import AutoTokenizer

    if model == SMOLLM2:
        folder = real_model(SMOLLM2)
    else:
        folder = shutil.copytree(tiny_model(), tmp_path / "model")
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), "chat_template": EVERY_FEATURE}))
    chat = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "Yes"},
        QUESTION,
    ]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, mood="calm"
    )
    template = ChatTemplates.load(folder).choose(with_tools=False)
    assert template.render([Message.model_validate(each) for each in chat], {"mood": "calm"}) == expected


def test_the_date_is_available():
    before = datetime.now().year
    assert int(render("{{ strftime_now('%Y') }}")) in (before, datetime.now().year)


def test_a_special_token_may_be_saved_as_an_object():
    assert render("{{ bos_token }}|{{ pad_token }}", bos_token={"content": "<s>"}, pad_token=None) == "<s>|"


def test_named_templates_are_chosen_by_whether_there_are_tools():
    named = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
    assert (render(named), render(named, tools=TOOLS)) == ("default", "tool_use")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no default chat template"),
        ("{% if %}", "broken at line 1"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "can only concatenate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_failing_template_says_why(template, cause):
    with pytest.raises(TemplateError, match=cause):
        render(template)


@pytest.mark.parametrize(
    ("start", "ending"), [("It is ", "assistant: It is "), ("", "assistant:"), ("a", "assistant: a")]
)
def test_the_assistants_last_words_are_left_open(start, ending):
    chat = [QUESTION, {"role": "assistant", "content": start}]
    assert render(CHAT_TEMPLATE, chat) == f"user: {QUESTION['content']}<|eot|>{ending}"


def test_an_empty_last_turn_keeps_the_templates_line_break():
    template = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<end>{% endfor %}"
    assert render(template, [{"role": "assistant", "content": ""}]) == "<assistant>\n"


def test_past_arguments_with_half_a_character_stay_text():
    arguments = r'{"a": "\ud83d"}'
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert render("{{ messages[0].tool_calls[0].function.arguments }}", [call]) == arguments


def test_tools_are_listed_once_by_the_template_or_else_in_the_first_question():
    listing = json.dumps(TOOLS, ensure_ascii=False)
    question = QUESTION["content"]
    assert render("{{ messages[0].content }}", tools=TOOLS) == f"{question}\n---\n{listing}\nCall one."
    aware = "{{ tools | tojson }}{{ messages[0].content }}"
    assert render(aware, tools=TOOLS) == f"{listing}{question}\n---\nCall one."


def test_past_calls_reach_a_template_that_knows_them_as_objects():
    template = "{{ messages[1].tool_calls[0].function.arguments.b }} {{ messages[2].tool_call_id }}"
    assert render(template, [*CALLED, RESULT]) == "2 abc"


def test_a_developer_message_is_a_system_message_unless_the_template_knows_better():
    chat = [{"role": "developer", "content": "Be brief."}]
    assert render("{{ messages[0].role }}", chat) == "system"
    assert render("{{ messages[0].role == 'developer' }}", chat) == "True"


def test_a_template_too_deep_for_python_costs_only_the_chat_routes():
    templates = ChatTemplates({"chat_template": "{% for m in messages %}" * 30 + "{% endfor %}" * 30})
    with pytest.raises(TemplateError, match="nested too deeply"):
        templates.choose(with_tools=False)
