"""A context-free grammar holds the words of a reply, which start after the thinking."""

import random

import pytest

from launcher.chat.errors import ToolError
from launcher.chat.tools import Tool
from shard.types import GrammarType
from tests.support.writers import CHATML, Reply, asking, writer

TAGS = 'root ::= "<" [a-z]+ ">" (root | [a-z\\n]) "</>"'
SPACED = 'start: "(" start ")" | /[a-z]+/\n%ignore /[ \\n]/'
BLANK_FIRST = 'root ::= "\\n" rest\nrest ::= "(" rest ")" | "."'
# What the template ends with, and what the model then writes before its words.
OPENINGS = [
    ("", "<think>\nHm, no.\n</think>"),
    ("", "\n<think>Hm, no.</think>"),
    ("<think>\n", "Hm, no.\n</think>"),
    ("<think></think>", ""),
]


def reply(grammar, ending, text, rng=None):
    model = writer().model(f"{{# <think></think> #}}{CHATML}{ending}")
    return writer().reply(model, asking(answer=GrammarType.CONTEXT_FREE), text, rng, 60, grammar)


@pytest.mark.parametrize(("ending", "thinking"), OPENINGS)
@pytest.mark.parametrize(("grammar", "words"), [(TAGS, "<table><th>\n</></>"), (SPACED, "( (tide\n) )")])
def test_valid_words_come_back_unchanged_after_the_thinking(ending, thinking, grammar, words):
    rng, expected = random.Random(0), Reply("Hm, no." * bool(thinking), words, [], "stop")
    for gap in ("", "\n", "\n\n"):
        assert reply(grammar, ending, thinking + gap + words, rng) == expected


@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_model_need_not_think(gap):
    assert reply(SPACED, "", f"{gap}(a )") == Reply("", "(a )", [], "stop")


@pytest.mark.parametrize(("ending", "thinking"), OPENINGS)
def test_line_breaks_that_are_dropped_do_not_count_towards_the_grammar(ending, thinking):
    for count in range(5):
        answer = reply(BLANK_FIRST, ending, thinking + "\n" * count + ".")
        assert answer.content.startswith(("\n.", "\n("))
        assert bool(answer.vetoes) == (count != 3)


def test_it_cannot_stand_beside_tools():
    with pytest.raises(ToolError, match="mutually exclusive"):
        asking(Tool("ship_time"), answer=GrammarType.CONTEXT_FREE)
