"""Completions, sampling options, usage and model names on OpenAI's routes, with a real tiny model."""

import json
import shutil

import pytest

from shard.text import Vocabulary
from shard.types import SetupError, ShardStats
from shard.wire.client import ShardClient
from tests.support.fronts import MODEL_ID, answer_of, events, running_front
from tests.support.http_cases import CHATS, CITY, COMPLETIONS, PROMPT, chat, complete, generate
from tests.support.models import EOS
from tests.support.shards import CHUNKED, make_engine, running_shard, scripted, serving_engine


@pytest.fixture(scope="module")
def front(tiny_model):
    with (
        running_shard(tiny_model(), **CHUNKED) as socket_path,
        running_front(socket_path, tiny_model()) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return Vocabulary.load(tiny_model())


@pytest.fixture
def recorded(tiny_model):
    """A shard's socket, and the requests that it has been sent."""
    engine, _ = make_engine(tiny_model(), scripted(tiny_model(), "qq"), **CHUNKED)
    received, prefill = [], engine.prefill

    def recording_prefill(batch_id, requests, *rest):
        received.extend(requests)
        return prefill(batch_id, requests, *rest)

    engine.prefill = recording_prefill
    with serving_engine(engine) as socket_path:
        yield socket_path, received


def choices(client, *prompt, **fields):
    reply = client.post(COMPLETIONS, json=complete(*prompt, **fields))
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def texts(client, *prompt, **fields):
    return [choice["text"] for choice in choices(client, *prompt, **fields)]


def test_token_ids_give_what_their_text_gives(front, vocabulary):
    prompts = [PROMPT, "Once"]
    ids = [vocabulary.encode(each) for each in prompts]
    assert texts(front, ids) == texts(front, prompts) == texts(front, ids[0]) + texts(front, ids[1])
    assert texts(front, ids[0], echo=True, max_tokens=0) == [f"<s>{PROMPT}"]


def test_echo_gives_the_logprobs_of_transformers_and_offsets_into_the_text(front, vocabulary, tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    ids = vocabulary.encode(PROMPT)
    with torch.no_grad():
        rows = (
            AutoModelForCausalLM.from_pretrained(tiny_model())(torch.tensor([ids])).logits[0].log_softmax(-1)
        )
    reply = front.post(COMPLETIONS, json=complete(echo=True, logprobs=0, max_tokens=0)).json()
    [choice] = reply["choices"]
    scores = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == (
        PROMPT,
        "length",
        0,
    )
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    expected = [rows[place, token].item() for place, token in enumerate(ids[1:])]
    assert scores["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    assert all(map(PROMPT.startswith, scores["tokens"][1:], scores["text_offset"][1:]))
    [longer] = choices(front, echo=True, logprobs=2, max_tokens=1)
    best = [max(each.values()) for each in longer["logprobs"]["top_logprobs"][1:]]
    assert best == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)
    assert longer["logprobs"]["text_offset"][-1] == len(PROMPT)


def test_a_streamed_completion_adds_up_to_the_plain_one_with_running_counts(front):
    fields = {"echo": True, "logprobs": 2}
    [plain] = choices(front, **fields)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, total, _ = events(
        front.post(COMPLETIONS, json=complete(**fields, stream=True, stream_options=options))
    )
    parts = [chunk["choices"][0] for chunk in chunks]
    assert "".join(part["text"] for part in parts) == plain["text"]
    for key in ("tokens", "text_offset"):
        assert [each for part in parts for each in part["logprobs"][key]] == plain["logprobs"][key]
    assert [chunk["usage"]["completion_tokens"] for chunk in [*chunks, total]] == [1, 2, 3, 4, 5, 6, 6]
    chunks = events(front.post(CHATS, json=chat(stream=True, stream_options=options)))[:-1]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 5, 6, 6]


def test_n_gives_each_prompt_its_own_seeded_samples_and_counts_it_once(front, vocabulary):
    prompts, sampled = [PROMPT, "Once"], {"temperature": 2, "ignore_eos": True}
    reply = front.post(COMPLETIONS, json=complete(prompts, n=3, seed=5, **sampled)).json()
    alone = [texts(front, prompt, seed=seed, **sampled)[0] for prompt in prompts for seed in (5, 6, 7)]
    assert [(each["index"], each["text"]) for each in reply["choices"]] == list(enumerate(alone))
    assert reply["usage"]["prompt_tokens"] == sum(len(vocabulary.encode(each)) for each in prompts)
    assert reply["usage"]["completion_tokens"] == 36
    body = chat(n=3, seed=5, **sampled)
    plain = [each["message"]["content"] for each in front.post(CHATS, json=body).json()["choices"]]
    streamed = ["", "", ""]
    for chunk in events(front.post(CHATS, json={**body, "stream": True}))[:-1]:
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["delta"]["content"]
    assert streamed == plain and len(set(plain)) == 3


def test_usage_counts_the_tokens_that_an_earlier_request_left_in_the_cache(front):
    body = complete("A prompt that no other test sends, and long enough to be worth keeping. " * 2, n=2)
    first, second = (front.post(COMPLETIONS, json=body).json()["usage"] for _ in range(2))
    assert first["prompt_tokens_details"]["cached_tokens"] <= 2
    assert second["prompt_tokens_details"]["cached_tokens"] > second["prompt_tokens"] // 2


def test_what_ends_an_output(scripted_front, vocabulary):
    client = scripted_front("qzqzq")
    [z] = vocabulary.encode("z", False)

    def ending(**fields):
        [choice] = choices(client, **{"max_tokens": 9, **fields})
        assert answer_of(client, **{"max_tokens": 9, **fields})[1::2] == (
            choice["text"],
            choice["finish_reason"],
        )
        return choice["text"], choice["finish_reason"]

    assert ending(ignore_eos=True) == ("qzqzq", "length")
    assert ending(stop_token_ids=[z]) == ending(stop_token_ids=[z], max_tokens=2) == ("q", "stop")
    assert ending(stop="z", min_tokens=2) == ("qzq", "stop")
    assert ending(logit_bias={str(EOS): 100}) == ("", "stop")


def test_logprobs_have_the_bytes_of_parts_of_characters(scripted_front):
    reply = scripted_front("q東").post(CHATS, json=chat(top_logprobs=1, max_tokens=4)).json()
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [each["bytes"] for each in entries] == [[byte] for byte in "q東".encode()]
    assert [each["top_logprobs"][0]["bytes"] for each in entries] == [each["bytes"] for each in entries]


@pytest.mark.parametrize(
    ("path", "body"), [(CHATS, chat()), (COMPLETIONS, complete()), ("/v1/responses", {"input": "Hi"})]
)
def test_options_reach_the_shard_with_openais_meaning(recorded, tiny_model, path, body):
    socket_path, received = recorded
    with running_front(socket_path, tiny_model()) as client:
        fields = {"temperature": 1, "presence_penalty": 0.1, "min_p": 0.2, "top_k": -1, "seed": -1}
        for _ in range(2):
            client.post(path, json={**body, **fields}).raise_for_status()
    first, second = (each.sampling for each in received)
    assert (first.presence_penalty, first.repetition_penalty, first.min_p, first.top_k) == (0.1, 1, 0.2, 0)
    assert first.seed != second.seed


@pytest.mark.parametrize("kind", ["json", "json_object", "json_schema"])
def test_a_format_may_call_its_schema_schema(front, kind):
    content = answer_of(front, response_format={"type": kind, "schema": CITY})[1]
    assert json.loads(content)["city"] in ("Paris", "Rome")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 129}, "`n` should be less than or equal to 128"),
        ({"n": 0}, "`n`"),
        ({"logprobs": 6}, "`logprobs`"),
        ({"logit_bias": {"a": 1}}, "`a` is not a token id (in `logit_bias`)"),
        ({"logit_bias": {"1": 101}}, "`logit_bias.1`"),
        ({"logit_bias": {"999999": 1}}, "logit_bias must be from 0 to"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "at most 1024 tokens"),
        ({"stop_token_ids": [1] * 65}, "`stop_token_ids` should have at most 64"),
        ({"min_tokens": 7}, "`min_tokens` must be at most"),
        ({"min_p": 1.5}, "`min_p`"),
        ({"prompt": [[1], []]}, "cannot be empty"),
        ({"prompt": [1, 999_999]}, "the prompt must be from 0 to"),
        ({"prompt": [1] * 129}, "less than 128 tokens"),
        ({"prompt": [[1]] * 33}, "batch size of 32"),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(front, fields, words):
    reply = front.post(COMPLETIONS, json={**complete(), **fields})
    assert reply.status_code == 422 and words in reply.json()["error"]


def test_echo_with_logprobs_is_refused_where_the_engine_has_none(gated_front):
    client, _ = gated_front()
    reply = client.post(COMPLETIONS, json=complete(echo=True, logprobs=1))
    assert reply.status_code == 422 and "`echo` with `logprobs`" in reply.json()["error"]
    assert texts(client, echo=True)[0].startswith(PROMPT)


def test_served_names_are_listed_and_shown(scripted_front):
    client = scripted_front("q", served_model_name=("acme/small", "gpt-4o"))
    assert [each["id"] for each in client.get("/v1/models").json()["data"]] == ["acme/small", "gpt-4o"]
    assert client.get("/v1/models/acme/small").json()["id"] == "acme/small"
    assert client.get("/v1/models/other").status_code == 404
    assert client.post(CHATS, json=chat()).json()["model"] == "acme/small"
    assert client.post(COMPLETIONS, json=complete(model="other")).json()["model"] == "acme/small"


def test_a_name_picks_an_adapter_and_an_unknown_one_is_refused(recorded, tiny_model, monkeypatch):
    socket_path, received = recorded
    monkeypatch.setattr(ShardClient, "stats", lambda *_: ShardStats(4, 0, 0, 0, 0, 0, 0.0, True, ["sql"]))
    with running_front(socket_path, tiny_model(), served_model_name=("small",)) as client:
        listed = client.get("/v1/models").json()["data"]
        assert [(each["id"], each.get("parent")) for each in listed] == [("small", None), ("sql", "small")]
        for name, adapter in [
            ("sql", "sql"),
            ("small", None),
            ("tgi", None),
            (MODEL_ID, None),
            ("other", 422),
        ]:
            for path, body in [
                (CHATS, chat(model=name)),
                (COMPLETIONS, complete(model=name)),
                ("/v1/responses", {"input": "Hi", "model": name}),
                *((path, generate() | {"model": name}) for path in ("/", "/generate", "/invocations")),
                ("/generate", generate(adapter_id=name)),
            ]:
                received.clear()
                reply = client.post(path, json=body)
                assert (received[0].adapter_id if received else reply.status_code) == adapter
        assert "choose one of `small`, `sql`" in reply.json()["error"]
        both = client.post("/generate", json=generate(adapter_id="tgi") | {"model": "sql"})
        assert "give only one" in both.json()["error"]
        misplaced = client.post("/v1/responses", json={"input": "Hi", "adapter_id": "sql"})
        assert "name the adapter in `model`" in misplaced.text


def test_generation_defaults_fill_only_what_openais_routes_leave_out(recorded, tiny_model, tmp_path):
    socket_path, received = recorded
    folder = shutil.copytree(tiny_model(), tmp_path / "model")

    def sent(settings, path, body, is_on=True):
        (folder / "generation_config.json").write_text(json.dumps(settings))
        with running_front(socket_path, folder, generation_defaults=is_on) as client:
            client.post(path, json=body).raise_for_status()
        return received[-1].sampling.temperature, received[-1].sampling.top_k, received[-1].sampling.is_random

    settings = {"do_sample": True, "temperature": 0.5, "top_k": 20}
    assert sent(settings, CHATS, chat(temperature=None)) == (0.5, 20, True)
    assert sent(settings, COMPLETIONS, complete(temperature=2, top_k=-1)) == (2, 0, True)
    assert sent(settings, CHATS, chat(temperature=None), is_on=False) == (1, 0, True)
    assert sent(settings, "/generate", generate()) == (1, 0, False)
    assert sent({**settings, "do_sample": False}, CHATS, chat(temperature=None)) == (1, 0, False)
    with pytest.raises(SetupError, match="`top_p` in the model's generation_config"):
        sent({"top_p": 7}, CHATS, chat())


@pytest.mark.parametrize(
    ("headers", "is_object"),
    [({}, False), ({"user-agent": "OpenAI/JS 5.0"}, True), ({"x-stainless-lang": "python"}, True)],
)
def test_only_openais_sdks_get_an_error_object(front, headers, is_object):
    replies = [front.post(CHATS, json={}, headers=headers), front.get("/v1/models/none", headers=headers)]
    for reply in [*replies, front.get("/nowhere", headers=headers)]:
        error = reply.json()["error"]
        assert isinstance(error["message"] if is_object else error, str)
