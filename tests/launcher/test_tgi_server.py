"""`text-generation-server`, by itself and under TGI's own launcher."""

import contextlib
import os
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from tokenizers import Tokenizer

from shard.system.logs import parse_line
from shard.wire.client import ShardClient
from tests.support.adapters import adapter_oracle, three_adapters
from tests.support.models import oracle
from tests.support.peers import TGI_LAUNCHER, peer
from tests.support.servers import ROOT, free_port, is_gone, launched, router_for, run_command, wait_for
from tests.support.stand_in_router import write_router
from tests.support.stand_ins import FAST_TGI_SERVER

pytestmark = pytest.mark.slow

TGI_SERVER = (sys.executable, "-m", "launcher.tgi_server")
ROUTINE = ("--logger-level", "INFO", "--json-output")
V2_VERSION = "text-generation-router-v2 3.3.7"


def levels_and_texts(output):
    lines = [parse_line(line) for line in output.splitlines()]
    assert lines and None not in lines, output
    return lines


def test_download_weights_accepts_what_the_launcher_sends(tiny_model):
    flags = ["--extension", ".safetensors", *ROUTINE, "--merge-lora", "--trust-remote-code"]
    env = {"HF_HUB_ENABLE_HF_TRANSFER": 1}
    done = run_command("download-weights", tiny_model(), *flags, command=TGI_SERVER, env=env)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["download-weights", "/no/such/model"], "/no/such/model"),
        (["serve", "{model}", "--sharded"], "--num-cores or HF_NUM_CORES"),
        (["serve", "{model}", "--quantize", "awq"], "--quantize awq"),
        (["serve", "{model}", "--speculate", "17"], "--speculate 17"),
        (["serve", "{model}", "--replicas", "2"], "--replicas is 2"),
        (["serve", "{model}", "--kv-cache-dtype", "fp8_e5m2"], "--kv-cache-dtype fp8_e5m2"),
    ],
)
def test_a_refusal_is_a_log_line_and_is_also_on_the_stderr_that_the_launcher_quotes(tiny_model, argv, cause):
    done = run_command(*(word.format(model=tiny_model()) for word in argv), *ROUTINE, command=TGI_SERVER)
    level, text = levels_and_texts(done.stdout)[-1]
    assert (done.returncode, level) == (1, "ERROR")
    assert cause in text
    assert done.stderr == text + "\n"


@pytest.mark.parametrize(
    ("version", "env", "as_blocks"),
    [
        ("text-generation-router-v3 3.3.7", {}, True),
        (V2_VERSION, {"MAX_BATCH_SIZE": 4, "MAX_BATCH_TOTAL_TOKENS": 96}, False),
    ],
)
def test_serve_takes_the_launchers_flags_and_variables(tiny_model, tmp_path, version, env, as_blocks):
    write_router(tmp_path, version=version)
    env = {"PATH": tmp_path, "RANK": 0, "WORLD_SIZE": 1, "MAX_TOTAL_TOKENS": 64, "CUDA_GRAPHS": "1,2", **env}
    flags = [*ROUTINE, "--otlp-service-name", "router", "--max-input-tokens", "32", "--dtype", "bfloat16"]
    with launched(*FAST_TGI_SERVER, "serve", tiny_model(), *flags, env=env) as server:
        server.wait_for_log("Starting the shard took")
        with ShardClient(server.socket_path) as client:
            assert client.limits() == (4, 32, 64)
            assert client.call("Info").requires_padding is not as_blocks
        assert f"max_batch_total_tokens={env.get('MAX_BATCH_TOTAL_TOKENS', 4 * 64)} " in server.output()
        assert ("does not reach the shard" in server.output()) is ("MAX_BATCH_TOTAL_TOKENS" not in env)
        server.process.terminate()
        assert server.wait() == 0
        assert {level for level, _ in levels_and_texts(server.output())} == {"INFO"}


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({}, "give text-generation-launcher --max-batch-size"),
        ({"MAX_BATCH_SIZE": 4, "LORA_ADAPTERS": "a=/a"}, "the base model would answer them all"),
    ],
    ids=["overfills the slots", "drops adapters"],
)
def test_a_router_that_would_go_wrong_is_refused_before_loading(tiny_model, tmp_path, env, said):
    write_router(tmp_path, version=V2_VERSION)
    env = {"PATH": tmp_path, "WORLD_SIZE": 1, **env}
    done = run_command("serve", tiny_model(), command=TGI_SERVER, env=env)
    assert done.returncode == 1
    assert said in done.stderr
    assert "Preparing" not in done.stderr


@pytest.fixture
def tgi_launcher(tiny_model, tmp_path):
    @contextlib.contextmanager
    def launch(side, *flags, server_command=FAST_TGI_SERVER, **variables):
        (tmp_path / "text-generation-router").symlink_to(router_for(side))
        script = tmp_path / "text-generation-server"
        script.write_text(
            f'#!/bin/sh\ncd {shlex.quote(str(ROOT))} && exec {shlex.join(server_command)} "$@"\n'
        )
        script.chmod(0o755)
        # The router's embedded Python may lack transformers. It then reads the tokenizer from here.
        (tmp_path / "out").mkdir()
        shutil.copy(tiny_model() / "tokenizer.json", tmp_path / "out")
        port = free_port()
        private = ["--hostname", "127.0.0.1", "--port", port, "--prometheus-port", 0, "--usage-stats", "off"]
        env = {"PATH": f"{tmp_path}:{os.defpath}", "HF_HUB_OFFLINE": 1, **variables}
        argv = [peer(TGI_LAUNCHER), "--model-id", tiny_model(), *private, *flags]
        with launched(*argv, env=env, cwd=tmp_path) as server:
            server.url = f"http://127.0.0.1:{port}"
            yield server

    return launch


def wait_until_healthy(server):
    def is_healthy():
        assert server.process.poll() is None, server.output()
        with contextlib.suppress(httpx.TransportError):
            return server.get("/health").status_code == 200

    wait_for(is_healthy, server.output)


@pytest.mark.parametrize(
    ("side", "flags", "pool"),
    [
        ("v3", [], {"MAX_BATCH_TOTAL_TOKENS": 96, "MAX_BATCH_PREFILL_TOKENS": 95}),
        ("v2", ["--max-batch-size", 2, "--max-input-tokens", 128, "--max-total-tokens", 256], {}),
    ],
)
def test_tgis_launcher_serves_more_clients_than_slots(tgi_launcher, tiny_model, side, flags, pool):
    prompts = [f"The capital of France is {number}" for number in range(12)]
    # TGI's launcher has no float32, which only a variable of its Neuron image can ask for.
    env = {"HF_AUTO_CAST_TYPE": "fp32", **pool}
    with tgi_launcher(side, *flags, server_command=TGI_SERVER, **env) as server:
        wait_until_healthy(server)
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(pool.map(lambda prompt: server.generate(prompt, max_new_tokens=24), prompts))
        assert "The shard is ready" in server.output()  # so the launcher reads our log lines
        children = server.descendants()
        server.process.terminate()
        assert server.wait() == 0
        wait_for(lambda: all(map(is_gone, children)), "every process to end")

    tokenizer = Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.status_code == 200, reply.text
        tokens = [token["id"] for token in reply.json()["details"]["tokens"]]
        assert tokens == oracle(tiny_model()).greedy(tokenizer.encode(prompt).ids, len(tokens))


def test_tgis_launcher_serves_adapters_as_peft_does(tgi_launcher, tiny_model):
    adapters, prompt = dict(three_adapters(tiny_model())), "The capital of France is"
    flags = "--lora-adapters", ",".join(map("=".join, adapters.items()))
    ids = Tokenizer.from_file(str(tiny_model() / "tokenizer.json")).encode(prompt).ids
    with tgi_launcher("v3", *flags, server_command=TGI_SERVER, HF_AUTO_CAST_TYPE="fp32") as server:
        wait_until_healthy(server)
        for name, folder in adapters.items():
            reply = server.generate(prompt, max_new_tokens=12, adapter_id=name)
            tokens = [token["id"] for token in reply.json()["details"]["tokens"]]
            assert tokens == adapter_oracle(tiny_model(), folder).greedy(ids, len(tokens))
            assert tokens != oracle(tiny_model()).greedy(ids, len(tokens))


def test_a_shape_smaller_than_the_launchers_prefill_budget_starts(tgi_launcher):
    with tgi_launcher("v3", "--max-batch-size", 1, "--max-total-tokens", 32) as server:
        wait_until_healthy(server)
        assert server.generate("Paris", max_new_tokens=2).json()["details"]["generated_tokens"] == 2


def test_tgis_launcher_shows_our_refusal(tgi_launcher):
    with tgi_launcher("v3", "--speculate", 17) as server:
        assert server.wait() == 1
        assert "--speculate 17 is not valid" in server.output()


def test_the_shard_does_not_outlive_a_killed_launcher(tiny_model):
    command = shlex.join([*FAST_TGI_SERVER, "serve", str(tiny_model())])
    env = {"PATH": os.defpath, "WORLD_SIZE": 1, "MAX_BATCH_SIZE": 2}
    with launched("sh", "-c", f"{command} & wait", env=env) as launcher:
        launcher.wait_for_log("Starting the shard took")
        children = launcher.descendants()
        launcher.process.kill()
        wait_for(lambda: all(map(is_gone, children)), "every process to end")
        assert not os.path.exists(launcher.socket_path)
