"""An LLM with its real processes: what it leaves of the host program, and what it leaves behind."""

import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from loguru import logger

from neuron_shard import LLM, InputError, LoRARequest, SamplingParams, ServerError
from tests.support.adapters import adapter_oracle, three_adapters
from tests.support.models import oracle
from tests.support.servers import is_gone, launched, wait_for

pytestmark = pytest.mark.slow

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def family_of(llm):
    launcher = psutil.Process(llm._session._server._process.pid)
    return [launcher, *launcher.children(recursive=True)]


def child_of(llm, module):
    [child] = [each for each in family_of(llm)[0].children() if each.cmdline()[2:3] == [module]]
    return child


def host_state():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return dict(os.environ), handlers, list(logging.root.handlers), repr(logger), sys.stderr, sys.excepthook


def test_it_outlives_its_thread_and_its_front_and_ends_when_collected(tiny_model, capsys):
    model, (name, adapter) = tiny_model(), three_adapters(tiny_model())[0]
    own_child, before = subprocess.Popen(["sh", "-c", "exit 7"]), host_state()
    with ThreadPoolExecutor(1) as pool:
        llm = pool.submit(
            LLM, model, emulate=True, dtype="float32", lora_adapters={name: adapter}, max_model_len=64
        ).result()
    child_of(llm, "launcher.front").kill()

    base, adapted = llm.generate(["Paris"] * 2, GREEDY, lora_request=[None, name], use_tqdm=False)

    assert base.outputs[0].token_ids == oracle(model).greedy(base.prompt_token_ids, 6)
    assert adapted.outputs[0].token_ids == adapter_oracle(model, adapter).greedy(base.prompt_token_ids, 6)
    assert (host_state(), own_child.wait()) == (before, 7)
    assert "Plan: backend=neuron" in capsys.readouterr().err
    family, folder = family_of(llm), Path(llm._session.served.socket_path).parent
    assert folder.stat().st_mode & 0o077 == 0

    pieces = llm.stream("Paris", GREEDY)
    del llm
    assert len(list(pieces)) == 6
    assert is_gone(family[0]) and not folder.exists()
    wait_for(lambda: all(map(is_gone, family)), "its processes to end")


def test_adapters_take_turns_in_one_place_and_leave_no_record(tiny_model, tmp_path, monkeypatch):
    model, (first, second, _) = tiny_model(), (folder for _, folder in three_adapters(tiny_model()))
    monkeypatch.setenv("NEURON_SHARD_ADAPTER_RECORD", str(tmp_path / "a server's"))
    monkeypatch.chdir(Path(first).parent)
    requests = [
        LoRARequest("a", 1, Path(first).name),
        LoRARequest("a", 1, second),
        LoRARequest("b", 2, first),
    ]
    with LLM(model, dtype="float32", enable_lora=True, max_loras=1) as llm:
        for request in requests:
            base, adapted = llm.generate(["Paris"] * 2, GREEDY, lora_request=[None, request])
            peft = adapter_oracle(model, os.path.abspath(request.lora_path))
            assert adapted.outputs[0].token_ids == peft.greedy(base.prompt_token_ids, 6)
            assert adapted.outputs[0].token_ids != base.outputs[0].token_ids
        for other, message in (
            (LoRARequest("b", 2, second), "in use for another"),
            (requests[0], "max_loras"),
        ):
            with pytest.raises(InputError, match=f"^Input 1: .*{message}"):
                llm.generate(["Paris"] * 2, lora_request=[requests[2], other])
    assert not list(tmp_path.iterdir())


def test_a_dead_shard_is_an_exception_with_its_cause(tiny_model):
    with LLM(tiny_model(), log_level="error") as llm:
        pieces = llm.stream(["Paris"] * 999, SamplingParams(max_tokens=200, ignore_eos=True))
        next(pieces)
        child_of(llm, "shard").kill()
        with pytest.raises(ServerError):
            list(pieces)
        with pytest.raises(ServerError, match="The shard process was killed by SIGKILL"):
            llm.generate("Paris")
    with pytest.raises(ServerError, match="has been closed"):
        llm.generate("Paris")


HOST = """
import os, sys, time
from neuron_shard import LLM, ServerError
llm = LLM(sys.argv[1])
if not os.fork():
    try:
        llm.generate("Paris")
    except ServerError as error:
        sys.exit(f"The fork: {error}")
os.wait()
llm.generate("Paris")
if not (lingering := os.fork()):
    time.sleep(240)
print("Lingering", lingering, flush=True)
time.sleep(240)
"""


def test_a_killed_program_leaves_nothing_although_a_fork_of_it_lives(tiny_model):
    with launched(sys.executable, "-c", HOST, tiny_model()) as host:
        fork = psutil.Process(int(host.wait_for_log(r"Lingering (\d+)\n")[1]))
        try:
            family = set(host.descendants()) - {fork}
            folder = host.wait_for_log(r"ready on (/\S+)/shard-0")[1]
            host.process.kill()
            wait_for(lambda: all(map(is_gone, family)), "its processes to end", 60)
        finally:
            fork.kill()
        assert "The fork: This LLM belongs to the process that made it" in host.output()
        assert len(family) >= 3 and not os.path.exists(folder)
