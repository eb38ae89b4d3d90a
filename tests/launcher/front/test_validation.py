"""Oversized prompts, stop lists and grammars."""

import threading

import pytest
from pydantic import ValidationError
from tokenizers import Tokenizer, models, pre_tokenizers

from launcher.chat import model
from launcher.chat.templates import ChatTemplate
from launcher.front.core import base_service, validation
from launcher.front.core.errors import ApiError
from launcher.front.openai.bodies import ChatBody, CompletionBody
from launcher.front.tgi.generate import GenerateBody
from shard.text import Vocabulary
from tests.support.fronts import start_request
from tests.support.http_cases import CHATS, WEATHER, chat, complete, generate


def regex(length):
    return {"type": "regex", "value": "q" * length}


def test_oversized_requests_are_refused_without_waiting_for_a_slot(gated_front):
    client, backend = gated_front(slots=1, payload_limit=3_000_000, max_stop_sequences=100)
    schema = {"type": "object", "description": "é" * 500_000}
    tool = {"type": "function", "function": {"name": "a", "parameters": {"$comment": "a" * 500_000}}}
    backend.hold()
    with start_request(client, "/generate", generate()):
        backend.waiting.wait(60)
        for path, body, words in [
            (
                "/generate",
                generate("a" * 2_000_001, truncate=5),
                "at most 2000000 characters. Given: 2000001",
            ),
            ("/generate", generate("q " * 900_000), "less than 768 tokens"),
            ("/generate", generate(stop=["a"] * 65), "up to 64 stop sequences. Given: 65"),
            ("/generate", generate(stop=["a" * 1025]), "at most 1024 characters. Given: 1025"),
            ("/generate", generate(grammar=regex(500_001)), "at most 500000 characters. Given: 500001"),
            (CHATS, chat(stop="a" * 1025), "at most 1024 characters"),
            (CHATS, chat(response_format={"type": "json", "value": schema}), "Given: 500034"),
            (CHATS, chat(tools=[WEATHER] * 1025), "`tools` should have at most 1024 items"),
        ]:
            reply = client.post(path, json=body)
            assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
            assert words in reply.json()["error"]
        reply = client.post(CHATS, json=chat(tools=[tool], tool_choice="required"))
        assert reply.status_code == 422 and "at most 500000 characters" in reply.json()["error"]


def test_requests_at_the_limits_are_served(gated_front):
    client, _ = gated_front(max_stop_sequences=64)
    schema = {"const": 7, "description": "é" * (500_000 - len('{"const":7,"description":""}'))}
    body = generate(stop=["a" * 1024] * 64, grammar={"type": "json", "value": schema})
    assert client.post("/generate", json=body).json() == {"generated_text": "7"}


def test_a_huge_prompt_is_truncated_to_its_end(gated_front):
    client, _ = gated_front()
    huge, short = (
        client.post("/generate", json=generate("q " * count + "Paris lies on the Seine", truncate=5))
        for count in (50_000, 5)
    )
    assert (huge.json(), huge.headers["x-prompt-tokens"]) == (short.json(), "5")


WRONG = [1] * 1000


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        (GenerateBody, generate(stop=WRONG)),
        (CompletionBody, complete([None] * 1000)),
        (ChatBody, chat(stop=WRONG)),
        (ChatBody, chat(*WRONG)),
        (ChatBody, chat({"role": "user", "content": WRONG})),
        (ChatBody, chat({"role": "assistant", "tool_calls": WRONG})),
        (ChatBody, chat(tools=WRONG)),
    ],
)
def test_checking_a_list_stops_at_its_first_mistake(shape, body):
    with pytest.raises(ValidationError) as refusal:
        shape.model_validate(body)
    assert refusal.value.error_count() <= 4  # one for each branch of a union


@pytest.mark.parametrize(
    ("owner", "name"), [(base_service, "parse"), (ChatTemplate, "render"), (model, "demands_of")]
)
def test_work_on_a_large_body_is_done_off_the_event_loop(gated_front, monkeypatch, owner, name):
    client, _ = gated_front()
    work, threads = getattr(owner, name), []

    def watched(*arguments):
        threads.append(threading.current_thread().name)
        return work(*arguments)

    monkeypatch.setattr(owner, name, watched)
    for size in (1, 10_000):
        threads.clear()
        tool = {"type": "function", "function": {"name": "a", "parameters": {"examples": [{}] * size}}}
        client.post(CHATS, json=chat(tools=[tool]))
        is_costly = size > 1 or owner is not base_service  # even a small schema may be slow to loosen
        assert {thread.startswith("validation") for thread in threads} == {is_costly}


def words():
    """A token for each word."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Vocabulary(tokenizer, None, frozenset())


def test_only_the_start_of_a_hopeless_prompt_is_read():
    with pytest.raises(ApiError, match="less than 100 tokens. Given: 10400 in the first 20800 characters"):
        validation.prompt_length(words(), "a " * 1_000_000, True, None, 100)
    assert validation.prompt_length(words(), "a " * 1_000_000, True, 7, 100) == 7


def test_a_long_prompt_of_few_tokens_is_counted_whole():
    assert validation.prompt_length(words(), ("a" * 999 + " ") * 90, True, None, 100) == 90
