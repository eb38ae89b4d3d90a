"""Where the front departs from TGI's router on purpose: exactly the rows of the table in docs/http.md."""

import json
import re
from contextlib import contextmanager

import pytest

from tests.support.fronts import events, running_front, running_router
from tests.support.http_cases import (
    CHATS,
    CITY,
    COMPLETIONS,
    LETTERS,
    PROMPT,
    QUESTION,
    WEATHER,
    chat,
    complete,
    generate,
)
from tests.support.servers import ROOT
from tests.support.shards import CHUNKED, make_engine, scripted, serving_engine

KEY = "Sesame"
SHAPE = {"max_batch_size": 4, "max_input_tokens": 1000, "max_total_tokens": 2048}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
FORCED_CALL = chat(tools=[WEATHER], tool_choice="required", max_tokens=200)


def script(prompt):
    if "weather" not in prompt:
        return "qq END qq"
    if '"_name"' in prompt:
        return '{"function": {"_name": "weather", "city": "Rome"}}'
    return '{"name": "weather", "parameters": {"city": "Rome"}}'


class Side:
    """One of the two servers, and the requests that its shard has been sent."""

    def __init__(self, client, received):
        self.client = client
        self._received = received

    def post(self, path, body, key=KEY):
        return self.client.post(path, json=body, headers={"authorization": f"Bearer {key}"})

    def statuses(self, path, *bodies):
        """One status if all the bodies get the same, otherwise each."""
        found = [self.post(path, body).status_code for body in bodies]
        return found[0] if len(set(found)) == 1 else found

    def choice(self, path, body):
        return self.post(path, body).json()["choices"][0]

    def streamed_choices(self, path, body):
        return [event["choices"][0] for event in events(self.post(path, {**body, "stream": True}))[:-1]]

    def request(self, path, body):
        self.post(path, body).raise_for_status()
        return self._received[-1]


@contextmanager
def side(model_dir, start):
    engine, _ = make_engine(model_dir, scripted(model_dir, script), **SHAPE, **CHUNKED)
    received, prefill = [], engine.prefill

    def recording_prefill(batch_id, requests, *rest, **options):
        received.extend(requests)
        return prefill(batch_id, requests, *rest, **options)

    engine.prefill = recording_prefill
    with serving_engine(engine, **SHAPE) as socket_path, start(socket_path) as client:
        yield Side(client, received)


@pytest.fixture(scope="module")
def front(tiny_model):
    with side(tiny_model(), lambda path: running_front(path, tiny_model(), api_key=KEY)) as started:
        yield started


@pytest.fixture(scope="module")
def router(tiny_model):
    with side(tiny_model(), lambda path: running_router(path, tiny_model(), SHAPE, api_key=KEY)) as started:
        yield started


def statuses(path, *bodies):
    return lambda side: side.statuses(path, *bodies)


def keys_not_honoured(side):
    return {
        side.statuses("/generate", generate(temprature=0.5), {**generate(), "top_k": 1}),
        side.statuses(CHATS, chat(bad_words=["ebb"]), chat(logit_bias=[1.0])),
        side.statuses(COMPLETIONS, complete(best_of=2)),
    }


def sagemaker_parameters(side):
    kind = side.post("/invocations", generate(stream=True)).headers["content-type"]
    return kind, tuple(side.request("/invocations", generate(stop_sequences=["END"])).stop_sequences)


def error_bodies(side):
    replies = [
        side.client.post("/generate", content="{", headers={"authorization": f"Bearer {KEY}"}),
        side.post("/generate", {"input": PROMPT}),
        side.post("/generate", generate(), key="wrong"),
        side.client.get("/nowhere"),
    ]
    return {reply.headers.get("content-type") == "application/json" for reply in replies}


def extra_chat_settings(side):
    sampling = side.request(CHATS, chat(temperature=1, top_k=3, repetition_penalty=1.5)).sampling
    return sampling.top_k, sampling.repetition_penalty


def presence_penalty(side):
    sampling = side.request(CHATS, chat(presence_penalty=1)).sampling
    return sampling.repetition_penalty, sampling.presence_penalty


def more_options(side):
    choices = side.post(COMPLETIONS, complete(n=2, echo=True)).json()["choices"]
    ignores_eos = side.request(CHATS, chat(ignore_eos=True)).ignore_eos_token
    return len(choices), choices[0]["text"].startswith(PROMPT), ignores_eos


def more_keys(side):
    reply = side.post(CHATS, chat(logprobs=True, top_logprobs=1)).json()
    [model] = side.client.get("/v1/models", headers={"authorization": f"Bearer {KEY}"}).json()["data"]
    first = reply["choices"][0]["logprobs"]["content"][0]
    return "prompt_tokens_details" in reply["usage"], "bytes" in first, model.get("context_length")


def continued_message(side):
    prompt = side.request(CHATS, chat(QUESTION, {"role": "assistant", "content": "Paris\n"})).inputs
    return prompt.rpartition("assistant: ")[2]


def tool_result(side):
    prompt = side.request(CHATS, chat(QUESTION, {"role": "tool", "content": "Sun"})).inputs
    return "user: Result of a tool: Sun" in prompt


def errors_for_openais_sdks(side):
    headers = {"authorization": f"Bearer {KEY}", "user-agent": "OpenAI/Python 2.0"}
    return type(side.client.post(CHATS, json=chat(max_tokens=0), headers=headers).json()["error"])


def stop_strings(side):
    choice = side.choice(CHATS, chat(stop=["END"], max_tokens=20))
    return choice["message"]["content"], choice["finish_reason"]


def end_of_a_streamed_completion(side):
    last = side.streamed_choices(COMPLETIONS, complete(max_tokens=20))[-1]
    return last["text"], last["finish_reason"]


def tool_call(side):
    choice = side.choice(CHATS, FORCED_CALL)
    [call] = choice["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"].keys()) == (
        "weather",
        {"name", "arguments", "description"},
    )
    assert json.loads(call["function"]["arguments"])["city"] in ("Paris", "Rome")
    return choice["finish_reason"], len(call["id"])


def long_outputs(side):
    sent = side.request("/generate", generate(max_new_tokens=1500)).max_new_tokens
    return sent, side.statuses("/generate", generate(max_new_tokens=5000))


def metric_names(side):
    side.post("/generate", generate())
    return "neuron_shard_slots" in side.client.get("/metrics").text


# The row's first cell: how to see the difference, what the router shows, and what the front shows.
DIFFERENCES = {
    "Keys that would be ignored": (keys_not_honoured, {200}, {422}),
    "`stream` on `/generate`": (statuses("/generate", {**generate(), "stream": True}), 200, 422),
    "A list of `inputs` on `/` and `/invocations`": (
        statuses("/invocations", {**generate(), "inputs": [PROMPT, PROMPT]}),
        422,
        200,
    ),
    "`stream` and `stop_sequences` in their `parameters`": (
        sagemaker_parameters,
        ("application/json", ()),
        ("text/event-stream", ("END",)),
    ),
    "Pointless `best_of`": (
        statuses("/generate", generate(best_of=0), generate(best_of=2, temperature=1)),
        200,
        422,
    ),
    "An empty stop string": (statuses("/generate", generate(stop=[""])), 200, 422),
    "Images in a chat": (statuses(CHATS, chat(IMAGE)), 200, 422),
    "What the shard refuses": (
        statuses(
            "/generate",
            generate(adapter_id="mine"),
            generate(grammar={"type": "regex", "value": "(a"}),
            generate(stop=["a" * 1025]),
        ),
        424,
        422,
    ),
    "A refused stream on `/v1`": (
        statuses(CHATS, chat(max_tokens=5000, temperature=-1, stream=True)),
        200,
        422,
    ),
    "Long outputs": (long_outputs, (1024, 200), (1500, 422)),
    "`null`": (statuses("/generate", generate(details=None), {"inputs": "q", "parameters": None}), 422, 200),
    "JSON schemas": (
        statuses("/generate", generate(grammar={"type": "json", "value": {"const": 7}})),
        422,
        200,
    ),
    "OpenAI's spellings": (
        statuses(
            CHATS,
            chat(top_p=1, temperature=1),
            chat(stop="zz"),
            chat(seed=-1),
            chat(response_format={"type": "json_object"}),
            chat(response_format={"type": "json_schema", "json_schema": {"schema": {"properties": {}}}}),
            chat(response_format=LETTERS, tools=[WEATHER], tool_choice="none"),
        ),
        422,
        200,
    ),
    "`model` in a completion": (statuses(COMPLETIONS, complete(model="gpt-4o")), 424, 200),
    "`model` in a chat's reply": (
        lambda side: side.post(CHATS, chat(model="gpt-4o")).json()["model"],
        "gpt-4o",
        "test/model",
    ),
    "Prompt logprobs in a completion": (
        lambda side: side.request(COMPLETIONS, complete()).prefill_logprobs,
        True,
        False,
    ),
    "More chat settings": (extra_chat_settings, (0, 1), (3, 1.5)),
    "`presence_penalty`": (presence_penalty, (3, 0), (1, 1)),
    "More of OpenAI's options": (more_options, (1, False, False), (2, True, True)),
    "More keys in replies": (more_keys, (False, False, None), (True, True, 2048)),
    "A continued message": (continued_message, "Paris", "Paris\n"),
    "Tool results": (tool_result, False, True),
    "Tools with a JSON format": (
        statuses(CHATS, {**FORCED_CALL, "response_format": {"type": "json", "value": CITY}}),
        422,
        200,
    ),
    "`temperature` of 0 with `top_p`": (
        lambda side: side.request(CHATS, chat(top_p=0.9)).sampling.is_random,
        True,
        False,
    ),
    "`top_logprobs` alone": (
        lambda side: side.choice(CHATS, chat(top_logprobs=2))["logprobs"] is None,
        True,
        False,
    ),
    "Stop strings on `/v1`": (stop_strings, ("qq END", "stop_sequence"), ("qq ", "stop")),
    "The end of a streamed completion": (end_of_a_streamed_completion, ("</s>", "eos_token"), ("", "stop")),
    "Streamed chat": (
        lambda side: ["role" in each["delta"] for each in side.streamed_choices(CHATS, chat(max_tokens=2))],
        [True, True],
        [True, False],
    ),
    "Tool calls": (tool_call, ("stop", 1), ("tool_calls", 9)),
    "Reply ids": (lambda side: bool(side.post(CHATS, chat()).json()["id"]), False, True),
    "Error bodies": (error_bodies, {False}, {True}),
    "Errors for OpenAI's SDKs": (errors_for_openais_sdks, str, dict),
    "`/v1/responses` and `/v1/messages`": (
        lambda side: {
            side.statuses("/v1/responses", {"input": PROMPT}),
            side.statuses("/v1/messages", chat()),
        },
        {404},
        {200},
    ),
    "The API key": (
        lambda side: (
            side.post("/generate", generate(), key=KEY.upper()).status_code,
            side.post("/chat_tokenize", chat(), key="wrong").status_code,
            side.client.get("/info").status_code,
            side.client.get("/v1/models").status_code,
        ),
        (200,) * 4,
        (401,) * 4,
    ),
    "`/info`": (
        lambda side: (
            "max_batch_size" in side.client.get("/info", headers={"authorization": f"Bearer {KEY}"}).json()
        ),
        False,
        True,
    ),
    "`/metrics`": (metric_names, False, True),
    "`/vertex`": (statuses("/vertex", {"instances": [generate()]}), 200, 404),
}


def test_the_docs_list_exactly_these():
    section = (ROOT / "docs/http.md").read_text().partition("## Differences from TGI's router")[2]
    _heading, *rows = re.findall(r"^\| (.+?) \|", section, re.MULTILINE)
    assert rows == list(DIFFERENCES)


@pytest.mark.parametrize("name", DIFFERENCES)
def test_the_front(front, name):
    observe, _, expected = DIFFERENCES[name]
    assert observe(front) == expected


@pytest.mark.parametrize("name", DIFFERENCES)
def test_the_router(router, name):
    observe, expected, _ = DIFFERENCES[name]
    assert observe(router) == expected
