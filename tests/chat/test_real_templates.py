"""A call that a real template writes is read back as that call."""

import os
import random
from contextlib import suppress

import jinja2
import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from launcher.chat.conversation import Conversation
from launcher.chat.errors import TemplateError
from launcher.chat.formats import PLAIN
from launcher.chat.messages import Message
from launcher.chat.tools import Tool, ToolOffer
from tests.support.peers import peer
from tests.support.writers import END, writer

pytestmark = pytest.mark.slow

QUESTION, RESULT = "When is high tide?", "At six sharp"
SCHEMA = {
    "type": "object",
    "properties": {
        "harbour": {"type": "string", "description": "Its name"},
        "berth": {"type": "string", "description": "A number, as text"},
        "days": {"type": "integer", "description": "How many"},
        "metric": {"type": "boolean", "description": "Units"},
        "depths": {"type": "array", "items": {"type": "number"}, "description": "Wanted"},
        "ship": {"type": "object", "properties": {"name": {"type": "string"}}, "description": "Ours"},
    },
    "required": ["harbour"],
}
ARGUMENTS = {
    "days": 2,
    "harbour": "Tromsø <north>\n  {quay}",
    "berth": "12",
    "ship": {"name": "Fram"},
    "metric": True,
    "depths": [1.5, -2],
}


def written_turn(template, tools, count):
    """What the template adds to the prompt for a turn with calls, up to the last of their marks."""
    function = {"name": "tide_table", "arguments": ARGUMENTS}
    calls = [{"id": f"call0000{number}", "type": "function", "function": function} for number in range(count)]
    asked = [{"role": "user", "content": QUESTION}]
    answered = [{"role": "assistant", "content": "", "tool_calls": calls}]
    answered += [{"role": "tool", "content": RESULT, "tool_call_id": call["id"]} for call in calls]
    render = _compile_jinja_template(template).render
    fixed = {"tools": tools, "bos_token": "<s>", "eos_token": END}
    prompt = render(messages=asked, add_generation_prompt=True, **fixed).rpartition(QUESTION)[2]
    whole = render(messages=asked + answered, **fixed).rpartition(QUESTION)[2].partition(RESULT)[0]
    return prompt, whole


def test_round_trip():
    stand_in, tool = writer(), Tool("tide_table", "Tides", SCHEMA)
    passed, others, failed = [], [], {}
    for path in sorted(peer("chat-templates").glob("*.jinja")):
        model = stand_in.model(template := path.read_text())
        asked = [Message(role="user", content=QUESTION)]
        try:
            prompt = model.prompt(Conversation(asked, offer=ToolOffer([tool])))
        except TemplateError:
            continue
        for count in (2, 1):
            with suppress(jinja2.TemplateError, TypeError):
                opening, whole = written_turn(template, ToolOffer([tool]).listing(), count)
                break
        else:
            whole = ""
        if prompt.calls is PLAIN or "tide_table" not in whole:
            others.append((path.stem, prompt.calls.name, "tide_table" in whole))
            continue
        text = turn_in(model, prompt.calls, opening, whole)
        wanted = [("tide_table", ARGUMENTS)] * text.count("Fram")
        for seed, (strict, is_optional) in enumerate([(False, True), (True, True), (True, False)] * 2):
            conversation = Conversation(asked, offer=ToolOffer([tool._replace(strict=strict)], is_optional))
            try:
                reply = stand_in.reply(model, conversation, text, random.Random(seed))
            except Exception as e:
                failed[path.stem] = (strict, is_optional, text, repr(e))
                break
            if reply[1:] != ("", wanted, "tool_calls", 0):
                failed[path.stem] = (strict, is_optional, text, reply)
                break
        else:
            passed.append((path.stem, prompt.calls.name))
    print(len(passed), passed, others, sep="\n")
    for each in failed.items():
        print(each)
    assert not failed


def turn_in(model, calls, opening, whole):
    """Without what the prompt has already, and without the template's end of the turn."""
    closing = model.thinking.marks.closing
    text = whole[len(os.path.commonprefix([opening, whole])) :]
    first = calls.reading(calls.first_opening, calls.head).search(whole)
    last = whole.rindex("Fram")
    text = whole[first.start() :]
    ends = [text.index(end, last - first.start()) for end in TURN_ENDS if end in text[last - first.start() :]]
    text = text[: min(ends, default=None)]
    return closing * opening.rstrip().endswith(model.thinking.marks.opening.written) + text


TURN_ENDS = [
    END,
    "<|im_end|>",
    "<|end|>",
    "<|call|>",
    "<|eot",
    "<|end_of",
    "<|observation|>",
    "<|tool_response>",
    "<|message_sep|>",
    "<seed:eos>",
    "<end_of_sentence>",
    "<SPECIAL_12>",
    "<sep>",
    "</assistant>",
    "<｜end▁of",
    "<|role_end|>",
]
