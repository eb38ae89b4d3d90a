"""What users of Hugging Face's inference toolkit and of DJL send to /invocations."""

import pytest

from tests.support.fronts import events, running_front
from tests.support.shards import CHUNKED, running_shard

PROMPTS = ["The sea", "A much longer prompt about a harbour", "é", "The sea"]
SHAPE = {"max_batch_size": 3, "max_input_tokens": 64, "max_total_tokens": 96}


@pytest.fixture(scope="module")
def client(tiny_model):
    with (
        running_shard(tiny_model(), **SHAPE, **CHUNKED) as socket_path,
        running_front(socket_path, tiny_model(), max_client_batch_size=4) as started,
    ):
        yield started


def invoke(client, inputs, route="/invocations", beside=None, **parameters):
    body = {"inputs": inputs, "parameters": {"max_new_tokens": 6, **parameters}, **(beside or {})}
    return client.post(route, json=body)


@pytest.mark.parametrize("route", ["/invocations", "/"])
@pytest.mark.parametrize("parameters", [{}, {"do_sample": True, "seed": 7, "return_full_text": False}])
def test_each_of_a_list_gets_the_reply_that_it_gets_alone(client, route, parameters):
    reply = invoke(client, PROMPTS, route, **parameters)
    alone = [invoke(client, prompt, route, **parameters) for prompt in PROMPTS]
    assert reply.json() == [each.json() for each in alone]
    for header in ("x-prompt-tokens", "x-generated-tokens"):
        assert int(reply.headers[header]) == sum(int(each.headers[header]) for each in alone)


def test_a_list_of_one_is_still_nested(client):
    [[answer]] = invoke(client, PROMPTS[:1]).json()
    assert answer["generated_text"].startswith(PROMPTS[0])


def test_best_of_chooses_among_each_prompts_own_samples(client):
    parameters = {"do_sample": True, "best_of": 2, "decoder_input_details": True}
    for prompt, [best] in zip(PROMPTS[:2], invoke(client, PROMPTS[:2], **parameters).json(), strict=True):
        [other] = best["details"]["best_of_sequences"]
        assert best["generated_text"].startswith(prompt)
        assert [t["id"] for t in best["details"]["prefill"]] == [t["id"] for t in other["prefill"]]
        means = [sum(t["logprob"] for t in d["tokens"]) / len(d["tokens"]) for d in (best["details"], other)]
        assert means[0] >= means[1]


def test_a_list_shares_the_batch_and_fails_as_one(gated_front):
    client, backend = gated_front()
    sizes, forward = [], backend.forward
    backend.forward = lambda spans: sizes.append(len(spans)) or forward(spans)
    assert invoke(client, ["a", "b", "c"], max_new_tokens=30).is_success
    assert max(sizes) == 3

    backend.poison = client.post("/tokenize", json={"inputs": "Z"}).json()[-1]["id"]
    reply = invoke(client, ["a", "Z"], max_new_tokens=500)
    assert reply.status_code == 424 and set(reply.json()) == {"error", "error_type"}


def test_stop_sequences_are_stop(client):
    tokens = invoke(client, "The sea", details=True).json()[0]["details"]["tokens"]
    stop = [next(token["text"] for token in tokens[:-1] if token["text"])]
    expected = invoke(client, "The sea", stop=stop).json()
    assert expected != invoke(client, "The sea").json()
    for other in ({}, {"stop": []}, {"stop": stop}):
        assert invoke(client, "The sea", stop_sequences=stop, **other).json() == expected


@pytest.mark.parametrize("beside", [{}, {"stream": True}, {"stream": None}])
def test_stream_among_the_parameters_streams(client, beside):
    [whole] = invoke(client, "The sea", stream=False).json()
    streamed = events(invoke(client, "The sea", beside=beside, stream=True))
    assert len(streamed) > 1 and streamed[-1]["generated_text"] == whole["generated_text"]


@pytest.mark.parametrize(
    ("inputs", "beside", "parameters", "cause"),
    [
        ([], {}, {}, "`inputs` cannot be an empty list"),
        (["a"] * 5, {}, {}, "`inputs` has 5 prompts, and --max-client-batch-size is 4"),
        (["a", 1], {}, {}, "`inputs.1` should be a valid string"),
        (["a", ""], {}, {}, "(prompt 2 of 2)"),
        (["a", "é" * 99, "b"], {}, {}, "(prompt 2 of 3)"),
        (["a"], {"stream": True}, {}, "a list of `inputs` cannot be streamed"),
        (["a", "b"], {}, {"stream": True}, "a list of `inputs` cannot be streamed"),
        ("a", {"stream": False}, {"stream": True}, "`stream` and `parameters.stream` differ"),
        ("a", {"stream": True}, {"stream": False}, "`stream` and `parameters.stream` differ"),
        ("a", {}, {"stop": ["x"], "stop_sequences": ["y"]}, "`stop` and `stop_sequences` are one setting"),
        ("a", {}, {"stop_sequences": [*"abcde"]}, "`stop_sequences` supports up to 4"),
        ("a", {"stop_sequences": ["x"]}, {}, "put it inside `parameters`"),
    ],
)
def test_refusals(client, inputs, beside, parameters, cause):
    reply = invoke(client, inputs, beside=beside, **parameters)
    assert reply.status_code == 422 and cause in reply.json()["error"]
