"""Replies that a grammar or a reader can easily get wrong, from a model that writes as Qwen 2.5 does."""

import pytest

from launcher.chat.errors import AnswerError
from launcher.chat.tools import Tool
from shard.types import GrammarType
from tests.support.models import GRANITE4
from tests.support.tool_templates import HERMES
from tests.support.writers import Reply, asking, shaped, writer

READ = Tool("read_file", parameters=shaped("path", path="string", offset="integer", limit="integer"))
CITIES = {**shaped("city", city={"enum": ["Paris", "Rome"]}), "additionalProperties": False}
WEATHER = Tool("get_weather", parameters=CITIES, strict=True)
FITTING = [[("get_weather", {"city": city})] for city in ("Paris", "Rome")]


def reply(text, conversation, **options):
    stand_in = writer(GRANITE4)
    return stand_in.reply(stand_in.model(HERMES), conversation, text, **options)


def in_tags(text):
    return f"<tool_call>\n{text}\n</tool_call>"


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"name": "read_file", "arguments": {"path": "Paris"}}', {"path": "Paris"}),  # `"}}\n` is one token
        (
            '{"name": "read_file", "arguments": {"path": "tides.py", "limit": 40, "offset": 200}}',
            {"path": "tides.py", "limit": 40, "offset": 200},
        ),
        (r'{"name": "read_file", "arguments": {"path": "Troms\u00f8"}}', {"path": "Tromsø"}),
        ('{"arguments": {"path": "Bergen"}, "name": "read_file"}', {"path": "Bergen"}),
    ],
    ids=["a token past the end", "another order", "an escape", "the name last"],
)
def test_a_valid_call_comes_back_unchanged(text, arguments, strict):
    assert reply(in_tags(text), asking(READ._replace(strict=strict))) == Reply(
        calls=[("read_file", arguments)]
    )


def test_a_tool_that_is_not_strict_gets_what_the_model_wrote():
    text = in_tags('{"name": "read_file", "arguments": {"file": 5}}')
    assert reply(text, asking(READ)) == Reply(calls=[("read_file", {"file": 5})])


def test_a_call_of_such_a_tool_is_still_kept_well_formed():
    text = in_tags('{"name": "read_file", "arguments": {"path": "a" "b"}}')
    assert reply(text, asking(READ)).calls == [("read_file", {"path": "a"})]


@pytest.mark.parametrize("inner", ['"town": 5', "city: Paris,", '"city": "Rome"'])
def test_an_indented_call_of_a_strict_tool_fits(inner):
    text = in_tags(f'{{\n  "name": "get_weather",\n  "arguments": {{\n    {inner}\n  }}\n}}')
    assert reply(f"{text}\n{text}", asking(WEATHER, several=False)).calls in FITTING


@pytest.mark.parametrize("fields", [{}, {"answer": GrammarType.JSON}], ids=["alone", "beside a format"])
@pytest.mark.parametrize("frame", [str, in_tags])
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "get_weather", "arguments": {"town": 5}}',
        '{"arguments": {"town": 5}, "name": "get_weather"}',
    ],
)
def test_nothing_that_breaks_a_strict_schema_is_returned_as_a_call(text, frame, fields):
    grammar = '{"type": "object"}' * bool(fields)
    assert reply(frame(text), asking(WEATHER, **fields), grammar=grammar).calls in [[], *FITTING]


def test_a_rule_that_no_grammar_holds_is_checked_in_a_required_call():
    mail = Tool("mail", parameters=shaped(to={"type": "array", "uniqueItems": True}))

    def sent(*to):
        text = in_tags(f'{{"name": "mail", "arguments": {{"to": {list(to)}}}}}')
        return reply(text, asking(mail, choice="required")).calls

    assert sent(1, 2) == [("mail", {"to": [1, 2]})]
    with pytest.raises(AnswerError, match="non-unique"):
        sent(1, 1)


@pytest.mark.parametrize("arguments", ['{"town": 5}', '{"city": 1 2,,}'])
def test_a_call_is_checked_after_one_that_the_grammar_took_for_words(arguments):
    stand_in = writer(further_tags=("[THINK]", "[/THINK]"))
    first = in_tags('{"arguments": {"path": "[THINK]"}, "name": "read_file"}')
    text = f"{first}\nAnd now\n" + in_tags(f'{{"name": "get_weather", "arguments": {arguments}}}')
    calls = stand_in.reply(stand_in.model(HERMES), asking(READ, WEATHER), text).calls
    assert calls == [("read_file", {"path": "[THINK]"})]


@pytest.mark.parametrize(("word", "fits"), [("Tromsø!", True), ("Tr0msø!", False)])
def test_a_call_with_its_name_last_is_checked_against_any_pattern_that_a_grammar_takes(word, fits):
    tool = Tool("f", parameters=shaped(x={"type": "string", "pattern": r"^\p{L}+\x{21}\z"}), strict=True)
    text = in_tags(f'{{"arguments": {{"x": "{word}"}}, "name": "f"}}')
    assert reply(text, asking(tool)).calls == [("f", {"x": word})] * fits
