"""`neuron-shard batch MODEL` as a real process."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from safetensors.numpy import load_file, save_file

from launcher.commands.private_server import identity_of
from shard.config import ShardConfig
from shard.text import Vocabulary
from shard.types import SetupError
from tests.support.jobs import records, request, run_batch, write_lines
from tests.support.models import oracle
from tests.support.servers import NEURON_SHARD, is_gone, launched, run_command, wait_for


@pytest.mark.slow
def test_a_killed_job_goes_on_with_other_replicas_and_loses_nothing(tiny_model, source, output):
    model, count = tiny_model(), 300
    body = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    lines = [request(n, prompt=f"Paris {n % 7}", **body) for n in range(count)]
    write_lines(source, [*lines, request("many", prompt=["Paris"] * 200, max_tokens=1, stop=[*"123456"])])
    command = ["batch", model, "--input", source, "--output", output, "--dtype", "float32"]

    with launched(*NEURON_SHARD, *command) as job:
        wait_for(lambda: (output.exists() and output.stat().st_size) or job.process.poll(), job.output)
        family = [psutil.Process(job.process.pid), *job.descendants()]
        assert not [each for process in family for each in process.net_connections("inet")]
        job.process.kill()
        wait_for(lambda: all(map(is_gone, family)), "its processes to end")
    kept = output.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < count - 1
    with pytest.raises(SetupError, match="settings that give other answers"):
        run_batch(source, output, model, "--max-total-tokens", 99)

    done = run_command(*command, "--replicas", 2, env={"MAX_CONCURRENT_REQUESTS": 1, "API_KEY": "a server's"})

    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert f"All {count + 1} lines are answered" in done.stderr
    assert done.stderr.splitlines()[-1] == f"head -n 3 {output}"
    assert "Request " not in done.stderr and output.read_bytes().startswith(kept)
    *answers, many = (each["response"]["body"]["choices"] for each in records(output).values())
    expected = [oracle(model).greedy(Vocabulary.load(model).encode(f"Paris {n}"), 12) for n in range(7)]
    assert [choices[0]["token_ids"] for choices in answers] == [expected[n % 7] for n in range(count)]
    assert len(many) == 200


def identity(folder, **settings):
    return identity_of(SimpleNamespace(config=ShardConfig(str(folder), **settings), model_sha=None))


def test_a_model_is_known_by_what_an_artifact_may_set_and_not_by_its_batch_size(tiny_model):
    changes = ({}, {"quantize": "int8"}, {"max_input_tokens": 7}, {"max_total_tokens": 77})
    assert len({identity(tiny_model(), **change) for change in changes}) == len(changes)
    assert identity(tiny_model(), max_batch_size=7, num_cores=4) == identity(tiny_model())


def test_adapters_are_known_by_their_names_and_not_their_order(tiny_model, tmp_path):
    first, second = (str(tmp_path / name) for name in "12")
    for folder in map(Path, (first, second)):
        folder.mkdir()
        (folder / "adapter_model.safetensors").write_text(folder.name)

    def with_adapters(**folders):
        return identity(tiny_model(), lora_adapters=tuple(folders.items()))

    assert with_adapters(a=first, b=second) == with_adapters(b=second, a=first)
    assert with_adapters(a=first, b=second) != with_adapters(b=first, a=second)
    assert with_adapters(a=first) != with_adapters(b=first)


def test_weights_are_known_by_their_content_and_not_their_place(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model(), tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "out.jsonl").write_text("{}")
    assert identity(copy) == identity(tiny_model())

    weights = load_file(copy / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] *= 1.01
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    assert identity(copy) != identity(tiny_model())
