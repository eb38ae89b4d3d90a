"""A call is held to its schema in the model's own format, while the words around it stay free."""

import json

import pytest

from tests.support.fronts import answer_of
from tests.support.http_cases import CITY, WEATHER
from tests.support.tool_templates import HERMES, LLAMA, MISTRAL, SILENT, templated_front

ROME = ("weather", {"city": "Rome"})
TYPED = {"type": "json", "value": CITY}


def call(city, key="arguments"):
    return json.dumps({"name": "weather", key: {"city": city}})


def tagged(*cities):
    return "\n".join(f"<tool_call>\n{call(city)}\n</tool_call>" for city in cities)


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (HERMES, "Oslo? " + tagged("Rome", "Rxxx")),
        (MISTRAL, f"Oslo? [TOOL_CALLS][{call('Rome')}, {call('Rxxx')}]"),
        (LLAMA, f"Oslo? {call('Rome', 'parameters')}; {call('Rxxx', 'parameters')}"),
        (SILENT, f"Oslo? {call('Rome', 'parameters')}\n{{\n  {call('Rxxx', 'parameters')[1:]}"),
    ],
    ids=["hermes", "mistral", "llama", "plain"],
)
def test_under_auto_each_call_is_held_to_its_schema(tiny_model, tmp_path, template, script):
    with templated_front(tiny_model(), tmp_path, template, script) as client:
        content, calls = answer_of(client, tools=[WEATHER])[1:3]
        assert (content.strip(), calls) == ("Oslo?", [ROME, ROME])
        assert answer_of(client, tools=[WEATHER], parallel_tool_calls=False)[2] == [ROME]


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (HERMES, tagged("Rome", "Rome")),
        (HERMES, "<think>Hm</think>\n\n" + tagged("Rome", "Rome")),
        (MISTRAL, f"[TOOL_CALLS][{call('Rome')}, {call('Rome')}]"),
    ],
    ids=["hermes", "after thinking", "mistral"],
)
def test_a_bound_reply_may_be_in_the_models_own_format(tiny_model, tmp_path, template, script):
    with templated_front(tiny_model(), tmp_path, template, script, reasoning="think" in script) as client:
        for fields in ({"tool_choice": "required"}, {"response_format": TYPED}):
            assert answer_of(client, tools=[WEATHER], **fields)[1:] == ("", [ROME, ROME], "tool_calls")


def test_content_after_an_opening_still_fits_and_ends(tiny_model, tmp_path):
    with templated_front(tiny_model(), tmp_path, HERMES, '<tool_call>\n{"city": "Rome"} and more') as client:
        assert json.loads(answer_of(client, tools=[WEATHER], response_format=TYPED)[1]) == ROME[1]
