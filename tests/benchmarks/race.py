"""Our shard against TGI's Neuron shard, on a simulated device: python -m tests.benchmarks.race --out FILE

Each stands behind TGI's v2 router with the same flags, and they take turns at the same conversations.
`python -m tests.benchmarks.race_chart` draws the figures.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from launcher.bench.chat import ChatWorkload, run_chat_level
from launcher.bench.host import SIMULATED_CORES, private_shard, simulated_native_shard, write_model
from launcher.bench.load import run_level
from launcher.bench.report import machine
from launcher.bench.targets import HttpTarget
from launcher.bench.workload import Workload
from launcher.plan.planner import Planner
from launcher.process.children import python_module
from launcher.settings.options import Options
from shard.backends.costs import Costs
from shard.wire.client import ShardClient
from tests.support.peers import PEERS, ROUTER_V2
from tests.support.routers import http_side

SLOTS, VOCAB_SIZE = 32, 128_256
TGI, OURS, DEARER = "TGI", "neuron-shard", "neuron-shard, costs x3"


class Row(NamedTuple):
    workload: ChatWorkload
    clients: int
    rounds: int = 1


ROWS = {
    "32 conversations": Row(ChatWorkload(), SLOTS),
    "128 conversations": Row(ChatWorkload(turns=2), 4 * SLOTS),
    "nothing shared": Row(ChatWorkload(system_tokens=0, turns=1), SLOTS, rounds=4),
}


def planned_config(folder, **options):
    """What `neuron-shard serve` would give the shard, on the layout that the costs are stated for."""
    shape = {"max_batch_size": SLOTS, "max_input_tokens": 3072, "max_total_tokens": 4096, "dtype": "bfloat16"}
    engine = {"neuron_engine": "native", "instance_type": "inf2.24xlarge", "num_cores": SIMULATED_CORES}
    return Planner(Options(folder, serves_http=True, **shape, **engine, **options), "doctor").config


def tgi_shard(config, sampling, bucket):
    arguments = Costs().to_json(), sampling, bucket
    return private_shard(
        config,
        lambda ours: python_module("tests.benchmarks.tgi_shard", ours.to_json(), *arguments),
        {"PYTHONPATH": str(PEERS / "tgi-packages")},
    )


@contextmanager
def behind_router(shard):
    with shard as config, http_side(config, PEERS / ROUTER_V2, max_concurrent_requests=1024) as url:
        target = HttpTarget(url)
        run_level(target, Workload(16, 4), SLOTS, 1)
        yield target, config


def better_sampling(sides):
    """TGI's tokens/s with each way of sampling, on short prompts, which leave nothing else to differ."""
    return {
        sampling: run_level(sides[sampling][0], Workload(16, 48), SLOTS, 1).tokens_per_second
        for sampling in ("device", "host")
    }


def race(sides, row, first_number):
    results = {}
    for name, (target, config) in sides.items():
        before = prompt_counts(config) if name != TGI else None
        results[name] = asdict(run_chat_level(target, *row, first_number))
        if before:
            prompts, reused = (now - then for now, then in zip(prompt_counts(config), before, strict=True))
            results[name] |= {"prompt_tokens": prompts, "reused_tokens": reused}
    assert len({result["tokens"] for result in results.values()}) == 1, f"unequal work: {results}"
    return results


def prompt_counts(config):
    with ShardClient(config.socket_path) as client:
        stats = client.stats()
    return stats.prompt_tokens, stats.reused_tokens


def show(title, results):
    for name, result in results.items():
        rate, gap = (result[key] for key in ("tokens_per_second", "inter_token_p99_ms"))
        print(
            f"{title:18} {name:23} {rate:5.0f} tokens/s ({rate / results[TGI]['tokens_per_second']:.2f}x)"
            f"  p99 gap {gap:5.0f} ms ({gap / results[TGI]['inter_token_p99_ms']:.2f}x)"
            f"  first token {result['first_token_median_ms']:5.0f} ms"
            f"  reused {result.get('reused_tokens', 0) / result.get('prompt_tokens', 1):.0%}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="The JSON file to write.")
    parser.add_argument("--row", action="append", choices=ROWS, help="Default: all.")
    parser.add_argument("--small", action="store_true", help="Short chats, to see that it runs.")
    parser.add_argument(
        "--tgi-bucket", type=int, default=1, help="Charge TGI for padding to a multiple of this."
    )
    parser.add_argument("--prefill-chunk-tokens", type=int, help="For our shard. Default: the launcher's.")
    args = parser.parse_args()
    logger.remove()
    logger.add(sys.stderr, level="ERROR")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_model(Path(folder), VOCAB_SIZE)
        config = planned_config(folder, prefill_chunk_tokens=args.prefill_chunk_tokens)
        config = replace(config, model_dir=folder)
        shards = {
            **{sampling: tgi_shard(config, sampling, args.tgi_bucket) for sampling in ("device", "host")},
            OURS: simulated_native_shard(config, Costs()),
            DEARER: simulated_native_shard(config, Costs().scaled(3)),
        }
        with ThreadPoolExecutor(2) as pool:
            sides = dict(
                zip(shards, pool.map(stack.enter_context, map(behind_router, shards.values())), strict=True)
            )
        trial = better_sampling(sides)
        sampling = max(trial, key=trial.get)
        print(f"TGI samples on the {sampling}:", ", ".join(f"{k} {v:.0f} tokens/s" for k, v in trial.items()))
        sides = {TGI: sides[sampling], OURS: sides[OURS], DEARER: sides[DEARER]}
        rows = []
        for title in args.row or ROWS:
            row = ROWS[title]
            if args.small:
                row = Row(replace(row.workload, prompt_tokens=16, new_tokens=8, turns=2), row.clients // 4)
            results = race(sides, row, first_number=1000 * list(ROWS).index(title))
            show(title, results)
            rows.append(
                {"title": title, **row._asdict(), "workload": asdict(row.workload), "results": results}
            )
    report = {
        "device": {"simulated": True, "slots": SLOTS, "costs": asdict(Costs())},
        "tgi": {"sampling": sampling, "trial": trial, "bucket": args.tgi_bucket},
        "prefill_chunk_tokens": config.prefill_chunk_tokens,
        "machine": machine(),
        "rows": rows,
    }
    if args.out:
        args.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
