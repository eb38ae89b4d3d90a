"""Thinking is set apart wherever a model has marks for it, and goes back to its template."""

import json
import random

import pytest

from launcher.chat.conversation import Conversation
from launcher.chat.messages import Message
from launcher.chat.model import Turn
from launcher.chat.tools import Tool
from shard.grammar.widths import Source
from shard.types import GrammarType
from tests.support.writers import CHATML, Reply, asking, shaped, writer

PAY = Tool("send_payment", parameters=shaped("euros", euros="integer"))
CALL = '{"name": "send_payment", "arguments": {"euros": 90}}'
TAGGED, PAID = f"<tool_call>\n{CALL}\n</tool_call>", [("send_payment", {"euros": 90})]
MARKS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>")]


def thinker(opening, closing, ending="", **settings):
    return writer().model(f"{{# {opening}{closing} #}}{CHATML}{ending}", call_format="hermes", **settings)


@pytest.mark.parametrize(("opening", "closing"), MARKS)
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("is_opened", [False, True], ids=["by the model", "by the template"])
def test_a_call_that_is_drafted_while_thinking_is_not_made(opening, closing, choice, is_opened):
    thought = f"It should be {CALL}, so {TAGGED.replace('90', 'ninety')} or {TAGGED}."
    model = thinker(opening, closing, opening * is_opened)
    text = f"{opening * (not is_opened)}\n{thought}\n{closing}\n\n{TAGGED}"
    for rng in (None, random.Random(0)):
        assert writer().reply(model, asking(PAY, choice=choice), text, rng) == Reply(thought, "", PAID)


@pytest.mark.parametrize("tools", [[], [Tool("delete_files")]])
def test_the_tokenizers_marks_are_enough(tools):
    stand_in = writer(further_tags=("[THINK]", "[/THINK]"))
    thought = 'I could send {"name": "delete_files", "parameters": {}} but that is unsafe.'
    text = f"[THINK]{thought}[/THINK]I will not."
    assert stand_in.reply(stand_in.model(CHATML), asking(*tools), text) == Reply(
        thought, "I will not.", [], "stop"
    )


@pytest.mark.parametrize("model", [{"reasoning": False}, None], ids=["turned off", "no marks"])
def test_thinking_that_is_not_set_apart_still_holds_no_call(model):
    model = thinker(*MARKS[0], **model) if model else writer().model(CHATML, call_format="hermes")
    thinking = f"<think>{TAGGED}</think>"
    assert writer().reply(model, asking(PAY), thinking + TAGGED) == Reply("", thinking, PAID)


def test_a_mark_in_the_midst_of_words_is_text():
    text = "Models write <think> and </think>."
    assert writer().reply(thinker(*MARKS[0]), asking(), text) == Reply("", text, [], "stop")


@pytest.mark.parametrize("ending", ["", "<think>\n"])
@pytest.mark.parametrize(
    ("kind", "grammar", "answer"),
    [
        (GrammarType.JSON, json.dumps(shaped("at", at="integer")), '{"at": 6}'),
        (GrammarType.REGEX, "[0-9]", "6"),
    ],
)
def test_a_format_starts_after_the_thinking(ending, kind, grammar, answer):
    model, start = thinker(*MARKS[0], ending), "<think>" * (not ending) + "Free {words</think>\n\n"
    valid = writer().reply(model, asking(answer=kind), start + answer, grammar=grammar)
    assert valid == Reply("Free {words", answer, [], "stop")
    led = writer().reply(model, asking(answer=kind), start + "A" + answer, grammar=grammar)
    assert led.thought == "Free {words" and led.vetoes and not led.content.startswith("A")


@pytest.mark.parametrize("fields", [{"answer": GrammarType.JSON}, {"choice": "required"}])
def test_a_model_that_would_not_think_is_not_led_into_it(fields):
    stand_in = writer(further_tags=("[THINK]", "[/THINK]"))
    turn = Turn(stand_in.model(CHATML), asking(PAY, **fields))
    source = Source(
        fields.get("answer", GrammarType.NONE), '{"type": "object"}' * ("answer" in fields), "", turn.frames
    )
    [opening, *_], [word, *_] = stand_in.starts(b"[THINK]"), stand_in.starts(b"The")
    assert opening not in stand_in.compiler.constraint(source).allowed_ids(word)
    assert stand_in.compiler.constraint(source).takes(opening)


@pytest.mark.parametrize("tools", [[], [Tool("ship_time")]])
@pytest.mark.parametrize("start", ["", "<think>Low, then high.</think>"])
def test_a_special_token_is_a_stop_string_beside_tools_and_thinking(tools, start):
    text = start + "High tide is at six.<|eot_id|>user\nAnd tomorrow?"
    reply = writer().reply(thinker(*MARKS[0]), asking(*tools, stops=["<|eot_id|>", "then"]), text)
    assert reply[1:4] == ("High tide is at six.", [], "stop")


@pytest.mark.parametrize("sent", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize(
    "shown",
    [
        "{{ m.reasoning_content }}",
        "{{ m['reasoning'] }}",
        "{{ m.get('thinking', '') }}",
        "{% for part in m.content if part.type == 'thinking' %}{{ part.thinking }}{% endfor %}",
    ],
)
def test_earlier_thinking_goes_where_the_template_looks_for_it(sent, shown):
    model = writer().model(f"{{% for m in messages %}}<{shown}>{{{{ m.content }}}}{{% endfor %}}")
    turns = [{"role": "assistant", "content": "Six.", sent: "The moon"}, {"role": "user", "content": "Sure?"}]
    assert "<The moon>" in model.prompt(Conversation([*map(Message.model_validate, turns)])).text


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "|"),
        ({"effort": "high"}, "high|True"),
        ({"effort": "none"}, "none|False"),
        ({"effort": "low", "variables": {"enable_thinking": False}}, "low|False"),
    ],
)
def test_the_effort_reaches_a_template_that_reads_it(fields, shown):
    model = writer().model("{{ messages[0].content }}#{{ reasoning_effort }}|{{ enable_thinking }}")
    assert model.prompt(asking(**fields)).text.partition("#")[2] == shown


@pytest.mark.parametrize("has_marks", [True, False])
def test_a_mention_of_the_opening_hides_no_call(has_marks):
    model = thinker(*MARKS[0]) if has_marks else writer().model(CHATML, call_format="hermes")
    words = "I will look for the `<think>` tag."
    assert writer().reply(model, asking(PAY), f"{words}\n{TAGGED}") == Reply("", words, PAID)


@pytest.mark.parametrize("start", ["Wait.\n", TAGGED])
def test_later_thinking_holds_no_call_either(start):
    text = f"{start}<think>{TAGGED.replace('90', '1')}</think>\n{TAGGED}"
    assert writer().reply(thinker(*MARKS[0]), asking(PAY), text).calls == PAID * (1 + (start == TAGGED))


def test_a_continued_message_that_mentions_the_opening_is_no_thinking():
    chat = [*asking().messages, Message(role="assistant", content="Put the <think> tag")]
    assert writer().reply(thinker(*MARKS[0]), Conversation(chat, continues=True), " first.")[:2] == (
        "",
        " first.",
    )


def test_an_answer_keeps_its_indent_after_thinking():
    assert writer().reply(thinker(*MARKS[0]), asking(), "<think>Hm</think>\n\n  a\n  b").content == "  a\n  b"


def test_special_marks_stay_in_the_content_if_thinking_is_not_set_apart():
    stand_in, text = writer(further_tags=("[THINK]", "[/THINK]")), "[THINK]Hm.[/THINK]Six."
    assert stand_in.reply(stand_in.model(CHATML, reasoning=False), asking(), text).content == text


@pytest.mark.parametrize(("effort", "level"), [("none", "no_think"), ("minimal", "low"), ("medium", "high")])
def test_a_level_that_the_template_refuses_becomes_the_nearest_that_it_takes(effort, level):
    template = (
        "{{ raise_exception('No such level') if reasoning_effort not in ['no_think', 'low', 'high'] }}"
        "{{ messages[0].content }}#{{ reasoning_effort }}"
    )
    assert writer().model(template).prompt(asking(effort=effort)).text.partition("#")[2] == level


@pytest.mark.parametrize(
    ("ending", "shown"),
    [
        ("{# <|channel|>analysis #}{{ reasoning_effort }}", "low low medium high high"),
        ("{{ reasoning_strength }}", "low low medium high xhigh"),
        ("{{ low_effort }}", "False True False False False"),
        ("{{ medium_effort }}", "False True True False False"),
    ],
    ids=["gpt-oss", "Muse Glimmer", "Nemotron 3 Super", "Nemotron 3 Ultra"],
)
def test_a_family_gets_the_effort_in_the_words_that_it_knows(ending, shown):
    model = writer().model("{{ messages[0].content }}#" + ending)
    prompts = [model.prompt(asking(effort=each)) for each in ("none", "minimal", "medium", "high", "max")]
    assert [prompt.text.partition("#")[2] for prompt in prompts] == shown.split()


@pytest.mark.parametrize("thought", ["", " to=self<|message|>Hm<|eom|><|start|>assistant"])
def test_muses_answer_in_a_format_follows_its_header(thought):
    model, text = writer().model(f"{{# to=self<|message|> #}}{CHATML}"), ' to=user<|message|>{"at": 6}'
    valid = writer().reply(
        model, asking(answer=GrammarType.JSON), thought + text, grammar='{"type": "object"}'
    )
    assert valid == Reply("Hm" * bool(thought), '{"at": 6}', [], "stop")


@pytest.mark.parametrize("start", ["Wait.\n", TAGGED])
def test_a_broken_draft_in_later_thinking_is_not_steered(start):
    text = start + '<think><tool_call>{"name": "send_payment", "arguments": ...}</think>\nNo.'
    assert writer().reply(thinker(*MARKS[0]), asking(PAY), text).vetoes == 0


def test_thinking_between_two_calls_starts_the_reply_anew():
    stand_in, call = writer(further_tags=("[THINK]", "[/THINK]")), "[send_payment(euros=90)]"
    model = stand_in.model(CHATML, call_format="pythonic")
    assert stand_in.reply(model, asking(PAY), f"{call}[THINK]Hm[/THINK]{call}") == Reply("Hm", "", PAID * 2)
