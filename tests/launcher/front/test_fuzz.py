"""Mutated bodies on every route: never a 500, never a hang. FUZZ_REQUESTS sets how many a route gets."""

import copy
import json
import os
import random

import pytest

from launcher.front.anthropic.blocks import signature
from launcher.front.core.errors import is_anthropic_path
from launcher.front.routes import ROUTES
from tests.support.fronts import events, running_front
from tests.support.http_cases import CASES, CITY, QUESTION, WEATHER, chat, complete
from tests.support.shards import scripted_shard

REQUESTS = int(os.environ.get("FUZZ_REQUESTS", "150"))
CALL = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
TOOL_CHAT = chat(
    QUESTION,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": [{"type": "text", "text": "Sun"}]},
    tools=[WEATHER],
    tool_choice="required",
    tool_prompt="Call.",
    chat_template_kwargs={"messages": [], "self": 1},
)
RESPONSE = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Where?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "a", **CALL["function"]},
        {"type": "function_call_output", "call_id": "a", "output": "Sun"},
    ],
    "tools": [{"type": "function", **WEATHER["function"]}],
    "text": {"format": {"type": "json_schema", "schema": CITY}},
    "max_output_tokens": 6,
    "stream": True,
}
PAST = [
    {"type": "thinking", "thinking": "", "signature": signature("Hm")},
    {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Rome"}},
]
RESULTS = [
    {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Sun"}]}},
    {"type": "tool_reference", "tool_name": "weather"},
]
CHANGE = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "bash"}}
MESSAGES = {
    "system": [{"type": "text", "text": "Help"}],
    "messages": [
        QUESTION,
        {"role": "assistant", "content": PAST},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": RESULTS}]},
        {"role": "system", "content": [CHANGE], "clear_at": "next_user_message"},
    ],
    "tools": [{"name": "weather", "input_schema": CITY}, {"type": "bash_20250124", "name": "bash"}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1024, "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": CITY}},
    "stop_sequences": ["l"],
    "max_tokens": 6,
    "stream": True,
}
SCORING = complete(
    [[1, 9]], echo=True, logprobs=1, n=2, logit_bias={"9": 1}, min_tokens=1, stop_token_ids=[9]
)
BODIES = [TOOL_CHAT, RESPONSE, SCORING, *(case.body for case in CASES.values() if len(str(case.body)) < 2000)]
BODIES = [body for body in BODIES if isinstance(body, dict)]
ODD = [
    None,
    True,
    0,
    -1,
    1,
    2**31 - 1,
    2**64,
    10**400,
    0.5,
    1e308,
    1e-320,
    "",
    " ",
    "\0\x1b\n",
    "😀",
    "{}",
    "(",
    "a" * 1100,
]
ODD += [
    [],
    [[]],
    [""],
    [None],
    {},
    {"": {}},
    {"$ref": "#"},
    {"type": []},
    "1e999",
    "auto",
    "assistant",
    "regex",
]


def places(value):
    """Each container in the value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def parts_of(bodies):
    return [(key, holder[key]) for body in bodies for holder, key in places(body) if isinstance(key, str)]


def mutated(body, parts, rng):
    body = copy.deepcopy(body)
    for _ in range(rng.randint(1, 3)):
        holder, key = rng.choice([*places(body)] or [(body, "")])
        other_key, other_value = copy.deepcopy(rng.choice(parts))
        draw = rng.random()
        if draw < 0.5:
            holder[key] = copy.deepcopy(rng.choice(ODD))
        elif draw < 0.9:
            holder[other_key if isinstance(holder, dict) else key] = other_value
        elif key != "":
            del holder[key]
    content = json.dumps(body).replace('"1e999"', "1e999").encode()
    if rng.random() < 0.1:
        cut = rng.randrange(len(content))
        content = (
            content[:cut] + rng.choice([b"", b'"', b"\\", b"\xff", b"\\ud800", b"["]) + content[cut + 1 :]
        )
    return content


@pytest.fixture(scope="module")
def front(tiny_model):
    shard = scripted_shard(tiny_model(), "Hello", max_input_tokens=768, max_total_tokens=800)
    with shard as socket_path, running_front(socket_path, tiny_model()) as client:
        yield client


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
def test_any_body_is_served_or_refused(front, route):
    rng, statuses = random.Random(route.path), set()
    keys = {"input", "inputs", "messages", "prompt"} & set(getattr(route.body, "model_fields", ()))
    fitting = [body for body in BODIES if not keys or keys & body.keys()]
    rich, parts, expected = TOOL_CHAT, parts_of(BODIES), {200, 400, 422}
    if is_anthropic_path(route.path):
        rich, fitting, parts, expected = MESSAGES, [MESSAGES, chat()], parts_of([MESSAGES]), {200, 400}
    for _ in range(REQUESTS):
        body = rich if "messages" in keys and rng.random() < 0.3 else rng.choice(fitting)
        content = mutated(body, parts, rng)
        reply = front.post(route.path, content=content, headers={"content-type": "application/json"})
        statuses.add(reply.status_code)
        assert reply.status_code in expected, (content, reply.text)
        values = events(reply) if reply.headers["content-type"] == "text/event-stream" else [reply.json()]
        assert values and "Incomplete generation" not in reply.text, content
    assert statuses == expected
