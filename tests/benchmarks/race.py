"""Our shard against TGI's Neuron shard, on a simulated device: python -m tests.benchmarks.race --out FILE

Each stands behind TGI's v2 router with the same flags, and they take turns at the same conversations. Each
pays what the cost model gives for the graph that runs: ours, or that of transformers-neuronx.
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
from tests.benchmarks.stock_graphs import LLAMA_8B, stock_work
from tests.support.peers import PEERS, ROUTER_V2
from tests.support.routers import http_side

SLOTS, VOCAB_SIZE = 32, LLAMA_8B.vocab_size
OURS, DEARER = "neuron-shard", "neuron-shard, prompts 1.8 times as dear"
SHIPPED, HALVED, TIGHTEST = "TGI, 4,096 tokens", "TGI, 2,048 tokens", "TGI, tightest"
TARGET = 3  # against HALVED
_MARKS = 4  # tokens around a question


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
    """What `neuron-shard serve` would give the shard."""
    shape = {"max_batch_size": SLOTS, "max_input_tokens": 3072, "max_total_tokens": 4096, "dtype": "bfloat16"}
    engine = {"neuron_engine": "native", "instance_type": "inf2.24xlarge", "num_cores": SIMULATED_CORES}
    return Planner(Options(folder, serves_http=True, **shape, **engine, **options), "doctor").config


def tgi_prices(length):
    """Of a step and of a prompt, for an export with slots of this length."""
    return [
        stock_work(LLAMA_8B, SIMULATED_CORES, SLOTS, width, length, as_tgi=True).seconds()
        for width in (1, length)
    ]


def tgi_lengths(workload):
    longest = workload.longest.prompt_tokens + workload.longest.new_tokens + _MARKS * workload.turns
    return {SHIPPED: 4096, HALVED: 2048, TIGHTEST: -(-longest // 128) * 128}


def tgi_shard(config, sampling, prices):
    return private_shard(
        config,
        lambda ours: python_module("tests.benchmarks.tgi_shard", ours.to_json(), prices, sampling),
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


def race(tgi, prices, ours, row, first_number):
    results = {}
    for name, length in tgi_lengths(row.workload).items():
        prices.write_text(json.dumps(charged := tgi_prices(length)))
        results[name] = asdict(run_chat_level(tgi, *row, first_number)) | {
            "length": length,
            "seconds": charged,
        }
    for name, (target, config) in ours.items():
        before = prompt_counts(config)
        results[name] = asdict(run_chat_level(target, *row, first_number))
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
        line = f"{title:18} {name:40} {rate:5.0f} tokens/s  p99 gap {gap:5.0f} ms"
        line += f"  first token {result['first_token_median_ms']:5.0f} ms"
        if "length" in result:
            line += f"  slots of {result['length']}"
        else:
            ratios = [rate / results[each]["tokens_per_second"] for each in (SHIPPED, HALVED, TIGHTEST)]
            line += f"  reused {result['reused_tokens'] / result['prompt_tokens']:.0%}  "
            line += ", ".join(f"{ratio:.2f}x" for ratio in ratios)
            line += f" ({TARGET}: {'met' if ratios[1] >= TARGET else 'MISSED'})"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="The JSON file to write.")
    parser.add_argument("--row", action="append", choices=ROWS, help="Default: all.")
    parser.add_argument("--small", action="store_true", help="Short chats, to see that it runs.")
    parser.add_argument("--prefill-chunk-tokens", type=int, help="For our shard. Default: the launcher's.")
    args = parser.parse_args()
    logger.remove()
    logger.add(sys.stderr, level="ERROR")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_model(Path(folder), VOCAB_SIZE)
        config = planned_config(folder, prefill_chunk_tokens=args.prefill_chunk_tokens)
        config = replace(config, model_dir=folder)
        prices = Path(folder, "prices.json")
        prices.write_text(json.dumps([tgi_prices(2048)[0], 0]))
        shards = {
            **{sampling: tgi_shard(config, sampling, prices) for sampling in ("device", "host")},
            OURS: simulated_native_shard(config, Costs()),
            DEARER: simulated_native_shard(config, Costs(pieces=1.8)),
        }
        with ThreadPoolExecutor(2) as pool:
            sides = dict(
                zip(shards, pool.map(stack.enter_context, map(behind_router, shards.values())), strict=True)
            )
        trial = better_sampling(sides)
        sampling = max(trial, key=trial.get)
        print(f"TGI samples on the {sampling}:", ", ".join(f"{k} {v:.0f} tokens/s" for k, v in trial.items()))
        ours = {name: sides[name] for name in (OURS, DEARER)}
        rows = []
        for title in args.row or ROWS:
            row = ROWS[title]
            if args.small:
                row = Row(replace(row.workload, prompt_tokens=16, new_tokens=8, turns=2), row.clients // 4)
            results = race(sides[sampling][0], prices, ours, row, first_number=1000 * list(ROWS).index(title))
            show(title, results)
            rows.append(
                {"title": title, **row._asdict(), "workload": asdict(row.workload), "results": results}
            )
    report = {
        "device": {"simulated": True, "slots": SLOTS, "cores": SIMULATED_CORES},
        "tgi": {"sampling": sampling, "trial": trial},
        "prefill_chunk_tokens": config.prefill_chunk_tokens,
        "machine": machine(),
        "rows": rows,
    }
    if args.out:
        args.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
