"""The CPU back end, through gRPC, against transformers and llama.cpp: `python -m tests.benchmarks.cpu`.

Every engine runs SmolLM2 greedily, in turn within each round, in the stated dtype and in the others that
could be its best. Ratios are taken within a round. Linux only.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import median

import llvmlite.binding as llvm
import torch
import transformers

from shard.checkpoint.spec import ModelSpec
from shard.system.processor import cpu_features, default_dtype, thread_count
from tests.benchmarks.cpu_engines import (
    SLOT_LENGTH,
    SLOTS,
    LlamaCpp,
    Speed,
    Transformers,
    our_shard,
    peak_bytes,
)
from tests.support.models import SMOLLM2, real_model
from tests.support.peers import PEERS

DTYPES = ("bfloat16", "float16", "float32")
FEATURES = {"avx2", "f16c", "avx512f", "avx512_bf16", "avx512_fp16", "amx_bf16", "amx_fp16", "asimd", "bf16"}
TARGETS = {  # (phase, peer) -> the least ratio at each batch size
    ("decode", "transformers"): {1: 2.5, 8: 2.5, 32: 2.5},
    ("decode", "llama.cpp"): {1: 1.0, 8: 1.5, 32: 1.5},
    ("prefill", "llama.cpp"): {1: 1.2, 8: 1.2, 32: 1.2},
}
MEMORY_TARGET = 1.25


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--dtype", choices=DTYPES, default=default_dtype(), help="by default, what serve chooses"
    )
    parser.add_argument("--stated-only", action="store_true", help="leave out the other dtypes")
    parser.add_argument(
        "--quick", action="store_true", help="about three minutes: the stated dtype against llama.cpp in each"
    )
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument(
        "--seconds", type=float, help="start no round that would end later (420; 180 if quick)"
    )
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[1, 8, 32], metavar="N", choices=range(1, SLOTS + 1)
    )
    parser.add_argument("--threads", type=int, default=thread_count(torch.get_num_threads()))
    parser.add_argument("--lookahead", action="store_true")
    return parser.parse_args()


def start_engines(folder, args, stack):
    """(name, dtype) -> engine."""

    def dtypes(*others):
        return dict.fromkeys([args.dtype, *(() if args.stated_only else others)])

    engines = {}
    for dtype in dtypes() if args.quick else dtypes(default_dtype()):
        engines["ours", dtype] = stack.enter_context(our_shard(folder, dtype, args.lookahead))
    for dtype in dtypes(*DTYPES):
        engine = LlamaCpp(dtype)
        if absent := [path for path in engine.files if not path.exists()]:
            print(
                f"No llama.cpp in {dtype}: it needs {absent[0].relative_to(PEERS)} under NEURON_SHARD_PEERS"
            )
        else:
            engines["llama.cpp", dtype] = engine
    for dtype in () if args.quick else dtypes(default_dtype()):
        engines["transformers", dtype] = Transformers(folder, dtype)
    return engines


def measure(engines, batches, rounds, deadline):
    """(phase, batch, name, dtype) -> tokens a second in each round."""
    for engine in engines.values():
        engine(1)  # first calls are slow
    rates = {}
    for number in range(1, rounds + 1):
        start = time.monotonic()
        for batch in batches:
            for key, engine in engines.items():
                for phase, rate in engine(batch)._asdict().items():
                    if rate is not None:
                        rates.setdefault((phase, batch, *key), []).append(rate)
        seconds = time.monotonic() - start
        print(f"Round {number}: {seconds:.0f} s, load average {os.getloadavg()[0]:.1f}", flush=True)
        if time.monotonic() + seconds > deadline:
            break
    return rates


def print_table(header, rows):
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")


def report_rates(rates, engines, batches):
    def cell(values):
        return f"{median(values):.0f} ({max(values) / min(values):.2f})" if values else ""

    columns = [(phase, batch) for phase in Speed._fields for batch in batches]
    print_table(
        ["Tokens/s: median (max / min)", *(f"{phase} {batch}" for phase, batch in columns)],
        ([" ".join(key), *(cell(rates.get((*column, *key))) for column in columns)] for key in engines),
    )


def report_ratios(rates, batches, stated):
    def best(*engine):
        dtypes = [dtype for dtype in DTYPES if (*engine, dtype) in rates]
        return max(dtypes, key=lambda dtype: median(rates[(*engine, dtype)]))

    def verdict(ours, theirs, target):
        ratios = [a / b for a, b in zip(rates[ours], rates[theirs], strict=True)]
        outcome = "" if target is None else " met" if median(ratios) >= target else " MISSED"
        return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}){outcome}"

    rows = []
    for (phase, peer), targets in TARGETS.items():
        for batch in batches:
            ours, theirs, target = (phase, batch, "ours"), (phase, batch, peer), targets.get(batch)
            if (*theirs, stated) in rates:
                alike = verdict((*ours, stated), (*theirs, stated), target)
                at_best = verdict((*ours, best(*ours)), (*theirs, best(*theirs)), target)
                rows.append([*theirs, target or "", alike, at_best, f"{best(*ours)}, {best(*theirs)}"])
    print_table(
        ["Phase", "Batch", "Peer", "Target", f"Ours / peer in {stated}", "Each at its best", "Best dtypes"],
        rows,
    )


def report_memory(folder, peaks):
    """The weights count at the 16 bits that they are held in, and the cache by its blocks in use."""
    probe = "import torch; print(open('/proc/self/status').read())"
    idle = peak_bytes(subprocess.check_output([sys.executable, "-c", probe], text=True))
    states = ModelSpec.read(folder).outline.states().values()
    weights = (folder / "model.safetensors").stat().st_size
    request_values = SLOT_LENGTH * sum(2 * heads.features for heads, _ in states)
    rows = []
    for (dtype, requests), peak in peaks.items():
        cache = requests * request_values * getattr(torch, dtype).itemsize
        ratio = (peak - idle) / (weights + cache)
        outcome = f"{ratio:.2f} {'met' if ratio <= MEMORY_TARGET else 'MISSED'}"
        sizes = ((peak - idle) >> 20, f"{weights >> 20} + {cache >> 20}")
        rows.append([f"{dtype}, {requests} full requests", *sizes, MEMORY_TARGET, outcome])
    print_table(
        ["Peak memory", f"MiB above idle torch ({idle >> 20})", "Weights + KV cache", "Target", "Ratio"], rows
    )


def main():
    args = parse_arguments()
    deadline = time.monotonic() + (args.seconds or (180 if args.quick else 420))
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    folder = real_model(SMOLLM2)
    print(f"Processor: {llvm.get_host_cpu_name()}")
    print(f"CPU features: {' '.join(sorted(FEATURES & cpu_features()))}; default dtype: {default_dtype()}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {args.threads} thread(s)")
    print(f"Lookahead {'on' if args.lookahead else 'off'}", flush=True)
    peaks = {}
    with ExitStack() as stack:
        engines = start_engines(folder, args, stack)
        ours = {dtype: engine for (name, dtype), engine in engines.items() if name == "ours"}
        for dtype, engine in ours.items():  # first, since the blocks of finished requests are kept
            peaks |= {(dtype, requests): engine.peak_with(requests) for requests in (0, SLOTS // 4)}
        rates = measure(engines, args.batches, args.rounds, deadline)
        report_rates(rates, engines, args.batches)
        report_ratios(rates, args.batches, args.dtype)
        peaks |= {(dtype, SLOTS): engine.peak_with(SLOTS) for dtype, engine in ours.items()}
    report_memory(folder, peaks)


if __name__ == "__main__":
    main()
