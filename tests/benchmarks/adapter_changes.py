"""What loading adapters costs a stream: python -m tests.benchmarks.adapter_changes

SmolLM2 on the CPU. Quiet turns alternate with turns in which an adapter on every projection is replaced.
"""

import argparse
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from tests.benchmarks.cpu import print_table
from tests.support.adapters import write_adapter
from tests.support.churn import load
from tests.support.fronts import http_client
from tests.support.models import SMOLLM2, real_model
from tests.support.servers import serving


def gaps_of_a_stream(client, tokens):
    body = {"prompt": "Once upon a time", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    with client.stream("POST", "/v1/completions", json=body) as reply:
        times = [time.perf_counter() for line in reply.iter_lines() if line.startswith("data: {")]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=150)
    parser.add_argument("--rank", type=int, default=32)
    args, model = parser.parse_args(), real_model(SMOLLM2)
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(1) as pool:
        write_adapter(Path(root, "a"), model, 0.01, r=args.rank, target_modules="all-linear")
        flags = ("--adapter-root", root, "--adapter-record", f"{root}/record", "--max-lora-rank", args.rank)
        with serving("--model-id", model, *flags) as server, http_client(server.url) as client:
            quiet, busy, loads, memory = [], [], [], []
            for _ in range(args.turns):
                quiet.append(gaps_of_a_stream(client, args.tokens))
                stream = pool.submit(gaps_of_a_stream, client, args.tokens)
                loads.append(load(client, "a", "a", load_inplace=True).raise_for_status().elapsed)
                busy.append(stream.result())
                memory.append(server.child("shard").memory_info().rss >> 20)
    rows = []
    for name, measure in (("Median gap", median), ("Longest gap", max), ("Whole stream", sum)):
        alone, beside = (median(map(measure, turns)) * 1000 for turns in (quiet, busy))
        rows.append([name, f"{alone:.1f}", f"{beside:.1f}", f"{beside / alone:.2f}"])
    print_table(["Median of the turns", "Alone, ms", "During a load, ms", "Ratio"], rows)
    print(f"A load takes {median(loads).total_seconds():.2f} s. The shard's MiB after each: {memory}")


if __name__ == "__main__":
    main()
