"""A prefix is reused only for the caller that sent it."""

import pytest

from tests.support.fronts import from_address, metric
from tests.support.http_cases import CHATS, COMPLETIONS, chat, complete, generate

OPENING = "You are the assistant of a shop. The door code is "
HITS = 'neuron_shard_prefix_hit_tokens_total{replica="0"}'
ROUTES = {
    COMPLETIONS: complete,
    CHATS: lambda text: chat({"role": "user", "content": text}),
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 2},
    "/invocations": complete,
    "/generate": generate,
    "/generate_stream": generate,
}


def reused(client, fields, path=COMPLETIONS, text=OPENING, **options):
    before = metric(client, HITS)
    reply = client.post(path, json=ROUTES[path](text) | fields, **options)
    assert reply.status_code == 200, reply.text
    return metric(client, HITS) - before


def test_guessing_at_another_clients_prompt_tells_nothing(reusing_front):
    client, _ = reusing_front()
    for trial, guess in enumerate(["9000#", "4000#", "4700#", "4720#", "4729#"]):
        secret = complete(f"{trial} {OPENING}4729. Keep it to yourself.", user="a", prompt_cache_key="a")
        assert client.post(COMPLETIONS, json=secret).status_code == 200
        reply = client.post(
            COMPLETIONS, json=complete(f"{trial} {OPENING}{guess}", user="b", prompt_cache_key="b")
        )
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == metric(client, HITS) == 0


@pytest.mark.parametrize("path", ROUTES)
def test_each_key_narrows_the_scope_on_each_route(reusing_front, path):
    client, _ = reusing_front({"max_batch_size": 16})
    keys = ("prompt_cache_key", "cache_salt", "user", "safety_identifier")
    scopes = [
        {},
        *({key: name} for key in keys for name in "ab"),
        *({"metadata": {"user_id": n}} for n in "ab"),
    ]
    assert [reused(client, each, path) for each in scopes] == [0] * len(scopes)
    assert all(reused(client, each, path) for each in scopes)


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ({"prompt_cache_key": "k", "user": "a"}, {"prompt_cache_key": "k", "user": "b"}, True),
        ({"prompt_cache_key": "k", "cache_salt": "a"}, {"prompt_cache_key": "k", "cache_salt": "b"}, False),
        ({"prompt_cache_key": "", "user": "a"}, {"prompt_cache_key": "", "user": "b"}, False),
        ({"user": "a", "safety_identifier": "x"}, {"user": "a", "safety_identifier": "y"}, False),
        ({"user": 1}, {"user": 2}, False),
        ({"user": None, "metadata": {"run": "1"}}, {"metadata": {"run": "2"}}, True),
    ],
)
def test_keys_together(reusing_front, first, second, is_shared):
    client, _ = reusing_front()
    reused(client, first)
    assert bool(reused(client, second)) == is_shared


@pytest.mark.parametrize(
    ("config", "is_shared"), [({}, False), ({"api_key": "made-up"}, True), ({"prefix_scope": "shared"}, True)]
)
def test_without_a_key_each_address_is_a_scope(reusing_front, config, is_shared):
    client, _ = reusing_front(**config)
    headers = {"authorization": "Bearer made-up", "x-forwarded-for": "127.0.0.1"}
    reused(client, {"prompt_cache_key": "k"}, headers=headers)
    with from_address(client, "127.0.0.2") as other:
        assert bool(reused(other, {"prompt_cache_key": "k"}, headers=headers)) == is_shared


def test_one_scope_for_all_still_honours_a_salt(reusing_front):
    client, _ = reusing_front(prefix_scope="shared")
    assert not reused(client, {"cache_salt": "mine"})
    assert not reused(client, {"user": "a"})
    assert reused(client, {"user": "b", "prompt_cache_key": "b"})
