"""TGI's unmodified routers, started by our launcher."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema
import pytest

from shard.replicas.identity import socket_paths
from shard.text import Vocabulary
from shard.wire.client import ShardClient
from tests.end_to_end.schemas import SCHEMAS, TOOLS, validate_call
from tests.end_to_end.traffic import (
    OPENINGS,
    SHAPE_FLAGS,
    assert_every_slot_comes_free,
    crowd_plan,
    run_crowd,
    stream_ids,
)
from tests.support.adapters import three_adapters
from tests.support.fronts import events, http_client
from tests.support.models import SMOLLM2, assert_greedy, real_model
from tests.support.neuron import library_env
from tests.support.peers import peer
from tests.support.routers import ROUTERS, stream_tokens
from tests.support.servers import router_for, run_command, serving

pytestmark = pytest.mark.slow

PROMPT = "The capital of France is"
NATIVE = "--emulate", "--neuron-engine", "native"
NO_FEATURES = "--no-prefix-caching", "--prefill-chunk-tokens", 0, "--router", "builtin"


@contextmanager
def behind(version, model, *flags, env=None):
    router = peer(ROUTERS[version])
    with (
        serving("--model-id", model, "--router", router, *flags, env=env) as server,
        http_client(server.url) as client,
    ):
        client.timeout = 240
        yield server, client


def assert_crowd_is_served(server, client):
    plan = crowd_plan()
    alone = [stream_ids(client, *entry) for entry in plan]
    together, health = run_crowd(client, plan)
    assert together == alone
    assert set(health) == {200}
    assert_every_slot_comes_free(server.socket_path)


def assert_generates_like_transformers(client, folder):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 8, "details": True}}
    reply = client.post("/generate", json=body).json()
    tokens = reply["details"]["tokens"]
    assert_greedy(folder, Vocabulary.load(folder).encode(PROMPT), [(t["id"], t["logprob"]) for t in tokens])
    assert [token["text"] for token in stream_tokens(client, body)] == [token["text"] for token in tokens]
    return reply["generated_text"]


@pytest.fixture(scope="module", params=ROUTERS)
def smollm2(request):
    shape = "--max-batch-size", 4, "--max-input-tokens", 512, "--max-total-tokens", 768, "--dtype", "float32"
    with behind(request.param, SMOLLM2, *shape) as (_, client):
        yield client


def test_smollm2_generates_and_streams(smollm2):
    assert "Paris" in assert_generates_like_transformers(smollm2, real_model(SMOLLM2))


@pytest.fixture(scope="module")
def smollm2_artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native") / "artifact"
    shape = "--max-batch-size", 2, "--max-total-tokens", 256, "--dtype", "float32"
    done = run_command("export", "--model-id", SMOLLM2, *NATIVE, *shape, "--output", folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("version", ROUTERS)
def test_smollm2_on_the_native_engine_gives_transformers_tokens(smollm2_artifact, version):
    folder = real_model(SMOLLM2)
    # Two slots for three prompts, of which two are computed in chunks and share their opening.
    prompts = ["Once upon a time", *(f"{PROMPT} Paris. " * 6 + end for end in ("Rome is", "Water boils at"))]
    parameters = {"max_new_tokens": 8, "details": True}
    with behind(version, smollm2_artifact, *NATIVE, "--prefill-chunk-tokens", 32) as (server, client):
        assert "Paris" in assert_generates_like_transformers(client, folder)
        with ThreadPoolExecutor(len(prompts)) as pool:
            bodies = [{"inputs": prompt, "parameters": parameters} for prompt in prompts]
            replies = list(pool.map(lambda body: client.post("/generate", json=body).json(), bodies))
        assert f"text-generation-router-{version}" in server.output()
    for prompt, reply in zip(prompts, replies, strict=True):
        output = [(token["id"], token["logprob"]) for token in reply["details"]["tokens"]]
        assert_greedy(folder, Vocabulary.load(folder).encode(prompt), output)


def test_smollm2_chats(smollm2):
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"model": SMOLLM2, "messages": [question], "temperature": 0, "max_tokens": 30}
    (choice,) = smollm2.post("/v1/chat/completions", json=body).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        "The capital of France is Paris.",
        "stop",
    )
    *chunks, _ = events(smollm2.post("/v1/chat/completions", json={**body, "stream": True}))
    assert (
        "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        == choice["message"]["content"]
    )


def test_smollm2_calls_a_tool(smollm2):
    body = {"messages": [{"role": "user", "content": "Turn the lamp on"}], "temperature": 0, "max_tokens": 60}
    reply = smollm2.post("/v1/chat/completions", json={**body, "tools": TOOLS, "tool_choice": "required"})
    (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
    validate_call(call["function"]["name"], json.loads(call["function"]["arguments"]))


@pytest.fixture(scope="module", params=ROUTERS)
def tiny(request, tiny_model):
    with behind(request.param, tiny_model(), *SHAPE_FLAGS) as pair:
        yield pair


def test_sixteen_clients_on_four_slots_get_the_tokens_that_they_get_alone(tiny):
    assert_crowd_is_served(*tiny)


@pytest.fixture(scope="module")
def answers_without_features(tiny_model):
    with (
        serving("--model-id", tiny_model(), *SHAPE_FLAGS, *NO_FEATURES) as server,
        http_client(server.url) as client,
    ):
        return [stream_ids(client, *entry) for entry in crowd_plan(openings=OPENINGS)]


@pytest.mark.parametrize("version", ROUTERS)
def test_reuse_chunks_drafts_and_preemption_change_no_token(tiny_model, answers_without_features, version):
    features = "--prefill-chunk-tokens", 7, "--speculate", 3, "--lookahead"
    pool = "--max-batch-total-tokens", 256, "--block-size", 2, "--max-batch-size", 16
    with behind(version, tiny_model(), *SHAPE_FLAGS[2:], *features, *pool) as (server, client):
        together, health = run_crowd(client, crowd_plan(openings=OPENINGS))
        assert (together, set(health)) == (answers_without_features, {200})
        body = {
            "inputs": "1",
            "parameters": {"max_new_tokens": 200, "grammar": {"type": "regex", "value": "[0-9]{200}"}},
        }
        plan = [({**body, "inputs": f"{number}"}, None) for number in range(3)]  # each fills the pool
        assert run_crowd(client, plan)[0] == [stream_ids(client, *entry) for entry in plan]
        assert_every_slot_comes_free(server.socket_path)
        with ShardClient(server.socket_path) as shard:
            stats = shard.stats()
        assert stats.preemptions > 0 == stats.pool_tokens_in_use


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_holds_as_the_router_compiles_it(tiny, name):
    grammar = {"type": "json", "value": SCHEMAS[name]}
    parameters = {"grammar": grammar, "do_sample": True, "seed": 1, "max_new_tokens": 200}
    reply = tiny[1].post("/generate", json={"inputs": "a", "parameters": parameters})
    jsonschema.validate(json.loads(reply.json()["generated_text"]), SCHEMAS[name])


def test_a_refusal_reaches_the_client_and_leaves_the_router_healthy(tiny):
    parameters = {"grammar": {"type": "regex", "value": "(a"}, "max_new_tokens": 2}
    reply = tiny[1].post("/generate", json={"inputs": "a", "parameters": parameters})
    assert (reply.status_code, "unclosed group" in reply.json()["error"]) == (424, True)
    assert tiny[1].get("/health").status_code == 200


@pytest.mark.parametrize("version", ROUTERS)
def test_the_emulator_serves_behind_a_router(tiny_model, version):
    neuron = "--backend", "neuron", "--emulate", "--num-cores", 2
    with behind(version, tiny_model(), *SHAPE_FLAGS, *neuron, env=library_env("emulated")) as (
        server,
        client,
    ):
        assert_generates_like_transformers(client, tiny_model())
        assert_crowd_is_served(server, client)
        # The router asks for prompt logprobs here, which this engine has no graph for.
        body = {"model": str(tiny_model()), "prompt": PROMPT, "max_tokens": 2, "temperature": 0}
        reply = client.post("/v1/completions", json=body)
        assert reply.json()["usage"]["completion_tokens"] == 2


@pytest.fixture(scope="module")
def adapted(tiny_model):
    """Flags, a crowd that sends each prompt to three adapters and the base, and the CPU's answers."""
    adapters = dict(three_adapters(tiny_model()))
    listed = ",".join(map("=".join, adapters.items()))
    flags = "--model-id", tiny_model(), "--lora-adapters", listed, *SHAPE_FLAGS
    plan = [
        ({**body, "parameters": {**body["parameters"], "adapter_id": name}}, hang_up_after)
        for body, hang_up_after in crowd_plan(5, OPENINGS)
        for name in (None, *adapters)
    ]
    with serving(*flags, *NO_FEATURES) as server, http_client(server.url) as client:
        expected = [stream_ids(client, *entry) for entry in plan]
    assert len({tuple(ids) for ids in expected[-4:]}) == 4, "an adapter that is mixed up would not show"
    return flags, plan, expected


@pytest.mark.parametrize("side", ["builtin", "v3"])  # protocol v2 cannot choose an adapter
def test_native_replicas_with_adapters_give_the_tokens_of_one_plain_cpu_shard(
    tiny_model, adapted, tmp_path, side
):
    flags, plan, expected = adapted
    native = *NATIVE, "--num-cores", 2, "--replicas", 2, "--speculate", 2
    env = {"NEURON_SHARD_CACHE": tmp_path}
    with (
        serving(*flags, *native, "--router", router_for(side), env=env) as server,
        http_client(server.url) as client,
    ):
        client.timeout = 240
        assert_generates_like_transformers(client, tiny_model())
        together, health = run_crowd(client, plan)
        assert (together, set(health)) == (expected, {200})
        for path in socket_paths(server.socket_path, 2):
            assert_every_slot_comes_free(path)
