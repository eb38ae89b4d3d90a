"""`batch` against the server's best rate, and its memory: python -m tests.benchmarks.batch rate|memory

For the rate, the two take turns on the same lines, and the time that a model takes to load is left out. The
server is driven by a bare client that parses nothing, at each of several concurrencies, and its best counts.
Other work on the machine changes a rate several times over, so run it on an idle one.
"""

import argparse
import http.client
import json
import random
import re
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from launcher.bench.workload import WORDS
from tests.support.http_cases import CHATS
from tests.support.jobs import request, write_lines
from tests.support.models import SMOLLM2, write_tiny_model
from tests.support.servers import NEURON_SHARD, launched


def lines_of(args, count, seed):
    """With --prefixes, each starts with one of so many long instructions, in no order."""
    draw = random.Random(seed)

    def words(least, most):
        return " ".join(draw.choices(WORDS, k=draw.randint(least, most)))

    systems = [[{"role": "system", "content": words(200, 200)}] for _ in range(args.prefixes)] or [[]]
    for number in range(count):
        if args.embeddings:
            yield request(number, "/v1/embeddings", input=words(4, 80))
        else:
            messages = [*draw.choice(systems), {"role": "user", "content": words(4, 16)}]
            yield request(number, CHATS, messages=messages, max_tokens=args.new_tokens, ignore_eos=True)


def served_rate(flags, lines, clients):
    """A new server each time, as `batch` has, so that neither finds a prompt in its cache."""
    posts, local = [(line["url"], json.dumps(line["body"]).encode()) for line in lines], threading.local()

    def post(path_and_body):
        local.connection = getattr(local, "connection", None) or http.client.HTTPConnection(
            address, timeout=600
        )
        local.connection.request("POST", *path_and_body, {"Content-Type": "application/json"})
        reply = local.connection.getresponse()
        assert (content := reply.read()) and reply.status == 200, content

    more = ["--port", 0, "--max-concurrent-requests", 2 * clients]
    with launched(*NEURON_SHARD, "serve", *flags, *more) as server, ThreadPoolExecutor(clients) as pool:
        address = server.wait_for_log(r"Ready on (\S+:\d+)")[1]
        started = time.perf_counter()
        list(pool.map(post, posts))
        return len(posts) / (time.perf_counter() - started)


def run_batch(flags, lines, folder, watches_memory=False):
    """Its lines a second, and the most bytes that the command and that all its processes held."""
    source, output = write_lines(folder / "in.jsonl", lines), folder / "out.jsonl"
    output.unlink(missing_ok=True)
    own = whole = 0
    with launched(*NEURON_SHARD, "batch", *flags, "--input", source, "--output", output) as job:
        deadline = time.monotonic() + 7200
        while job.process.poll() is None and time.monotonic() < deadline:
            with suppress(psutil.Error):
                if watches_memory:
                    held = psutil.Process(job.process.pid).memory_info().rss
                    own = max(own, held)
                    if output.exists() and output.stat().st_size:  # loading has a peak of its own
                        whole = max(whole, held + sum(each.memory_info().rss for each in job.descendants()))
            time.sleep(0.2)
        assert job.process.poll() == 0, job.output()
        return float(re.search(r"lines at ([\d,.]+)/s", job.output())[1].replace(",", "")), own, whole


def compare_rates(args, flags, folder):
    sides = {"batch": lambda lines: run_batch(flags, lines, folder)[0]}
    for clients in (args.slots, 2 * args.slots, 4 * args.slots):
        sides[f"{clients} clients"] = partial(served_rate, flags, clients=clients)
    names, rates = list(sides), {name: [] for name in sides}
    for seed in range(args.rounds):
        lines, first = list(lines_of(args, args.lines or 256, seed)), seed % len(names)
        for name in names[first:] + names[:first]:  # so that a drift of the machine favours no side
            rates[name].append(sides[name](lines))
    for name, each in rates.items():
        print(f"{name}: {', '.join(f'{rate:.2f}' for rate in each)} lines/s")
    ours, *theirs = map(statistics.median, rates.values())
    print(f"batch / the server's best = {ours / max(theirs):.2f}")


def compare_memory(args, flags, folder):
    most = args.lines or 100_000
    small, large = (run_batch(flags, lines_of(args, n, 0), folder, True)[1:] for n in (most // 10, most))
    for name, few, many in zip(("The command", "All its processes"), small, large, strict=True):
        print(f"{name}: {many / 1e6:.1f} MB at {most:,} / {few / 1e6:.1f} MB at a tenth = {many / few:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rate", "memory"])
    parser.add_argument("--model", help=f"Or `tiny`. Default: {SMOLLM2} for rate, and tiny for memory.")
    parser.add_argument("--embeddings", action="store_true", help="For an embedding --model.")
    parser.add_argument("--lines", type=int, help="Default: 256 for rate, and 100,000 for memory.")
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, help="Default: 32 for rate, and 1 for memory.")
    parser.add_argument("--prefixes", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    is_rate = args.what == "rate"
    args.new_tokens = args.new_tokens or (32 if is_rate else 1)
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), args.model or (SMOLLM2 if is_rate else "tiny")
        model = write_tiny_model(folder / "tiny", "llama") if model == "tiny" else model
        flags = [model, "--max-batch-size", args.slots, *["--max-total-tokens", 512] * (model == SMOLLM2)]
        (compare_rates if is_rate else compare_memory)(args, flags, folder)


if __name__ == "__main__":
    main()
