"""`neuron-shard batch MODEL` as a real process."""

import shutil
from types import SimpleNamespace

import psutil
import pytest
from safetensors.numpy import load_file, save_file

from launcher.commands.private_server import weights_of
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


def test_weights_are_known_by_their_content_and_not_their_place(tiny_model, tmp_path):
    def identity(folder):
        return weights_of(SimpleNamespace(config=ShardConfig(str(folder)), model_sha=None))

    copy = shutil.copytree(tiny_model(), tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "out.jsonl").write_text("{}")
    assert identity(copy) == identity(tiny_model())

    weights = load_file(copy / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] *= 1.01
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    assert identity(copy) != identity(tiny_model())
