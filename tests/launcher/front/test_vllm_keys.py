"""The keys that vLLM's clients and today's frameworks send."""

import json
import math

import pytest
from tokenizers import Tokenizer

from launcher.front.openai.replies import chat_logprob
from shard.text import Vocabulary
from shard.types import Generation, Token
from tests.support.fronts import answer_of, running_front
from tests.support.http_cases import CHATS, CITY, COMPLETIONS, LETTERS, PROMPT, chat, complete
from tests.support.shards import CHUNKED, running_shard


@pytest.fixture(scope="module")
def front(tiny_model):
    with (
        running_shard(tiny_model(), **CHUNKED) as socket_path,
        running_front(socket_path, tiny_model()) as client,
    ):
        yield client


def text(client, *prompt, **fields):
    reply = client.post(COMPLETIONS, json=complete(*prompt, **fields))
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def test_keys_that_cannot_change_the_answer_are_accepted(front):
    harmless = {
        "verbosity": "low",
        "prompt_cache_retention": "24h",
        "client_metadata": {"id": "0"},
        "max_retries": 2,
        "guided_decoding_backend": "xgrammar",
        "structured_outputs": {"json": None, "disable_fallback": True},
        "store": True,
        "stream_options": {"include_obfuscation": True},
    }
    assert text(front, **harmless, add_special_tokens=True) == text(front)
    harmless |= {
        "add_special_tokens": False,
        "function_call": "none",
        "functions": [],
        "reasoning": {"effort": None},
        "web_search_options": {"search_context_size": "low"},
    }
    assert answer_of(front, max_tokens=6, **harmless) == answer_of(front, max_tokens=6)


def test_their_other_values_are_refused(front):
    assert front.post(COMPLETIONS, json=complete(add_special_tokens=False)).status_code == 422
    for key, value in [
        ("add_special_tokens", True),
        ("function_call", {"name": "a"}),
        ("functions", [{"name": "a"}]),
        ("reasoning", {"effort": "low"}),
    ]:
        assert f"`{key}` is not supported" in front.post(CHATS, json=chat(**{key: value})).json()["error"]


@pytest.mark.parametrize(
    ("key", "value", "read", "wanted"),
    [
        ("regex", "qw+", lambda text: text.rstrip("w"), ["q"]),
        ("choice", ["a+b (1)", "[$.]|\\"], str, ["a+b (1)", "[$.]|\\"]),
        ("json", {**CITY, "additionalProperties": False}, json.loads, [{"city": "Paris"}, {"city": "Rome"}]),
        ("json", '{"const": 7}', json.loads, [7]),
        ("grammar", 'root ::= "(" word ")"\nword ::= "ebb" | "flow"', str, ["(ebb)", "(flow)"]),
        ("grammar", 'start: "ebb" | "flow"', str, ["ebb", "flow"]),
    ],
)
def test_a_format_holds_under_either_of_its_names(front, key, value, read, wanted):
    assert read(answer_of(front, structured_outputs={key: value})[1]) in wanted
    assert read(text(front, max_tokens=None, **{f"guided_{key}": value})) in wanted


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": "a", "guided_choice": ["b"]}, "give only one of"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "not both"),
        ({"guided_regex": "a", "response_format": LETTERS}, "given twice"),
        ({"guided_choice": []}, "at least 1 item"),
        ({"guided_regex": "(a"}, "The grammar cannot be used"),
        ({"guided_whitespace_pattern": " "}, "`whitespace_pattern` is not supported"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "`structural_tag` is not supported"),
        ({"truncate_prompt_tokens": 0}, "must be strictly positive, or -1"),
        ({"bad_words": ["ebb"]}, "`bad_words` is not supported"),
        ({"max_tokens": 256}, "must be <= 256"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_done_is_refused_by_name_before_a_stream_starts(front, fields, cause, stream):
    for path, body in [(CHATS, chat), (COMPLETIONS, complete)]:
        reply = front.post(path, json=body(stream=stream, **fields))
        assert reply.status_code == 422 and cause in reply.json()["error"]


def test_a_prompt_keeps_its_last_tokens(front, tiny_model):
    vocabulary = Vocabulary.load(tiny_model())
    ids = vocabulary.encode(PROMPT)
    for prompt, kept in [(ids, ids[-4:]), (PROMPT, ids[:1] + ids[-3:])]:
        assert text(front, prompt, truncate_prompt_tokens=4, echo=True) == text(front, kept, echo=True)
    assert text(front, truncate_prompt_tokens=10**6, echo=True) == text(front, echo=True)


@pytest.mark.parametrize(
    ("kept", "max_tokens", "tokens"), [(9, 1, 9), (129, 1, 128), (-1, 1, 128), (-1, 200, 56)]
)
def test_a_long_chat_is_cut_to_what_was_asked_or_to_what_fits(front, kept, max_tokens, tokens):
    body = chat({"role": "user", "content": PROMPT * 100}, truncate_prompt_tokens=kept, max_tokens=max_tokens)
    assert front.post(CHATS, json=body).json()["usage"]["prompt_tokens"] == tokens
    listed, whole = (
        front.post("/chat_tokenize", json=each).json()["tokenize_response"]
        for each in (body, {**body, "truncate_prompt_tokens": None})
    )
    assert listed == whole[-tokens:]


def test_models_have_their_context_length(front):
    [model] = front.get("/v1/models").json()["data"]
    assert (model["context_length"], model["max_model_len"], model["max_input_tokens"]) == (256, 256, 128)


def test_an_impossible_token_has_openais_logprob(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))
    generation = Generation(
        0, Token(9, -0.5, "a", False), None, top_tokens=(Token(8, -math.inf, "b", False),)
    )
    entry = chat_logprob(tokenizer, generation)
    assert (entry["logprob"], entry["top_logprobs"][0]["logprob"]) == (-0.5, -9999.0)
