"""Signals and faults, on the real launcher and shard processes."""

import os
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from shard.system.sockets import is_listening
from shard.wire.client import ShardClient
from tests.support.servers import HTTP_SIDES, is_gone, launched, router_for, run_command, wait_for
from tests.support.stand_in_router import write_router
from tests.support.stand_ins import FAST_NEURON_SHARD, FOR_EVER

pytestmark = pytest.mark.slow

TOKENS = 5


@pytest.fixture
def start(tiny_model):
    def launch(*flags, router="none", fault="", **env):
        env = {"MODEL_ID": tiny_model(), "PORT": 0, "STAND_IN_FAULT": fault, **env}
        return launched(*FAST_NEURON_SHARD, "--router", router, *flags, env=env)

    return launch


@pytest.fixture
def in_background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def ask_shard(server):
    return run_command("generate", "Paris", "--ignore-eos-token", "--shard-uds-path", server.folder / "shard")


def accepts_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(server.url).port)) == 0


def assert_all_end(processes):
    assert processes
    wait_for(lambda: all(map(is_gone, processes)), lambda: f"the end of {processes}")


def assert_fails_with(server, *phrases):
    assert server.wait() == 1
    for phrase in phrases:
        assert phrase in server.last_line(), server.output()
    assert server.last_line().endswith(server.failure_file.read_text().strip())
    assert not os.path.exists(server.socket_path)


@pytest.mark.parametrize("side", HTTP_SIDES)
def test_sigterm_lets_a_running_request_finish(start, in_background, side):
    with start(router=router_for(side), fault="pause") as server:
        children = server.wait_until_ready().descendants()
        reply = in_background(server.generate, "Paris", max_new_tokens=TOKENS)
        server.wait_for_log("paused")
        server.process.terminate()
        wait_for(lambda: not accepts_connections(server), "the port to close")
        (server.folder / "resume").touch()
        assert reply.result().json()["details"]["generated_tokens"] == TOKENS
        assert server.wait() == 0
        assert "cut off" not in server.output()
        assert not os.path.exists(server.socket_path)
        assert not server.failure_file.exists()
        assert_all_end(children)


def test_a_stream_that_outlasts_the_drain_ends_with_an_error_event(start, in_background):
    with start("--graceful-termination-timeout", "0.2", router="builtin", fault="pause") as server:
        children = server.wait_until_ready().descendants()
        body = {"inputs": "Paris", "parameters": {"max_new_tokens": TOKENS}}
        reply = in_background(server.post, "/generate_stream", body)
        server.wait_for_log("paused")
        server.process.terminate()
        assert '"error"' in reply.result().text.strip().splitlines()[-1]
        assert server.wait() == 0
        assert "still running after 0.2 s were cut off" in server.output()
        assert_all_end(children)


@pytest.mark.parametrize(
    ("fault", "sign", "signum"),
    [
        ("slow load", "sleeping", signal.SIGTERM),
        ("slow load", "sleeping", signal.SIGINT),
        ("slow load", "sleeping", signal.SIGHUP),
        ("deaf load", "holding the interpreter", signal.SIGTERM),
    ],
)
def test_a_signal_during_loading_is_a_clean_exit(start, fault, sign, signum):
    if signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN:
        pytest.skip("under nohup, SIGHUP stays ignored")
    with start(fault=fault) as server:
        server.wait_for_log(sign)
        children = server.descendants()
        server.process.send_signal(signum)
        assert server.wait() == 0
        assert server.last_line().endswith(f"Stopped by {signum.name}")
        assert_all_end(children)


def test_sigterm_ends_a_download_that_cannot_be_interrupted(start):
    with start(fault="stalled download") as server:
        server.wait_for_log("sleeping")
        server.process.terminate()
        assert server.wait() == 0


def test_sigkill_leaves_no_process_and_the_next_start_replaces_the_stale_socket(start, tmp_path):
    with start(router=write_router(tmp_path), fault="grandchildren", TMPDIR=tmp_path) as killed:
        children = killed.wait_until_ready().descendants()
        assert sum(child.name() == "sleep" for child in children) == 2
        killed.process.kill()
        assert_all_end(children)
        assert os.path.exists(killed.socket_path)
        with start(SHARD_UDS_PATH=killed.folder / "shard") as successor:
            successor.wait_until_ready()
            assert is_listening(killed.socket_path)


def test_sigkill_ends_a_shard_that_holds_the_interpreter(start):
    with start(fault="deaf load") as server:
        server.wait_for_log("holding the interpreter")
        children = server.descendants()
        server.process.kill()
        assert_all_end(children)


def test_a_live_socket_is_private_and_is_never_taken_over(start):
    with start() as first:
        first.wait_until_ready()
        assert stat.S_IMODE(os.stat(first.socket_path).st_mode) == 0o600
        with start(SHARD_UDS_PATH=first.folder / "shard") as second:
            assert_fails_with(second, f"Another server is listening on {first.socket_path}")
            assert "Preparing the model" not in second.output()
        with ShardClient(first.socket_path) as client:
            assert client.limits().slots == 4


@pytest.mark.parametrize(
    ("word", "signum", "cause"),
    [
        ("shard", signal.SIGKILL, "out of memory"),
        ("shard", signal.SIGSEGV, "The shard process was killed by SIGSEGV"),
        ("shard", signal.SIGTERM, "The shard process exited with status 0"),
    ],
)
def test_a_dead_shard_ends_everything_and_is_named(start, tmp_path, word, signum, cause):
    with start(router=write_router(tmp_path)) as server:
        children = server.wait_until_ready().descendants()
        server.child(word).rlimit(psutil.RLIMIT_CORE, (0, 0))
        server.child(word).send_signal(signum)
        assert_fails_with(server, cause)
        assert_all_end(children)


@pytest.mark.parametrize("fault", ["", "slow load"])
def test_a_stopped_shard_ends_the_server_after_the_device_timeout(start, fault):
    with start("--device-timeout", "1", fault=fault) as server:
        server.wait_for_log("sleeping" if fault else "Ready on")
        children = server.descendants()
        server.child("shard").suspend()
        assert_fails_with(server, "stopped by a signal for longer than --device-timeout (1 s)")
        assert_all_end(children)


def test_a_shard_that_refuses_to_load_has_the_last_line(start):
    with start(fault="refusal") as server:
        assert_fails_with(
            server, "The manifest differs: dtype: float16 cores: 2. Fix: export the model again"
        )


@pytest.mark.parametrize(
    ("fault", "phrases"),
    [
        ("stuck", ["stuck in decode for more than 2 s", "raise --device-timeout"]),
        ("stuck holding the interpreter", ["stuck in a device call", "raise --device-timeout"]),
        ("device error", ["The device failed in decode", "NRT_EXEC_HW_ERR"]),
    ],
)
def test_a_device_fault_ends_the_server_and_the_request(start, fault, phrases):
    with start("--device-timeout", "2", fault=fault) as server:
        children = server.wait_until_ready().descendants()
        assert ask_shard(server).returncode == 1
        assert_fails_with(server, *phrases)
        assert_all_end(children)


def test_a_chatty_shard_keeps_serving(start):
    with start(fault="chatty", LOG_LEVEL="info") as server:
        assert "64 tokens" in ask_shard(server.wait_until_ready()).stderr
        server.wait_for_log("shard: yyy")


def test_orphans_are_adopted_and_reaped(start):
    with start(fault="grandchildren") as server:
        launcher = psutil.Process(server.wait_until_ready().process.pid)
        [orphan] = [child for child in launcher.children() if child.cmdline() == ["sleep", str(FOR_EVER + 1)]]
        orphan.kill()
        wait_for(lambda: not orphan.is_running(), "the zombie to be reaped")
        assert server.process.poll() is None


def test_a_bug_is_reported_without_the_token(start):
    with start(fault="bug", HF_TOKEN="hf_sesame") as server:
        assert_fails_with(server, "ValueError: Illegal header value: Bearer (hidden)")
        assert "Traceback" in server.output()
        assert "hf_sesame" not in server.output()


def test_a_second_interrupt_does_not_wait_for_the_drain(start, in_background):
    with start(router="builtin", fault="pause") as server:
        children = server.wait_until_ready().descendants()
        in_background(server.generate, "Paris", max_new_tokens=TOKENS)
        server.wait_for_log("paused")
        server.process.send_signal(signal.SIGINT)
        server.wait_for_log("Received SIGINT")
        server.process.send_signal(signal.SIGINT)
        assert server.wait() == 130
        assert_all_end(children)
