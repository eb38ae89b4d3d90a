"""One greedy request keeps its one answer, whatever becomes of the files that the server started with."""

import os
import shutil
from pathlib import Path

import pytest

from shard.wire.client import ShardClient
from tests.support.adapters import write_adapter
from tests.support.servers import launched, serving, wait_for
from tests.support.stand_ins import FAST_NEURON_SHARD

pytestmark = pytest.mark.slow

LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"]}


def overwrite_unseen(path):
    """In place, keeping its size and its modification time."""
    before, content = path.stat(), path.read_bytes()
    with path.open("r+b") as file:
        file.seek(len(content) // 2)
        file.write(bytes(len(content) - len(content) // 2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def prompt_tokens(server, number):
    with ShardClient(f"{server.folder}/shard-{number}") as client:
        return client.stats().prompt_tokens


def answers(server, replicas, **parameters):
    """The distinct answers to one request, once each of these replicas has given one."""
    before, found = {number: prompt_tokens(server, number) for number in replicas}, set()

    def have_all_answered():
        reply = server.generate("a", max_new_tokens=8, **parameters)
        assert reply.status_code == 200, reply.text
        found.add(tuple(token["id"] for token in reply.json()["details"]["tokens"]))
        return all(prompt_tokens(server, number) > count for number, count in before.items())

    wait_for(have_all_answered, "an answer from each replica")
    return found


def restart(server, number, times=1):
    server.replica(number).kill()
    server.wait_for_log(rf"(?s)(replica {number} process is serving again.*?){{{times}}}|stays down")


@pytest.fixture
def model(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model(), tmp_path / "model"))


def test_a_replica_comes_back_with_its_adapter_and_stays_down_without_its_weights(model, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", model, spread=1, **LORA)
    with serving("--model-id", model, "--replicas", 2, "--lora-adapters", f"x={adapter}") as server:
        base, tuned = answers(server, [0, 1]), answers(server, [0, 1], adapter_id="x")
        assert len(base) == len(tuned) == 1 and base != tuned

        overwrite_unseen(adapter / "adapter_model.safetensors")
        write_adapter(adapter, model, spread=1, lora_alpha=64, **LORA)
        restart(server, 1)
        assert answers(server, [0, 1], adapter_id="x") == tuned

        overwrite_unseen(model / "model.safetensors")
        restart(server, 1, times=2)
        assert f"content of {model / 'model.safetensors'} has changed" in server.output()
        assert "stays down" in server.output() and server.output().count("Starting it again") == 2
        assert (answers(server, [0]), answers(server, [0], adapter_id="x")) == (base, tuned)
        assert [each["healthy"] for each in server.get("/health").json()["replicas"]] == [True, False]


def test_a_replica_comes_back_after_its_weights_are_replaced_and_the_cache_is_deleted(model, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", model, spread=1, **LORA)
    flags = "--model-id", model, "--replicas", 2, "--lora-adapters", f"x={adapter}"
    engine = "--emulate", "--neuron-engine", "native", "--max-total-tokens", 32
    with serving(*flags, *engine, env={"NEURON_SHARD_CACHE": tmp_path / "cache"}) as server:
        tuned = answers(server, [0, 1], adapter_id="x")
        overwrite_unseen(Path(shutil.copy(model / "model.safetensors", tmp_path / "other")))
        (tmp_path / "other").replace(model / "model.safetensors")
        shutil.rmtree(tmp_path / "cache")
        shutil.rmtree(adapter)
        restart(server, 1)
        assert "stays down" not in server.output()
        assert answers(server, [0, 1], adapter_id="x") == tuned


def test_no_other_server_can_take_the_place_of_a_replica_that_is_down(tiny_model):
    flags = "--model-id", tiny_model(), "--router", "builtin", "--port", 0
    env = {"STAND_IN_FAULT": "paused reload"}
    with serving(*flags, "--replicas", 2, env=env, command=FAST_NEURON_SHARD) as server:
        server.replica(0).terminate()  # it removes its socket as it goes
        server.wait_for_log("replica 0: paused")
        is_kept = Path(server.socket_path).is_socket()
        with launched(*FAST_NEURON_SHARD, *flags, env={"SHARD_UDS_PATH": server.folder / "shard"}) as other:
            assert other.wait_for_log("Ready on|Fix: ")[0] == "Fix: " and other.wait() == 1
            assert f"Another server has {server.socket_path}" in other.last_line() and is_kept
        (server.folder / "resume").touch()
        server.wait_for_log("replica 0 process is serving again")
        server.process.terminate()
        assert server.wait() == 0 and not list(server.folder.glob("shard-?")) + list(
            server.folder.glob("*.lock")
        )


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_change_during_the_first_loads_stops_the_start(model, replicas):
    flags = "--model-id", model, "--replicas", replicas, "--router", "builtin", "--port", 0
    with launched(*FAST_NEURON_SHARD, *flags, env={"STAND_IN_FAULT": "paused load"}) as server:
        server.wait_for_log("paused")
        overwrite_unseen(model / "model.safetensors")
        (server.folder / "resume").touch()
        assert server.wait_for_log("Ready on|Fix: ")[0] == "Fix: " and server.wait() == 1
        assert f"{model / 'model.safetensors'} changed while the model was loading" in server.last_line()
