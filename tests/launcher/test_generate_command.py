import json
import re

import pytest
from tokenizers import Tokenizer

from launcher.commands.generate import build_request, command_line
from shard.types import GrammarType, Request, Sampling
from tests.support.models import oracle
from tests.support.servers import run_command, serving
from tests.support.stand_ins import FAST_NEURON_SHARD


@pytest.fixture(scope="module")
def generate(tiny_model):
    with serving("--model-id", tiny_model(), "--router", "none", command=FAST_NEURON_SHARD) as server:
        yield lambda *argv, **env: run_command(
            "generate", *argv, env={"SHARD_UDS_PATH": server.folder / "shard", **env}
        )


def request_of(*argv):
    return build_request(command_line().read(argv))


def test_every_flag_reaches_the_request():
    flags = (
        "--max-new-tokens 7 --do-sample --temperature 0.5 --top-k 3 --top-p 0.9 --typical-p 0.8 --seed 11 "
        "--repetition-penalty 1.5 --frequency-penalty -1 --truncate 5 --stop a --stop b --ignore-eos-token "
        "--watermark --regex x+ --adapter-id sql"
    )
    sampling = Sampling(0.5, 3, 0.9, 0.8, True, 11, 1.5, -1, True, "x+", GrammarType.REGEX)
    assert request_of("Paris", *flags.split()) == Request(
        0, "Paris", 7, sampling, 5, ("a", "b"), True, adapter_id="sql"
    )


def test_temperature_zero_is_greedy_and_a_switch_never_swallows_the_prompt():
    request = request_of("--temperature", "0", "--top-k", "3", "--seed", "0", "--trust-remote-code", "Paris")
    assert (request.inputs, request.sampling) == ("Paris", Sampling())


@pytest.mark.slow
def test_with_a_model_it_starts_its_own_shard_and_prints_only_the_text(tiny_model):
    flags = ["--model-id", tiny_model(), "--dtype", "fp32", "--max-new-tokens", 8, "--ignore-eos-token"]
    done = run_command("generate", "The capital of", *flags, env={"JSON_OUTPUT": "true"})
    tokenizer = Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))
    expected = tokenizer.decode(oracle(tiny_model()).greedy(tokenizer.encode("The capital of").ids, 8))
    assert (done.returncode, done.stdout) == (0, expected + "\n"), done.stderr


def test_the_seed_that_it_reports_repeats_the_text(generate):
    first = generate("Paris", "--do-sample")
    seed = re.search(r"seed (\d+)", first.stderr)[1]
    assert generate("Paris", "--do-sample", "--seed", seed).stdout == first.stdout


def test_inside_a_servers_container_the_running_shard_is_meant(generate):
    done = generate("Paris", "--json-schema", '{"type": "boolean"}', MODEL_ID="/no/such/model")
    assert json.loads(done.stdout) in (True, False)


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        (["Paris", "--dtype", "bf16"], 2, "--dtype bfloat16 cannot change a shard that is already running"),
        (["Paris", "--top-p", "2"], 2, "set --top-p to a number above 0, up to 1"),
        (["é" * 200], 1, "the limit is 255"),
    ],
)
def test_mistakes_are_named(generate, argv, status, message):
    done = generate(*argv)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


def test_without_a_shard_it_says_how_to_get_one():
    done = run_command("generate", "Paris")
    assert done.returncode == 1
    assert re.search("No shard is listening on .* or pass --model-id", done.stderr)
