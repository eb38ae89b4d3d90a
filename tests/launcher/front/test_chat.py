"""What the OpenAI-style routes make of a model's output. Streamed and plain replies must agree."""

import json
import re
import shutil

import pytest
from jsonschema import validate
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from shard.text import Vocabulary
from tests.support.fronts import events, running_front
from tests.support.http_cases import CHATS, COMPLETIONS, QUESTION, WEATHER, chat, complete, generate
from tests.support.shards import scripted_shard

CALL = '{"name": "weather", "parameters": {"city": "Rome"}}'


def both_ways(client, **fields):
    """The content or the call's arguments, and the finish reason, after checking that a stream agrees."""
    body = chat(**{"max_tokens": None, "logprobs": True, **fields})
    plain = client.post(CHATS, json=body).json()
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, counts, done = events(client.post(CHATS, json={**body, **streaming}))
    [choice], parts = plain["choices"], [chunk["choices"][0] for chunk in chunks]

    def text(message):
        return (
            message["tool_calls"][0]["function"]["arguments"]
            if "tool_calls" in message
            else message["content"]
        )

    assert "".join(text(part["delta"]) for part in parts) == text(choice["message"])
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
    assert [part["delta"].get("role") for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert [entry for part in parts for entry in part["logprobs"]["content"]] == choice["logprobs"]["content"]
    assert (counts["usage"], done) == (plain["usage"], "[DONE]")
    return text(choice["message"]), choice["finish_reason"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("qq Paris END qq", "stop")),
        ({"stop": "END"}, ("qq Paris ", "stop")),
        ({"stop": ["END", "ari"]}, ("qq P", "stop")),
        ({"stop": ["ENDS", "qq!"]}, ("qq Paris END qq", "stop")),
        ({"stop": ["qq"], "max_tokens": 1}, ("q", "length")),
        ({"stop": ["qq"], "max_tokens": 2}, ("", "stop")),
    ],
)
def test_a_reply_ends_before_its_stop_string(scripted_front, fields, expected):
    client = scripted_front("qq Paris END qq")
    assert both_ways(client, **fields) == expected
    body = complete(**{"max_tokens": None, **fields})
    [choice] = client.post(COMPLETIONS, json=body).json()["choices"]
    parts = [
        each["choices"][0] for each in events(client.post(COMPLETIONS, json={**body, "stream": True}))[:-1]
    ]
    assert (choice["text"], choice["finish_reason"]) == expected
    assert ("".join(part["text"] for part in parts), parts[-1]["finish_reason"]) == expected


def test_each_prompt_of_a_streamed_completion_keeps_its_index(scripted_front):
    client = scripted_front(lambda prompt: prompt.removeprefix("<s>").upper())
    texts = ["", ""]
    for event in events(client.post(COMPLETIONS, json=complete(["abc", "wxyz"], stream=True)))[:-1]:
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == ["ABC", "WXYZ"]


def test_a_call_is_not_broken_by_stop_strings(scripted_front):
    assert both_ways(scripted_front(CALL), tools=[WEATHER], stop=["city"]) == (
        '{"city": "Rome"}',
        "tool_calls",
    )


@pytest.mark.slow
def test_a_random_model_makes_only_valid_calls(gated_front):
    client, _ = gated_front()
    schemas = {
        "é": {
            "properties": {"at": {"$ref": "#/$defs/At"}, "name": {"type": "boolean"}},
            "required": ["at"],
            "$defs": {"At": {"enum": ["}", {"a": 1}]}},
        },
        "b": None,
    }
    tools = [
        {"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()
    ]
    names = []
    for seed in range(20):
        body = chat(tools=tools, tool_choice="required", temperature=3, seed=seed, max_tokens=None)
        [choice] = client.post(CHATS, json=body).json()["choices"]
        for call in choice["message"].get("tool_calls", ()):
            names.append(name := call["function"]["name"])
            validate(json.loads(call["function"]["arguments"]), schemas[name] or {"type": "object"})
    assert set(names) == set(schemas) and len(names) >= 20


def test_the_template_writes_the_only_bos_and_tool_prompt_replaces_the_instruction(scripted_front):
    prompts = []
    client = scripted_front(lambda prompt: prompts.append(prompt) or CALL)
    body = chat(tools=[WEATHER], tool_prompt="Pick one.", max_tokens=None)
    counted = client.post(CHATS, json=body).json()["usage"]["prompt_tokens"]
    tokenized = client.post("/chat_tokenize", json=body).json()
    expected = f"<s>user: {QUESTION['content']}\n---\n{json.dumps([WEATHER])}\nPick one.<|eot|>assistant:"
    assert prompts[-1] == tokenized["templated_text"] == expected
    assert counted == len(tokenized["tokenize_response"])


def test_neutral_values_change_nothing_and_real_ones_do(gated_front):
    client, _ = gated_front()

    def content(**fields):
        return client.post(CHATS, json=chat(max_tokens=60, **fields)).json()["choices"][0]["message"][
            "content"
        ]

    greedy = content()
    assert content(presence_penalty=0, frequency_penalty=0, n=1, logit_bias={}, store=False) == greedy
    assert content(top_p=0.99, top_k=50) == greedy  # temperature 0 outranks the filters
    assert content(temperature=1, top_k=1) == content(temperature=1, top_p=1e-6) == greedy
    assert content(presence_penalty=-1.5) not in (greedy, content(repetition_penalty=0.5))
    for fields in ({"temperature": None, "seed": 1}, {"repetition_penalty": 5}, {"frequency_penalty": 2}):
        assert content(**fields) != greedy


def test_half_a_character_before_the_end_is_shown_as_on_generate(scripted_front, tiny_model):
    client = scripted_front(Vocabulary.load(tiny_model()).encode("qé", False)[:-1])
    assert client.post("/generate", json={"inputs": "a"}).json() == {"generated_text": "q\ufffd"}
    assert both_ways(client) == ("q\ufffd", "stop")


def test_a_recursive_schema_is_followed(scripted_front):
    nested = '{"next": {"next": {"next": null}}}'
    link = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
    schema = {"type": "object", "properties": {"next": link}, "required": ["next"]}
    client = scripted_front(nested)
    assert both_ways(client, response_format={"type": "json", "value": schema}) == (nested, "stop")


@pytest.mark.parametrize("pattern", [" a", "a", " {2}a"])
def test_a_sentencepiece_model_keeps_the_spaces_that_a_pattern_begins_with(tiny_model, tmp_path, pattern):
    pieces = ["<unk>", "<s>", "</s>", "<|eot|>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(pieces[:4])
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    tokenizer.save(str(folder / "tokenizer.json"))
    grammar = {"type": "regex", "value": pattern}
    with scripted_shard(folder, [6]) as socket_path, running_front(socket_path, folder) as client:
        texts = {both_ways(client, response_format=grammar)[0]}
        for prompt in ("a", "a<|eot|>"):
            reply = client.post(COMPLETIONS, json=complete(prompt, response_format=grammar))
            texts.add(reply.json()["choices"][0]["text"])
            texts.add(
                client.post("/generate", json=generate(prompt, grammar=grammar)).json()["generated_text"]
            )
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []


def test_a_reply_on_a_sentencepiece_model_has_a_leading_space_only_if_it_continues(tiny_model, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "<|eot|>", "▁On", "▁the", "▁Seine"]
    tokenizer = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, "<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(pieces[:4])
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    tokenizer.save(str(folder / "tokenizer.json"))
    with scripted_shard(folder, [4, 5, 6]) as socket_path, running_front(socket_path, folder) as client:
        assert both_ways(client)[0] == tokenizer.decode([4, 5, 6]) == "On the Seine"
        [choice] = client.post(CHATS, json=chat(top_logprobs=1)).json()["choices"]
        first = choice["logprobs"]["content"][0]
        assert first["token"] == first["top_logprobs"][0]["token"] == "On"
        begun = {"role": "assistant", "content": "Paris:"}
        assert both_ways(client, messages=[QUESTION, begun])[0] == " On the Seine"
        assert client.post(COMPLETIONS, json=complete()).json()["choices"][0]["text"] == " On the Seine"
