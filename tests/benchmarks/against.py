"""This checkout's speed as a share of another's: python -m tests.benchmarks.against CHECKOUT

Both run in their own processes and get the same calls, as from TGI's v3 router. They take turns at every
call, and a figure is the median of the ratios. Each should be at least 0.97.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from launcher.bench.host import write_model
from launcher.bench.workload import Workload
from shard.backends.costs import Costs
from shard.system.sockets import is_listening
from shard.wire.client import ShardClient
from tests.support.models import SMOLLM2, real_model
from tests.support.servers import ROOT, launched, serving

SHAPE = {"max_batch_size": 32, "max_input_tokens": 128, "max_total_tokens": 1024}


@contextmanager
def shard(checkout, module, config, *more):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        socket = f"{folder}/shard-0"
        text = json.dumps({**SHAPE, **config, "socket_path": socket})
        # Threads that spin after a call would slow the other side's turn.
        with launched(sys.executable, "-m", module, text, *more, env={"GOMP_SPINCOUNT": 10000}, cwd=checkout):
            deadline = time.monotonic() + 300
            while not is_listening(socket):
                assert time.monotonic() < deadline, f"the shard of {checkout} did not start"
                time.sleep(0.05)
            with ShardClient(socket, "v3") as client:
                yield client


def in_turns(calls, turn):
    """What each call returns, and the second one's time over the first one's."""
    results, seconds = [None, None], [0.0, 0.0]
    for side in (turn % 2, 1 - turn % 2):
        started = time.perf_counter()
        results[side] = calls[side]()
        seconds[side] = time.perf_counter() - started
    return results, seconds[1] / seconds[0]


def prefill_and_decode(clients, workload, batch, rounds):
    prefills, decodes, numbers = [], [], itertools.count(1000 * batch)
    for turn in range(rounds):
        requests = [workload.request(next(numbers)) for _ in range(batch)]
        steps, ratio = in_turns([lambda c=c, r=requests: c.prefill(0, r) for c in clients], turn)
        prefills.append(ratio)
        for step in range(workload.new_tokens - 1):
            calls = [lambda c=c, s=s: c.decode([s.batch]) for c, s in zip(clients, steps, strict=True)]
            steps, ratio = in_turns(calls, step)
            decodes.append(ratio)
    return statistics.median(prefills), statistics.median(decodes)


def cpu(checkouts, rounds):
    for dtype in ("bfloat16", "float32"):
        config = {"model_dir": str(real_model(SMOLLM2)), "backend": "cpu", "dtype": dtype}
        with ExitStack() as stack:
            clients = [stack.enter_context(shard(each, "shard", config)) for each in checkouts]
            for batch, times in ((1, 8), (8, 2), (32, 1)):
                ratios = prefill_and_decode(clients, Workload(128, 16, "greedy"), batch, times * rounds)
                print("CPU, {}, batch {}: prefill {:.2f}, decode {:.2f}".format(dtype, batch, *ratios))


def host(checkouts, rounds):
    """Over a device that takes no time."""
    devices = {
        "native": ("shard.backends.simulated", Costs(step=0, scale=0).to_json()),
        "library": ("shard.backends.timed", "0"),
    }
    for engine, (module, costs) in devices.items():
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            write_model(Path(folder), 128_256)
            config = {"model_dir": folder, "dtype": "bfloat16", "num_cores": 8}
            clients = [stack.enter_context(shard(each, module, config, costs)) for each in checkouts]
            for batch, sampling in itertools.product((1, 32), ("greedy", "top-p", "penalty")):
                _, ratio = prefill_and_decode(clients, Workload(128, 100, sampling), batch, rounds)
                print(f"The host's step, {engine}, batch {batch}, {sampling}: {ratio:.2f}")


def start_up(checkouts, rounds):
    def start(checkout):
        with serving("--model-id", SMOLLM2, "--router", "builtin", cwd=checkout):
            pass

    ratios = [in_turns([lambda c=c: start(c) for c in checkouts], turn)[1] for turn in range(2 * rounds + 1)]
    print(f"Start-up and stop: {statistics.median(ratios[1:]):.2f}")  # the first fills the caches


def main():
    parts = {each.__name__: each for each in (cpu, host, start_up)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=list(parts))
    args = parser.parse_args()
    for name in [args.only] if args.only else parts:
        parts[name]((ROOT, args.checkout), args.rounds)


if __name__ == "__main__":
    main()
