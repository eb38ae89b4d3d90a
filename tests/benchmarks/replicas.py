"""Three replicas against one, on the simulated native device: python -m tests.benchmarks.replicas --help

Each side has as many clients as slots. `speed` compares tokens a second, and `reuse` compares the share of
prompt tokens that were not computed again in the chat workload.
"""

import argparse
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from launcher.bench.chat import ChatWorkload, run_chat_level
from launcher.bench.host import write_model
from launcher.bench.load import run_level
from launcher.bench.targets import HttpTarget
from launcher.bench.workload import Workload
from launcher.process.children import Child, python_module
from shard.backends.costs import Costs
from shard.config import ShardConfig
from shard.replicas.identity import Identity, socket_paths
from shard.system.sockets import is_listening
from shard.wire.client import ShardClient
from tests.support.peers import PEERS, ROUTER_V3
from tests.support.routers import http_side
from tests.support.servers import wait_for

REPLICAS, VOCAB_SIZE = 3, 32_000
SIDES = {"front": None, "router": PEERS / ROUTER_V3}
TARGETS = {("speed", "front"): 2.7, ("speed", "router"): 2.4, ("reuse", "front"): 0.9}
# Reuse is a count, so it need not wait for a device of the real speed.
COSTS = {"speed": Costs(), "reuse": Costs(scale=0.5)}


class Server(NamedTuple):
    target: HttpTarget
    sockets: tuple[str, ...]
    slots: int


def start_shards(stack, config, costs):
    """The sockets of one shard alone, and those of the replicas."""
    alone, several = (f"{config.model_dir}/alone-0",), socket_paths(f"{config.model_dir}/replica-0", REPLICAS)
    identities = [{}, *(Identity(number, several).as_environment() for number in range(REPLICAS))]
    children = {}
    for path, identity in zip(alone + several, identities, strict=True):
        argv = python_module(
            "shard.backends.simulated", replace(config, socket_path=path).to_json(), costs.to_json()
        )
        env = {**os.environ, "OMP_NUM_THREADS": "1", **identity}
        children[path] = stack.enter_context(Child("shard", argv, env))
    for path, child in children.items():
        wait_for(lambda path=path, child=child: is_listening(path) or not child.running, "a shard")
        assert child.running, child.failure()
    return alone, several


def start_server(stack, config, sockets, router):
    whole = replace(config, socket_path=sockets[0], max_batch_size=len(sockets) * config.max_batch_size)
    url = stack.enter_context(http_side(whole, router, replica_sockets=sockets if len(sockets) > 1 else ()))
    server = Server(HttpTarget(url), sockets, whole.max_batch_size)
    run_level(server.target, Workload(new_tokens=2), server.slots, 1)
    return server


def speed(server, first_number):
    return run_level(server.target, Workload(), server.slots, 2, first_number).tokens_per_second


def reuse(server, first_number):
    def totals():
        with ExitStack() as stack:
            stats = [stack.enter_context(ShardClient(path)).stats() for path in server.sockets]
        return sum(each.reused_tokens for each in stats), sum(each.prompt_tokens for each in stats)

    before = totals()
    run_chat_level(server.target, ChatWorkload(new_tokens=32), server.slots, 2, first_number)
    reused, prompts = (after - earlier for after, earlier in zip(totals(), before, strict=True))
    return reused / prompts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=list(COSTS))
    parser.add_argument("--slots", type=int, default=4, help="Of each replica.")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    logger.remove()
    measure, is_met = {"speed": speed, "reuse": reuse}[args.measure], True
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as stack:
        write_model(Path(folder), VOCAB_SIZE)
        shape = {"max_batch_size": args.slots, "max_input_tokens": 2048, "max_total_tokens": 2304}
        config = ShardConfig(
            folder, **shape, dtype="bfloat16", num_cores=8, lookahead=True, prefill_chunk_tokens=256
        )
        groups = start_shards(stack, config, COSTS[args.measure])
        for side_number, (side, router) in enumerate(SIDES.items()):
            with ExitStack() as http:
                servers = [start_server(http, config, sockets, router) for sockets in groups]
                firsts = [1000 * (1 + side_number * args.rounds + each) for each in range(args.rounds)]
                rounds = [[measure(server, first) for server in servers] for first in firsts]
            one, several = map(statistics.median, zip(*rounds, strict=True))
            target = TARGETS.get((args.measure, side), 0)
            is_met &= several / one >= target
            print(f"{args.measure}, {side}: {REPLICAS} replicas {several:.4g} / one {one:.4g}", end=" ")
            print(f"= {several / one:.2f}" + (f" (target {target})" if target else ""))
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
