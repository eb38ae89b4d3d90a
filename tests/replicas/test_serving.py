"""`--replicas` with real processes, behind the built-in front and both of TGI's routers."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from shard.config import ShardConfig
from shard.wire.client import ShardClient
from tests.end_to_end.traffic import SHAPE_FLAGS, crowd_plan, run_crowd, stream_ids
from tests.support.fronts import http_client
from tests.support.servers import HTTP_SIDES, is_gone, router_for, serving, wait_for
from tests.support.stand_ins import FAST_NEURON_SHARD

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tiny_model):
    def launch(router, count, fault=""):
        flags = "--model-id", tiny_model(), "--router", router, "--replicas", count, *SHAPE_FLAGS
        return serving(*flags, env={"STAND_IN_FAULT": fault}, command=FAST_NEURON_SHARD)

    return launch


def stats(server, number):
    with ShardClient(f"{server.folder}/shard-{number}") as client:
        return client.stats()


@pytest.mark.parametrize("side", HTTP_SIDES)
def test_each_request_gets_its_own_tokens_before_and_after_a_replica_dies(start, side):
    plan = crowd_plan(20, ["1234 " * 13, "", "98765 " * 11])
    for body, _ in plan:
        body["parameters"].setdefault("truncate", 90)
    with start(router_for(side), 3) as server:
        with http_client(server.url) as client:
            alone = [stream_ids(client, *entry) for entry in plan]
            assert run_crowd(client, plan)[0] == alone
        server.replica(1).kill()
        server.wait_for_log("replica 1 process was killed by SIGKILL")
        server.wait_for_log("Replica 1 answers again" if side == "builtin" else "router is serving again")
        with http_client(server.url) as client:
            answers, statuses = run_crowd(client, plan)
        assert answers == alone and set(statuses) == {200}
        assert all(stats(server, number).prompt_tokens for number in range(3))
        wait_for(lambda: not any(stats(server, number).slots_in_use for number in range(3)), "free slots")
        processes = server.descendants()
    assert server.process.returncode == 0
    wait_for(lambda: all(map(is_gone, processes)), "every child's end")


def test_killing_one_replica_loses_no_other_replicas_request(start):
    with start("builtin", 3, "pause") as server, ThreadPoolExecutor(3) as pool:
        replies = []
        for number in range(3):  # they take turns, and each is held in its first step
            replies.append(pool.submit(server.generate, "a", max_new_tokens=8))
            server.wait_for_log(f"replica {number}: paused")
        server.replica(0).kill()
        assert replies[0].result().status_code == 424
        (server.folder / "resume").touch()
        expected = [reply.result().json() for reply in replies[1:]]
        server.wait_for_log("Replica 0 answers again")
        assert expected == [server.generate("a", max_new_tokens=8).json()] * 2
        assert re.search(r"replica 2: Request \w+ ran in slot", server.output())


def test_the_others_serve_when_one_is_given_up_and_the_last_ends_the_server(start):
    with start("builtin", 2, "short patience") as server:
        (server.folder / "refuse").touch()
        server.replica(0).kill()
        server.wait_for_log("It stays down")
        server.child("launcher.front").kill()  # a new front must start without the first replica
        server.wait_for_log("front is serving again")
        assert [server.generate("a", max_new_tokens=2).status_code for _ in range(2)] == [200, 200]
        server.replica(1).kill()
        assert server.wait() == 1 and "replica 1 process" in server.last_line()


def test_a_replica_that_hangs_while_loading_again_is_ended_and_tried_once_more(start):
    with start("builtin", 2, "short loads") as server:
        (server.folder / "hang").touch()
        server.replica(0).kill()
        server.wait_for_log("replica 0: holding the interpreter")
        hung = server.replica(0)
        (server.folder / "hang").unlink()
        assert server.generate("a", max_new_tokens=2).status_code == 200
        server.wait_for_log("replica 0 process had not loaded after [1-9]")
        server.wait_for_log("Replica 0 answers again")
        assert is_gone(hung)


def test_with_a_router_of_the_users_own_a_death_ends_everything(start):
    with start("none", 2) as server:
        server.wait_for_log(r"Ready on .*--max-batch-size 8 ")
        server.replica(1).kill()
        assert server.wait() == 1 and "replica 1 process was killed" in server.last_line()


def test_by_default_a_queue_fits_behind_the_slots_of_all_replicas(tiny_model):
    flags = "--replicas", 2, "--max-batch-size", 70, "--max-total-tokens", 16, "--router", "builtin"
    with serving("--model-id", tiny_model(), *flags, command=FAST_NEURON_SHARD) as server:
        info = server.get("/info").json()
    assert (info["max_batch_size"], info["max_concurrent_requests"]) == (140, 280)
    assert info["max_batch_total_tokens"] == 140 * info["max_total_tokens"]


def test_neuron_replicas_share_one_compilation_and_have_their_own_cores(tiny_model, tmp_path):
    flags = "--emulate", "--neuron-engine", "native", "--num-cores", 2, "--replicas", 2, *SHAPE_FLAGS
    env = {"NEURON_SHARD_CACHE": tmp_path}
    with serving("--model-id", tiny_model(), "--router", "builtin", *flags, env=env) as server:
        first, second = (server.generate("a", max_new_tokens=4).json() for _ in range(2))
        assert first == second and all(stats(server, number).prompt_tokens for number in range(2))
        replicas = [server.replica(number) for number in range(2)]
        assert [each.environ()["NEURON_RT_VISIBLE_CORES"] for each in replicas] == ["0-1", "2-3"]
        [compiled] = {ShardConfig.from_json(each.cmdline()[-1]).compiled_dir for each in replicas}
        assert compiled.startswith(str(tmp_path))
