"""The paged cache and the mixed trunk, by the cost model: python -m tests.benchmarks.paging CHECKOUT

CHECKOUT is release 807a4c4, whose graphs are counted and priced as ours are. Only `host` takes any timing.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from loguru import logger

from launcher.bench.host import write_model
from launcher.plan.planner import Planner
from launcher.settings.options import Options
from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.backends.costs import Costs
from shard.backends.neuron.native.calls import Call
from shard.backends.neuron.native.estimates import call_work
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import plan_shapes
from shard.backends.simulated import load_simulated
from shard.types import Request
from tests.benchmarks.timed_chats import SYSTEM_TOKENS, Load
from tests.support.published import GEMMA_3_27B
from tests.support.servers import ROOT
from tests.support.shards import make_engine

VOCAB_SIZE, LONG_CHAT = 128_256, 8192
FREE = Costs(step=0, scale=0)


def plan(folder, cores, limit, **options):
    shape = {"num_cores": cores, "max_total_tokens": limit, "dtype": "bfloat16", **options}
    return Planner(
        Options(str(folder), neuron_engine="native", instance_type="inf2.48xlarge", **shape), "doctor"
    )


def verdict(holds):
    return "met" if holds else "MISSED"


def capacity(llama, _):
    """The most chats for which doctor passes both the number of requests and a pool of all their blocks."""
    with tempfile.TemporaryDirectory() as gemma:
        Path(gemma, "config.json").write_text(json.dumps(GEMMA_3_27B))
        for name, folder, cores, target in (
            ("Llama 3.1 8B", llama, 2, 8),
            ("Llama 3.1 8B", llama, 8, 76),
            ("Gemma 3 27B", gemma, 8, 32),
        ):

            def fits(chats, folder=folder, cores=cores):
                pool = chats * (LONG_CHAT + 128)  # with the rest of each one's last block
                planner = plan(folder, cores, 32_768, max_batch_size=chats, max_batch_total_tokens=pool)
                return planner.findings["device memory"].status == "ok"

            chats = plan(folder, cores, 32_768).config.max_batch_total_tokens // LONG_CHAT + 1
            while not fits(chats):
                chats -= 1
            print(f"{name} on {cores} cores: {chats} long chats ({target}: {verdict(chats >= target)})")


def moved_bytes(llama, _):
    """Up to 32 chats that share a system prompt. One is at the limit, and they average a quarter of it."""
    for cores, limit, target in ((2, 4096, 1.3), (8, 4096, 1.3), (2, 32_768, 1.6), (8, 32_768, 1.6)):
        pool = plan(llama, cores, limit).config.max_batch_total_tokens
        count = min(32, pool // (limit // 4))
        backend = load_simulated(plan(llama, cores, limit, max_batch_size=count).config, FREE)
        layout, slots, ratios = backend.calls.layout, BySlot(backend), []
        weights = sum(spec.nbytes for spec in layout.layer_weights.values())
        token = sum(spec.nbytes // (spec.sizes[0] * spec.sizes[1]) for _, spec in layout.caches.values())
        for chats in range(count, 0, -1):
            others = (chats * limit // 4 - limit) // max(chats - 1, 1)
            lengths = [limit - 1, *[max(others, SYSTEM_TOKENS + 1)] * (chats - 1)]
            slots.release_all()
            for slot, length in enumerate(lengths):
                start = slots.share(0, slot, SYSTEM_TOKENS) if slot else 0
                slots.placed([ForwardSpan(slot, start, range(length - start))])
            steps = slots.placed([ForwardSpan(slot, length, [0]) for slot, length in enumerate(lengths)])
            shape = backend.calls.fitting(Call(layout, steps))
            useful = weights + token * (sum(lengths) - (chats - 1) * SYSTEM_TOKENS)
            ratios.append(call_work(layout, shape).moved / useful)
        print(
            f"{count} chats under {limit} on {cores} cores: a step moves {ratios[0]:.2f} times its useful "
            f"bytes, and with fewer chats at most {max(ratios):.2f} "
            f"({target}: {verdict(max(ratios) <= target)})"
        )


def trunks(llama, _):
    for limit, slots in ((4096, 32), (4096, None), (32_768, None)):
        planner = plan(llama, 8, limit, max_batch_size=slots)
        count = sum(
            each.kind == "trunk"
            for each in plan_shapes(Layout(planner.checkpoint.spec.outline, planner.config))
        )
        print(
            f"{planner.config.max_batch_size} requests under {limit}: {count} trunks"
            + f" (12: {verdict(count <= 12)})" * (limit == 4096)
        )


def speed(llama, checkout):
    def served(root, load):
        command = [sys.executable, ROOT / "tests/benchmarks/timed_chats.py", llama, json.dumps(load)]
        return json.loads(subprocess.check_output(command, cwd=root))

    def ours(load, slots):
        config = plan(llama, 8, load.settings["max_total_tokens"], max_batch_size=slots).config
        sizes = {name: getattr(config, name) for name in ("max_batch_size", "max_batch_total_tokens")}
        return served(ROOT, load._replace(settings=load.settings | sizes)) | sizes

    def shape(slots, limit):
        limits = {"max_batch_size": slots, "max_input_tokens": limit - 1, "max_total_tokens": limit}
        return {"num_cores": 8, "dtype": "bfloat16", **limits}

    for title, load, target in (
        ("32 chats", Load(32, 8, shape(32, 4096)), 1.25),
        ("128 chats", Load(128, 2, shape(32, 4096)), 1.8),
        ("The long mix", Load(24, 8, shape(24, 32_768), 0.25), 1.7),
    ):
        with ThreadPoolExecutor(2) as pool:
            theirs = pool.submit(served, checkout, load)
            results = list(pool.map(partial(ours, load), (load.settings["max_batch_size"], None)))
        before = theirs.result()
        print(
            f"{title}, before: {before['tokens_per_second']:.0f} tokens/s, "
            f"p99 gap {before['p99_gap_ms']:.0f} ms"
        )
        for result in results:
            assert result["tokens"] == before["tokens"], "unequal work"
            ratio, gap = result["tokens_per_second"] / before["tokens_per_second"], result["p99_gap_ms"]
            print(
                f"  {result['max_batch_size']} requests at once: {result['tokens_per_second']:.0f} tokens/s, "
                f"{ratio:.2f}x ({target}: {verdict(ratio >= target)}), p99 gap {gap:.0f} ms"
                + f" (50: {verdict(gap < 50)})"
                * (not load.documents)
            )
            logger.debug(result["calls"])


def host(llama, _):
    """Over a device that takes no time. Each pool is full of other texts, so every new block evicts one."""
    engines = []
    for slots, pool in ((32, 32 * 4096), (320, 320 * 4096)):
        sizes = {"max_batch_size": slots, "max_batch_total_tokens": pool, "num_cores": 8, "dtype": "bfloat16"}
        limits = {"max_input_tokens": 4095, "max_total_tokens": 4096}
        engine, _ = make_engine(
            llama, partial(load_simulated, costs=FREE, head="shortlist"), **sizes, **limits
        )
        for number in range(slots):
            engine.prefill(0, [Request(0, "", 1, input_ids=(number,) * 4095)])
        chats = [
            Request(at, "", 999, input_ids=(1000,) * SYSTEM_TOKENS + (at,) * (400 + at % 128))
            for at in range(slots)
        ]
        engines.append((engine, [engine.prefill(0, chats).batch]))
    seconds = [[], []]
    for _ in range(300):
        for (engine, batches), taken in zip(engines, seconds, strict=True):
            started = time.perf_counter()
            engine.decode(batches)
            taken.append(time.perf_counter() - started)
    small, large = (1000 * statistics.mean(each) for each in seconds)
    print(
        f"The host's step: {small:.1f} ms for 32 requests, and {large:.1f} for ten times the requests and "
        f"the pool, or {large / small:.1f}x (10: {verdict(large <= 10 * small)})"
    )


def main():
    parts = {each.__name__: each for each in (capacity, moved_bytes, trunks, speed, host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", choices=list(parts))
    parser.add_argument("--calls", action="store_true", help="Also count the calls of each graph.")
    args = parser.parse_args()
    logger.remove()
    logger.add(sys.stderr, filter={"": False, __name__: args.calls}, format="{message}")
    with tempfile.TemporaryDirectory() as llama:
        write_model(Path(llama), VOCAB_SIZE)
        for name in [args.only] if args.only else parts:
            parts[name](llama, args.checkout)


if __name__ == "__main__":
    main()
