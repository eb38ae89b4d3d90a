"""What adapters and drafts add to a forward of the CPU back end: `python -m tests.benchmarks.cpu_steps`.

SmolLM2 is called directly, on slots of 128 tokens. Each case takes turns with the same batch on the base
model with no drafts, and ratios are taken within a turn. The three adapters are on every projection.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from tests.benchmarks.cpu import DTYPES, print_table
from tests.support.adapters import write_adapter
from tests.support.cpu import cpu_backend
from tests.support.models import SMOLLM2, real_model

SLOTS, PROMPT = 32, range(100, 228)
ADAPTER_TARGET = 0.8


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--ranks", type=int, nargs=3, default=[8, 16, 32], metavar="N")
    parser.add_argument("--turns", type=int, default=75, choices=range(1, 100), metavar="N")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    return parser.parse_args()


def steps(batch, drafts=0, kinds=1):
    """The requests take `kinds` adapters in rotation, of which the first is the base model."""
    tokens = [300] * (1 + drafts)
    return [ForwardSpan(slot, len(PROMPT), tokens, len(tokens), True, slot % kinds) for slot in range(batch)]


def prompts(batch, kinds=1):
    return [ForwardSpan(slot, 0, PROMPT, adapter=slot % kinds) for slot in range(batch)]


def compare(backend, plain, other, turns, clock):
    """The median milliseconds of each, and the median of plain / other."""

    def milliseconds(spans):
        placed = backend.placed(spans)
        start = clock()
        backend.backend.forward(placed)
        return 1e3 * (clock() - start)

    pairs = [(milliseconds(plain), milliseconds(other)) for _ in range(1 + turns)][1:]
    return *(f"{median(times):.1f}" for times in zip(*pairs, strict=True)), median(a / b for a, b in pairs)


def main():
    args = parse_arguments()
    transformers.logging.disable_progress_bar()
    folder, clock = real_model(SMOLLM2), time.process_time if args.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as scratch:
        adapters = tuple(
            (name, str(write_adapter(Path(scratch, name), folder, 0.01, r=rank, target_modules="all-linear")))
            for name, rank in zip("abc", args.ranks, strict=True)
        )
        shape = {"max_batch_size": SLOTS, "max_input_tokens": len(PROMPT), "max_total_tokens": 160}
        backend = BySlot(cpu_backend(folder, dtype=args.dtype, lora_adapters=adapters, block_size=0, **shape))
    backend.forward(prompts(SLOTS))
    print(f"{args.dtype}, {torch.get_num_threads()} thread(s), ranks {args.ranks}")

    cases = {f"step of {batch}": (steps(batch), steps(batch, kinds=4), args.turns) for batch in (4, 8, 32)}
    cases["4 prompts"] = (prompts(4), prompts(4, kinds=4), -(-args.turns // 5))
    rows = []
    for name, case in cases.items():
        *times, speed = compare(backend, *case, clock)
        rows.append([name, *times, f"{speed:.2f} {'met' if speed >= ADAPTER_TARGET else 'MISSED'}"])
    print_table(
        ["Forward", "Base, ms", "Three adapters and the base, ms", f"Speed (target {ADAPTER_TARGET})"], rows
    )

    rows = []
    for drafts in (2, 4, 8, 16):
        *times, speed = compare(backend, steps(1), steps(1, drafts), args.turns, clock)
        rows.append([drafts, *times, f"{1 / speed:.2f}"])
    print_table(["Drafts at batch 1", "Plain step, ms", "Verifying step, ms", "Cost"], rows)


if __name__ == "__main__":
    main()
