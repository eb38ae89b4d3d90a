"""Prefix reuse and chunked prefill with SmolLM2 on the CPU: python -m tests.benchmarks.scheduling

Two servers take turns: one with the defaults, and one with both features turned off.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from launcher.bench.load import run_level
from launcher.bench.targets import HttpTarget
from launcher.bench.workload import Workload
from tests.support.models import SMOLLM2
from tests.support.servers import serving

FLAGS = "--model-id", SMOLLM2, "--router", "builtin", "--max-batch-size", 8, "--max-total-tokens", 2200
SHARED_TOKENS, LONG_TOKENS = 1000, 2000


def greedy(number, prompt_tokens, new_tokens):
    return Workload(prompt_tokens, new_tokens, "greedy").request(number)


def seconds_to_first_token(target, request):
    sent = time.perf_counter()
    return target.token_times(request)[0] - sent


def second_turn(target, number):
    """The first token of a request that adds a sentence to an earlier one."""
    first = replace(greedy(number, SHARED_TOKENS, 1), truncate=2000)
    target.token_times(first)
    return seconds_to_first_token(target, replace(first, inputs=f"{first.inputs} {greedy(0, 16, 1).inputs}"))


def gap_share(target, number):
    """A stream's longest gap while a long prompt arrives, as a share of that prompt's time."""
    counting = replace(greedy(number, 32, 100), inputs="1, 2, 3, 4, 5, 6, 7, 8,")
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(target.token_times, counting)
        time.sleep(0.5)
        seconds = seconds_to_first_token(target, greedy(number, LONG_TOKENS, 1))
    return max(later - earlier for earlier, later in itertools.pairwise(stream.result())) / seconds


def throughput(target, number):
    return run_level(target, Workload(128, 64, "greedy"), 8, 2, first_number=100 * number).tokens_per_second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    without = serving(*FLAGS, "--no-prefix-caching", "--prefill-chunk-tokens", 0)
    with ExitStack() as stack:
        targets = [HttpTarget(stack.enter_context(server).url) for server in (serving(*FLAGS), without)]
        numbers = itertools.count(1)
        for name, measure in (
            (f"seconds to the first token on {SHARED_TOKENS} shared tokens", second_turn),
            (f"longest gap / time of a prompt of {LONG_TOKENS} tokens", gap_share),
            ("tokens/s with nothing shared, 8 clients", throughput),
        ):
            rounds = [[measure(each, n) for each in targets] for n in itertools.islice(numbers, args.rounds)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            ratios = sorted(f"{with_ / without:.3f}" for with_, without in rounds)
            print(f"{name}: {ours:.3f} with, {theirs:.3f} without; ratios {' '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
