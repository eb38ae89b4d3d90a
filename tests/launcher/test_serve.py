"""`neuron-shard serve` as its users meet it: the SageMaker map, the HTTP side and the log."""

import contextlib
import json
import re
import shlex
import shutil
import socket
import subprocess

import httpx
import pytest

from launcher.address import Address
from launcher.commands.serve import curl_line, note_completions
from shard.config import ShardConfig
from shard.system.sockets import is_listening
from tests.support.adapters import three_adapters
from tests.support.servers import HTTP_SIDES, free_port, launched, router_for, serving, wait_for
from tests.support.stand_in_router import write_router
from tests.support.stand_ins import FAST_NEURON_SHARD

pytestmark = pytest.mark.slow

API_KEY, HUB_TOKEN, PROMPT = "sesame-api-key", "hf_sesame_token", "confidential"
AUTHORIZED = {"headers": {"Authorization": f"Bearer {API_KEY}"}}


@pytest.fixture(scope="module")
def read_only_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(
        tiny_model(max_position_embeddings=4096), tmp_path_factory.mktemp("data") / "model"
    )
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    yield folder
    folder.chmod(0o755)


@contextlib.contextmanager
def sagemaker_endpoint(side, model):
    """On loopback, which the images' own tests cannot do without namespaces."""
    env = {
        "HF_MODEL_ID": json.dumps(str(model)),
        "HF_MODEL_REVISION": "",
        "SM_NUM_GPUS": "4",
        "MAX_INPUT_LENGTH": " 2048",
        "MAX_TOTAL_TOKENS": '"4096"',
        "MAX_BATCH_TOTAL_TOKENS": "8192",
        "HF_AUTO_CAST_TYPE": "fp32",
        "MESSAGES_API_ENABLED": "True",
        "JSON_OUTPUT": "True",
        "LOG_LEVEL": "debug",
        "API_KEY": API_KEY,
        "HF_TOKEN": HUB_TOKEN,
        "SAGEMAKER_BIND_TO_PORT": free_port(),
        "HOSTNAME": "127.0.0.1",
        "NEURON_SHARD_ROUTER": router_for(side),
    }
    with serving(env=env, command=FAST_NEURON_SHARD) as server:
        assert server.url == f"http://127.0.0.1:{env['SAGEMAKER_BIND_TO_PORT']}"
        yield server


@pytest.fixture(scope="module", params=HTTP_SIDES)
def endpoint(request, read_only_model):
    with sagemaker_endpoint(request.param, read_only_model) as server:
        yield server


def messages(server):
    return [line["message"] for line in server.json_lines()]


def test_ping_needs_no_key_and_invocations_do(endpoint):
    assert endpoint.get("/ping").status_code == 200
    assert endpoint.post("/invocations", {"inputs": "Paris"}).status_code == 401


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"inputs": "Paris", "parameters": {"max_new_tokens": 3}}, '"generated_text"'),
        ({"inputs": "Paris", "parameters": {"max_new_tokens": 3}, "stream": True}, '"token"'),
        ({"messages": [{"role": "user", "content": "Paris"}], "max_tokens": 3}, '"chat.completion"'),
        ({"prompt": "Paris", "max_tokens": 3}, '"text_completion"'),
    ],
)
def test_invocations_take_each_shape(endpoint, body, key):
    reply = endpoint.post("/invocations", body, **AUTHORIZED)
    assert (reply.status_code, key in reply.text) == (200, True), reply.text


def test_the_limits_reach_the_http_side(endpoint):
    info = httpx.get(f"{endpoint.url}/info", trust_env=False, **AUTHORIZED).json()
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (2048, 4096)
    assert endpoint.post("/invocations", {"inputs": "é" * 1100}, **AUTHORIZED).status_code == 422


def test_the_printed_curl_line_works(endpoint):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    [line] = [message for message in messages(endpoint) if message.startswith("curl ")]
    reply = subprocess.run(
        ["sh", "-c", f"API_KEY={API_KEY}; no_proxy=* {line}"], capture_output=True, check=True
    )
    assert json.loads(reply.stdout)["generated_text"]


@pytest.mark.parametrize(
    ("inputs", "total", "parameters"),
    [
        (2047, 2048, {"max_new_tokens": 20}),
        (31, 32, {"max_new_tokens": 6}),
        (8, 12, {"max_new_tokens": 4, "truncate": 8}),
    ],
)
def test_the_curl_line_asks_for_a_sentence_or_as_much_as_fits(inputs, total, parameters):
    config = ShardConfig("", max_input_tokens=inputs, max_total_tokens=total)
    words = shlex.split(curl_line(Address("::", 80), False, config))
    assert (words[1], json.loads(words[-1])["parameters"]) == ("http://[::1]:80/generate", parameters)


@pytest.mark.parametrize(
    ("backend", "logprobs", "notes"), [("neuron", False, 1), ("neuron", True, 0), ("cpu", False, 0)]
)
def test_the_routers_need_for_prompt_logprobs_is_noted_where_they_are_off(logs, backend, logprobs, notes):
    note_completions(ShardConfig("", backend=backend, enable_prefill_logprobs=logprobs))
    assert sum("--enable-prefill-logprobs" in message for message in logs) == notes


@pytest.mark.parametrize(("flags", "env"), [([], {"LOG_LEVEL": "warn"}), (["--log-level", "warn"], {})])
def test_the_log_level_holds_for_the_launcher_and_its_children(tiny_model, flags, env):
    argv = ["--model-id", tiny_model(), "--router", "none", *flags]
    with launched(*FAST_NEURON_SHARD, *argv, env=env) as server:
        wait_for(lambda: is_listening(server.socket_path), server.output)
        assert server.child("shard").environ()["LOG_LEVEL"] == "WARNING"
        server.process.terminate()
        assert (server.wait(), server.output()) == (0, "")


def test_the_log_has_the_plan_with_origins_each_note_once_and_each_phase(endpoint):
    log = messages(endpoint)
    assert "Plan: max_input_tokens=2048 (MAX_INPUT_LENGTH)" in log
    assert "Plan: max_batch_total_tokens=8192 (MAX_BATCH_TOTAL_TOKENS)" in log
    assert "Plan: max_batch_size=4 (the default)" in log
    assert "Plan: dtype=float32 (HF_AUTO_CAST_TYPE)" in log
    for ignored in ("SM_NUM_GPUS", "MESSAGES_API_ENABLED"):
        assert sum(ignored in message for message in log) == 1
    begun = {message.removesuffix("...") for message in log if message.endswith("...")}
    timed = {found[1] for message in log if (found := re.fullmatch(r"(.*) took \d+\.\d s", message))}
    assert {"Preparing the model", "Starting the shard", "shard: Loading the model"} < begun == timed


@pytest.mark.parametrize("side", HTTP_SIDES)
def test_prompts_output_and_secrets_stay_out_of_even_the_debug_log(side, read_only_model):
    spelt = {"type": "regex", "value": "(classified){2}"}
    requests = [
        (
            "/generate",
            {"inputs": PROMPT, "parameters": {"grammar": spelt, "stop": [PROMPT], "max_new_tokens": 30}},
        ),
        ("/generate_stream", {"inputs": PROMPT, "parameters": {"grammar": spelt, "max_new_tokens": 30}}),
        ("/generate", {"inputs": PROMPT * 400}),
        ("/generate", {"input": PROMPT}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 3}),
        ("/v1/chat/completions", {"messages": PROMPT}),
        ("/v1/completions", {"prompt": PROMPT, "max_tokens": 3}),
    ]
    with sagemaker_endpoint(side, read_only_model) as server:
        replies = [server.post(route, body, **AUTHORIZED) for route, body in requests]
        server.process.terminate()
        assert server.wait() == 0
        log = "\n".join(messages(server))
    assert "log_level=DEBUG (LOG_LEVEL)" in log
    assert replies[0].json()["generated_text"] == "classified" * 2
    assert [private for private in (PROMPT, "classified", API_KEY, HUB_TOKEN) if private in log] == []


def test_no_child_can_read_the_hub_token_and_ps_shows_no_key(endpoint):
    children = endpoint.descendants()
    assert children
    for child in children:
        assert HUB_TOKEN not in child.environ().values()
        assert API_KEY not in " ".join(child.cmdline())


def test_the_models_folder_is_not_written(endpoint, read_only_model, tiny_model):
    original = tiny_model(max_position_embeddings=4096)
    assert {path.name for path in read_only_model.iterdir()} == {path.name for path in original.iterdir()}


def test_flags_alone_mean_serve_on_loopback_whatever_docker_calls_the_host(tiny_model, tmp_path):
    write_router(tmp_path)
    flags = ["--model-id", tiny_model(), "--port", 0, "--max-batch-size", 3, "--max-input-length", 50]
    flags += ["--router", "tgi"]
    with launched(*FAST_NEURON_SHARD, *flags, env={"HOSTNAME": "3f2a9c1b7d4e", "PATH": tmp_path}) as server:
        started = server.wait_until_ready().get("/started").json()
        assert {"--hostname=127.0.0.1", "--max-batch-size=3", "--max-input-tokens=50"} <= set(started["argv"])
        assert "HOSTNAME" not in started["env"]


def test_a_router_that_cannot_choose_an_adapter_is_refused(tiny_model, tmp_path):
    write_router(tmp_path, version="text-generation-router-v2 3.3.7")
    name, folder = three_adapters(tiny_model())[0]
    flags = ["--model-id", tiny_model(), "--lora-adapters", f"{name}={folder}"]
    env = {"PATH": tmp_path}
    with launched(*FAST_NEURON_SHARD, *flags, "--router", "tgi", env=env) as server:
        assert server.wait() == 1
        assert "the base model would answer them all" in server.output()
        assert "Preparing" not in server.output()


def test_with_no_router_the_log_says_how_to_start_one_and_what_is_unused(tiny_model):
    flags = ["--model-id", tiny_model(), "--router", "none", "--max-best-of", 1]
    with serving(*flags, command=FAST_NEURON_SHARD) as server:
        assert f"--master-shard-uds-path {server.socket_path} --max-batch-size 4" in server.output()
        assert "Ignoring PORT=0, --max-best-of 1. With --router none there is no HTTP side" in server.output()


def test_a_port_in_use_is_refused_before_the_model_is_touched():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--model-id", "/no/such/model", "--router", "builtin", "--port", taken.getsockname()[1]]
        with launched(*FAST_NEURON_SHARD, *flags) as server:
            assert server.wait() == 1
            assert "Address already in use. Fix: stop the server that has it" in server.last_line()
