"""Seeded trials, with real tokenizers, of what every reply with tools or a format is promised."""

import json
import random
import re

import pytest
from jsonschema import Draft202012Validator

from launcher.chat.errors import AnswerError
from launcher.chat.formats import FORMATS
from launcher.chat.model import Turn
from launcher.chat.tools import Tool
from shard.grammar.matcher import start
from shard.grammar.widths import Source, Width
from shard.grammar.worker import judge
from shard.types import GrammarType
from tests.grammar.walks import walk
from tests.support.models import GPT2, GRANITE4, SMOLLM2
from tests.support.writers import CHATML, Reply, asking, shaped, writer

pytestmark = pytest.mark.slow

SCHEMA = shaped(
    "path",
    "mode",
    path="string",
    mode={"enum": ["read", "øl 😀", "a/b"]},
    limit={"type": "integer", "minimum": -5, "maximum": 4000},
    depth="number",
    dry="boolean",
    note={"type": ["string", "null"], "maxLength": 12},
    code={"type": "string", "pattern": "^[a-zé]{2,4}$"},
    rows={
        "type": "array",
        "items": {**shaped("id", id="integer", tag="string"), "additionalProperties": False},
    },
    extra={"type": "object"},
)
_SIGNS = [*"ab ZZ/\\\"'{}[]<>,:=()\n\tø中😀\x7f\u2028", "</", "name", '"}}']


def text(rng):
    return "".join(rng.choices(_SIGNS, k=rng.randrange(4)))


def shuffled(rng, members, required=()):
    kept = [name for name in members if name in required or rng.random() < 0.6]
    return {name: members[name] for name in rng.sample(kept, len(kept))}


def arguments(rng):
    members = {
        "path": text(rng) + text(rng),
        "mode": rng.choice(SCHEMA["properties"]["mode"]["enum"]),
        "limit": rng.randint(-5, 4000),
        "depth": rng.choice([0, -1.5, 1e-07, 2.5e30]),
        "dry": rng.random() < 0.5,
        "note": rng.choice([None, text(rng)]),
        "code": "".join(rng.choices("aéz", k=rng.randint(2, 4))),
        "rows": [shuffled(rng, {"id": 7, "tag": text(rng)}, ["id"]) for _ in range(rng.randrange(3))],
        "extra": shuffled(rng, {"k": [text(rng), {}], "path": 1}),
        "unlisted": text(rng),
    }
    return shuffled(rng, members, SCHEMA["required"])


def space(rng):
    return "".join(rng.choices(" \n\t\r", k=rng.choice([0, 0, 0, 1, 1, 3, 64])))


def spelt(rng, value):
    """As JSON, with white space and escapes at random."""

    def sign(each):
        units = each.encode("utf-16-be").hex(" ", 2).split()
        escaped = "".join("\\u" + rng.choice([unit, unit.upper()]) for unit in units)
        usual = "\\/" if each == "/" and rng.random() < 0.5 else json.dumps(each, ensure_ascii=False)[1:-1]
        return escaped if rng.random() < 0.15 else usual

    def inside(parts):
        return ",".join(space(rng) + part + space(rng) for part in parts) or space(rng)

    if isinstance(value, str):
        return f'"{"".join(map(sign, value))}"'
    if isinstance(value, list):
        return f"[{inside([spelt(rng, each) for each in value])}]"
    if isinstance(value, dict):
        pairs = [
            f"{spelt(rng, key)}{space(rng)}:{space(rng)}{spelt(rng, each)}" for key, each in value.items()
        ]
        return f"{{{inside(pairs)}}}"
    return json.dumps(value)


def written(rng, calls, value):
    if calls.name == "hermes":  # a whole call is spelt at random
        members = [('"name"', spelt(rng, "open_file")), ('"arguments"', spelt(rng, value))]
        inner = ",".join(
            f"{space(rng)}{key}{space(rng)}:{space(rng)}{each}" for key, each in rng.sample(members, 2)
        )
        return f"<tool_call>{space(rng)}{{{inner}}}{space(rng)}</tool_call>"
    whole = calls.write([("open_file", value)])
    return whole if calls.members else whole.replace(json.dumps(value, ensure_ascii=False), spelt(rng, value))


@pytest.mark.parametrize("tokenizer", [SMOLLM2, GRANITE4, GPT2])
@pytest.mark.parametrize("name", FORMATS)
def test_no_token_of_a_valid_call_is_masked(tokenizer, name):
    stand_in = writer(tokenizer)
    model = stand_in.model(CHATML, call_format=name)
    for seed in range(24 if name == "hermes" else 6):
        rng = random.Random(f"{tokenizer}{name}{seed}")
        strict, choice = [(False, "auto"), (True, "auto"), (True, "required")][seed % 3]
        conversation = asking(Tool("open_file", "", SCHEMA, strict), Tool("open"), choice=choice)
        whole = written(rng, FORMATS[name], value := arguments(rng))
        reply = stand_in.reply(model, conversation, whole, rng if seed % 2 else None, most=20_000)
        assert reply == Reply(calls=[("open_file", value)]), (seed, whole)


@pytest.mark.parametrize("tokenizer", [SMOLLM2, GRANITE4, GPT2])
@pytest.mark.parametrize("tools", [[], [Tool("open")]], ids=["alone", "beside a tool"])
def test_no_token_of_a_valid_answer_is_masked(tokenizer, tools):
    stand_in = writer(tokenizer)
    model = stand_in.model(CHATML, call_format="hermes")
    for seed in range(12):
        rng = random.Random(f"{tokenizer}{seed}")
        value = arguments(rng)
        value |= {"unlisted": value.pop("unlisted", 0)}  # a model that never saw the schema adds none before
        whole, conversation = spelt(rng, value), asking(*tools, answer=GrammarType.JSON)
        reply = stand_in.reply(model, conversation, whole, rng, 20_000, json.dumps(SCHEMA))
        assert reply == Reply("", whole, [], "stop"), seed


# Those left out hold their arguments as llama3, lfm2 and glm do.
@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"llama4", "olmo3", "muse"}))
def test_a_call_that_must_fit_does_whatever_the_model_writes(name):
    stand_in, checked = writer(), 0
    model = stand_in.model(CHATML, call_format=name)
    for seed in range(18):
        rng = random.Random(f"{name}{seed}")
        wrong = {**arguments(rng), **shuffled(rng, {"mode": 5, "limit": 9999, "rows": [{}], "dry": "no"})}
        whole = written(rng, FORMATS[name], shuffled(rng, wrong, ["mode"]))
        place = rng.randrange(len(whole))
        whole = whole[:place] + rng.choice(["", text(rng)]) + whole[place:]
        strict, fields = [(True, {}), (False, {"choice": "required"}), (True, {"answer": GrammarType.JSON})][
            seed % 3
        ]
        conversation = asking(Tool("open_file", "", SCHEMA, strict), **fields)
        try:
            reply = stand_in.reply(
                model, conversation, whole, rng, 350, '{"type": "object"}' * ("answer" in fields)
            )
        except AnswerError:
            assert name == "qwen-xml" and not whole.startswith("<tool_call>")  # checked, as its tag is broken
            continue
        for _, value in reply.calls:
            Draft202012Validator(SCHEMA).validate(value)
            checked += 1
    assert checked >= 3


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_the_grammar_of_a_required_call_allows_is_read_as_calls(name):
    stand_in = writer()
    model = stand_in.model(CHATML, call_format=name)
    conversation = asking(
        Tool("f", "", {**shaped("x", x="boolean"), "additionalProperties": False}), choice="required"
    )
    source = Source(GrammarType.NONE, "", "", Turn(model, conversation).frames)
    [grammar] = judge(source, [Width.SPELT]).grammars
    walks = (walk(start(grammar), random.Random(seed), errors="replace") for seed in range(25))
    # One that thinks may write any bytes there, and end.
    texts = [each for each in walks if each and not re.search(r"(analysis|self)<\|message", each)]
    assert len(texts) >= 5
    for each in texts:
        calls = stand_in.read_whole(model, conversation, each)
        assert calls and all(call in [("f", {"x": True}), ("f", {"x": False})] for call in calls), each
