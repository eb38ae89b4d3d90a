"""HTTP throughput over a simulated device: python -m tests.benchmarks.serving

The built-in front and TGI's v3 router take turns, each before a stand-in shard of its own.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from loguru import logger

from launcher.bench.host import stand_in_shard, write_model
from launcher.bench.load import run_level
from launcher.bench.targets import HttpTarget
from launcher.bench.workload import Workload
from shard.config import ShardConfig
from tests.support.peers import PEERS, ROUTER_V3
from tests.support.routers import http_side

STEP_SECONDS, VOCAB_SIZE = 0.025, 128_256
SIDES = {"front": None, "router": PEERS / ROUTER_V3}


def compare(folder, slots, concurrencies, workload, rounds):
    config = ShardConfig(folder, max_batch_size=slots, lookahead=True)
    with ExitStack() as stack:
        targets = {}
        for name, router in SIDES.items():
            shard = stack.enter_context(stand_in_shard(config, STEP_SECONDS))
            targets[name] = HttpTarget(stack.enter_context(http_side(shard, router)))
            run_level(targets[name], Workload(new_tokens=4), slots, 1)
        for clients in concurrencies:
            rates = {name: [] for name in targets}
            for _ in range(rounds):
                for name, target in targets.items():
                    rates[name].append(run_level(target, workload, clients, 2).tokens_per_second)
            front, router = (statistics.median(rates[name]) for name in SIDES)
            print(f"{slots} slots, {clients} clients:", end=" ")
            print(f"front {front:.0f} / router {router:.0f} tokens/s = {front / router:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    logger.remove()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), VOCAB_SIZE)
        compare(folder, 32, [32], Workload(new_tokens=128), args.rounds)
        compare(folder, 8, [4, 8, 16, 32, 96], Workload(new_tokens=24), 1)


if __name__ == "__main__":
    main()
