"""A call that a real template writes is read back as that call."""

import random
import re
from contextlib import suppress

import jinja2
import pytest

from launcher.chat.formats import PLAIN
from launcher.chat.tools import Tool, ToolOffer
from tests.support.peers import peer
from tests.support.writers import END, asking, shaped, writer

pytestmark = pytest.mark.slow

QUESTION, RESULT = asking().messages[0].text, "At six sharp"
KINDS = {
    "harbour": {"type": "string"},
    "berth": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "depths": {"type": "array", "items": {"type": "number"}},
    "ship": shaped(name="string"),
}
TOOL = Tool(
    "tide_table",
    "Tides",
    shaped("harbour", **{key: {**each, "description": key} for key, each in KINDS.items()}),
)
ARGUMENTS = {
    "days": 2,
    "harbour": "Tromsø <north>\n  {quay}",
    "berth": "12",
    "ship": {"name": "Fram"},
    "metric": True,
    "depths": [1.5, -2],
}
# The EOS tokens of these templates' models, whose tokenizers are not at hand.
TURN_ENDS = [
    END, "<|im_end|>", "<|end|>", "<|call|>", "<|eot", "<|end_of", "<|observation|>", "<|tool_response>",
    "<|message_sep|>", "<seed:eos>", "<end_of_sentence>", "<SPECIAL_12>", "<sep>", "</assistant>",
    "<|role_end|>", "<\uff5cend▁of",
]  # fmt: skip
_TURN_END = re.compile("|".join(map(re.escape, TURN_ENDS)) + r"|\Z")


def rendered(template):
    """What transformers puts after the question: in a prompt, and in a chat with two calls, or else one."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    def after_question(*turns, **more):
        messages = [{"role": "user", "content": QUESTION}, *turns]
        fixed = {"tools": ToolOffer([TOOL]).listing(), "bos_token": "<s>", "eos_token": END}
        return (
            _compile_jinja_template(template)
            .render(messages=messages, **fixed, **more)
            .rpartition(QUESTION)[2]
        )

    for ids in (["call00000", "call00001"], ["call00000"]):
        function = {"name": TOOL.name, "arguments": ARGUMENTS}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        results = [{"role": "tool", "content": RESULT, "tool_call_id": each} for each in ids]
        with suppress(jinja2.TemplateError, TypeError):
            chat = after_question({"role": "assistant", "content": "", "tool_calls": calls}, *results)
            return after_question(add_generation_prompt=True), chat.partition(RESULT)[0]
    return "", ""


def output_of(model, opening, chat):
    """The turn with the calls, up to the EOS token, or None if the model would have to end before them."""
    calls, marks = model.prompt(asking(TOOL)).calls, model.thinking.marks
    text = chat.removeprefix(opening)
    if text == chat:  # the template's past turns begin otherwise than its prompts end
        start = calls.reading(calls.first_opening, calls.head).search(chat).start()
        text = marks.closing * opening.rstrip().endswith(marks.opening.written) + chat[start:]
    if _TURN_END.match(text):
        return None
    return text[: _TURN_END.search(text, text.rindex("Fram")).start()]


def test_round_trip():
    """With -s it names the templates that it passes over."""
    stand_in, passed, others = writer(), [], []
    for path in sorted(peer("chat-templates").glob("*.jinja")):
        model = stand_in.model(template := path.read_text())
        opening, chat = rendered(template)
        if "Fram" not in chat or model.prompt(asking(TOOL)).calls is PLAIN:
            others.append(f"{path.stem} ({'another format' if 'Fram' in chat else 'writes no calls'})")
            continue
        if not (text := output_of(model, opening, chat)):
            others.append(f"{path.stem} (a turn of their own)")
            continue
        wanted = ("", [(TOOL.name, ARGUMENTS)] * text.count("Fram"), "tool_calls", 0)
        for seed, (strict, choice) in enumerate([(False, "auto"), (True, "auto"), (True, "required")]):
            conversation = asking(TOOL._replace(strict=strict), choice=choice)
            streamed = stand_in.reply(model, conversation, text, random.Random(f"{path.stem}{seed}"))
            assert streamed[1:] == wanted, path.stem
        assert stand_in.read_whole(model, conversation, text) == wanted[1], path.stem
        passed.append(path.stem)
    print(f"{len(passed)} templates pass. The others:", *others, sep="\n")
    assert len(passed) >= 40
