"""Limits on the time and memory that a well-formed request may cost."""

import asyncio
import json
import threading
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.chat import sandbox
from launcher.chat.errors import TemplateError
from launcher.chat.messages import Message
from launcher.chat.templates import ChatTemplate
from launcher.front.core import service, token_spans
from launcher.front.core.workers import Workers
from launcher.limits import count_values
from tests.support.fronts import connect, metric, request_bytes, start_request
from tests.support.http_cases import CHATS, COMPLETIONS, QUESTION, WEATHER, chat, complete, generate
from tests.support.shards import wait_until

CALL = {"function": {"name": "a"}}
LONG = "x" * 100_000


def calling(count):
    return {"role": "assistant", "tool_calls": [CALL] * count}


def test_a_request_past_a_limit_gets_a_short_refusal_that_names_it(gated_front):
    client, _ = gated_front()
    for path, body, words in [
        (CHATS, chat(model=LONG), "`model` should have at most 1024 characters"),
        (COMPLETIONS, complete(model=LONG), "`model` should have at most 1024 characters"),
        (CHATS, chat(tools=[{"type": "function", "function": {"name": LONG}}]), "at most 1024 characters"),
        (CHATS, chat(tools=[WEATHER], tool_choice=LONG), "not found"),
        (CHATS, chat({"role": "user", "content": [{"type": LONG}]}), "content is not supported"),
        (CHATS, chat(*[QUESTION] * 10_001), "`messages` should have at most 10000 items"),
        (CHATS, chat(calling(5000), calling(5001)), "at most 10000 tool calls, not 10001"),
        (CHATS, chat(calling(70_000)), "at most 200000 values"),
        (CHATS, chat(chat_template_kwargs={"eos_token": LONG}), "`eos_token` must have at most 1024"),
        ("/generate", generate(grammar={"type": "json", "value": str([0] * 200_000)}), "200000 values"),
        ("/tokenize", generate("é" * 125_001), "at most 250000 bytes: send it in parts. Given: 250002"),
        ("/chat_tokenize", chat({"role": "user", "content": LONG * 3}), "at most 250000 bytes"),
    ]:
        reply = client.post(path, json=body)
        assert reply.status_code == 422 and words in reply.json()["error"]
        assert len(reply.json()["error"]) <= 2000


def test_the_longest_chat_is_served_as_far_as_the_models_own_limit(gated_front):
    client, _ = gated_front()
    reply = client.post(CHATS, json=chat(*[calling(1)] * 10_000, model="m" * 1024))
    assert "must have less than 768 tokens" in reply.json()["error"]


def test_deep_nesting_is_refused_and_the_deepest_allowed_is_no_fault(gated_front):
    client, _ = gated_front()

    def post(depth):
        schema = json.loads('{"not":' * depth + "{}" + "}" * depth)
        tool = {"type": "function", "function": {"name": "a", "parameters": schema}}
        return client.post(CHATS, json=chat(tools=[tool], tool_choice="required")).status_code

    assert [post(195), post(201)] == [422, 400]


TEXTS = st.text('\\",[{a', max_size=5)
VALUES = st.recursive(
    TEXTS | st.integers(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
)


@pytest.mark.slow
@given(VALUES)
def test_values_are_counted_without_the_punctuation_in_strings(value):
    def count(value):
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return 1 + sum(map(count, children))

    assert count_values(json.dumps(value).encode()) == count(value)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% for m in messages %}{{ rule }}{% endfor %}", "at most 2000000 characters"),
        (
            "{% set all = namespace(text='') %}"
            "{% for m in messages %}{% set all.text = all.text + rule %}{% endfor %}",
            "at most 2000000 characters",
        ),
        ("{% for a in messages %}{% for b in messages %}{{ b.x }}{% endfor %}{% endfor %}", "5000 steps"),
    ],
)
def test_a_template_cannot_multiply_a_request_without_limit(monkeypatch, source, words):
    monkeypatch.setattr(sandbox, "MAX_TEMPLATE_STEPS", 5000)
    template, question = ChatTemplate(source, {}), Message.model_validate(QUESTION)
    with pytest.raises(TemplateError, match=words):
        template.render([question] * 100, {"rule": LONG})
    assert len(template.render([question] * 10, {"rule": LONG})) in (0, 10 * len(LONG))


def test_tokenizing_a_long_text_gives_every_token_and_counts_as_a_request(gated_front):
    client, backend = gated_front(max_concurrent_requests=1)
    text = "The Seine runs to the sea. " * 500
    assert "".join(span["text"] for span in client.post("/tokenize", json=generate(text)).json()) == text
    backend.hold()
    with start_request(client, "/generate", generate()):
        backend.waiting.wait(60)
        assert client.post("/tokenize", json=generate()).status_code == 429


def test_an_ordinary_prompt_does_not_wait_for_large_ones(gated_front, monkeypatch):
    client, _ = gated_front()
    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(token_spans, "_as_json", lambda *_: (entered.set(), release.wait(60), "[]")[-1])
    with (
        start_request(client, "/tokenize", generate(LONG)),
        start_request(client, "/tokenize", generate(LONG)),
    ):
        entered.wait(60)
        reply = client.post("/generate", json=generate("word " * 2000, truncate=5), timeout=20)
        release.set()
    assert reply.status_code == 200


def test_an_abandoned_job_that_has_not_begun_is_forgotten_at_once():
    release = threading.Event()

    async def scenario():
        workers = Workers()

        def never():
            raise AssertionError

        forgotten = weakref.ref(never)
        jobs = [asyncio.ensure_future(workers.compute(10**6, work)) for work in (release.wait, never)]
        del never
        await asyncio.sleep(0)
        jobs.pop().cancel()
        await asyncio.sleep(0.01)
        is_forgotten = forgotten() is None
        release.set()
        assert await jobs[0] and is_forgotten

    asyncio.run(scenario())


def test_large_bodies_share_a_budget_that_leaves_room_for_small_ones(gated_front, monkeypatch):
    monkeypatch.setattr(service, "LEAST_MEMORY_BUDGET", 1_000_000)
    client, _ = gated_front(max_concurrent_requests=4)
    large = generate("q " * 100_000, truncate=5)
    with connect(client) as half_sent:
        half_sent.sendall(request_bytes("/generate", generate(LONG * 15))[:-5])
        wait_until(lambda: "too many large requests" in client.post("/generate", json=large).text)
        assert client.post("/generate", json=generate()).status_code == 200
    wait_until(lambda: client.post("/generate", json=large).status_code == 200)


def test_no_request_adds_a_series_of_its_own_to_the_metrics(gated_front):
    client, _ = gated_front()
    client.post("/Secret", json=chat())
    for body in (chat(model="Secret"), chat(Secret=1), chat(tools=[WEATHER], tool_choice="Secret")):
        assert "Secret" not in str(client.post(CHATS, json=body).headers)
    assert metric(client, "tgi_request_count") == 3
    assert "Secret" not in client.get("/metrics").text
