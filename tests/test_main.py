"""The shard as a process, on a back end with one fault each."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from shard.config import ShardConfig
from shard.system.logs import parse_line
from shard.types import Request
from shard.wire.client import ShardClient, ShardError
from tests.support.shards import run_alone, wait_until

pytestmark = pytest.mark.slow

PROGRAM = """
import ctypes, sys, time
from shard.config import ShardConfig
from shard.main import main
from tests.support.backends import FakeBackend

class Backend(FakeBackend):
    def warmup(self):
        {loading}
    def prefill(self, spans):
        if len(spans) == 1:  # the self-check fills every slot
            {serving}
        logits = super().prefill(spans)
        {checking}
        return logits

main(ShardConfig.from_json(sys.argv[1]), Backend)
"""


@pytest.fixture
def start(tiny_model):
    def launch(loading="pass", checking="pass", serving="pass", **fields):
        config = ShardConfig(str(tiny_model()), socket_path=socket_path, **fields)
        program = PROGRAM.format(loading=loading, checking=checking, serving=serving)
        command = [sys.executable, "-c", program, config.to_json()]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]))
        return processes[-1], socket_path

    processes = []
    with tempfile.TemporaryDirectory() as folder:
        socket_path = f"{folder}/with space-0"
        yield launch
        for process in processes:
            process.kill()
            process.wait()


def ask(socket_path, inputs="hello"):
    wait_until(lambda: os.path.exists(socket_path))
    with ShardClient(socket_path) as client:
        return run_alone(client, Request(1, inputs, 3, ignore_eos_token=True))


def ending(process):
    output = process.communicate(timeout=60)[0]
    return process.returncode, [parse_line(line) for line in output.splitlines()]


def test_it_survives_a_bad_request_logs_no_prompt_and_leaves_nothing_behind(start):
    process, socket_path = start()
    with pytest.raises(ShardError):
        ask(socket_path, "secret " * 2000)
    assert len(ask(socket_path, "secret")) == 3
    process.terminate()
    status, lines = ending(process)
    assert status == 0 and not os.path.exists(socket_path)
    assert any(text.startswith("Loading the model took") for _, text in lines)
    assert not any("secret" in text for _, text in lines)


def test_the_socket_waits_for_the_model_and_a_signal_does_not(start):
    process, socket_path = start(loading="time.sleep(600)")
    while b"Warming up" not in process.stdout.readline():
        assert process.poll() is None
    assert not os.path.exists(socket_path)
    process.terminate()
    assert ending(process)[0] == 0


def test_a_second_shard_leaves_the_first_its_socket(start):
    _, socket_path = start()
    ask(socket_path)
    status, lines = ending(start()[0])
    assert status == 1 and "Another server is listening" in lines[-1][1]
    assert len(ask(socket_path)) == 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"loading": "raise OSError('no cores')"}, "failed in loading: OSError: no cores"),
        ({"checking": "logits[1] *= -1"}, "slots [1] disagree"),
        ({"serving": "raise RuntimeError('hbm fault')"}, "failed in prefill: RuntimeError: hbm fault"),
        ({"serving": "time.sleep(600)", "device_timeout": 0.2}, "stuck in prefill for more than 0.2 s"),
    ],
    ids=["loading", "self-check", "error", "stuck"],
)
def test_a_fault_ends_the_process_with_its_cause_last(start, fault, cause):
    process, socket_path = start(**fault)
    if "serving" in fault:
        with pytest.raises(ShardError):
            ask(socket_path)
    status, lines = ending(process)
    assert status == 1 and not os.path.exists(socket_path)
    assert lines[-1][0] == "ERROR" and cause in lines[-1][1]


def test_a_call_that_hangs_holding_the_interpreter_ends_the_process_too(start):
    process, socket_path = start(serving="ctypes.PyDLL(None).sleep(600)", device_timeout=0.2)
    with suppress(ShardError):
        ask(socket_path)
    assert ending(process)[0] == -signal.SIGALRM
