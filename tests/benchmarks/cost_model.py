"""The cost model against AWS's published latencies: python -m tests.benchmarks.cost_model

Its three constants are fitted to the rows for Llama 2, and judged on the others. The library's own graphs
are counted, so this needs the peers `transformers-neuronx` and `aws-neuron-sdk`.
"""

import csv
import itertools
import math
import statistics
from collections import defaultdict

from loguru import logger

from shard.backends.neuron.costs import Fitted
from shard.backends.neuron.library.profile import call_work
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from tests.benchmarks.stock_graphs import LLAMA_8B, Llama, stock_work
from tests.support.peers import PEERS

MODELS = {
    "llama-2-7b": Llama(4096, 11008, 32, 32, 32, 32_000),
    "llama-2-13b": Llama(5120, 13824, 40, 40, 40, 32_000),
    "llama-2-70b": Llama(8192, 28672, 80, 64, 8, 32_000),
    "llama-3-8b": LLAMA_8B,
    "llama-3-70b": Llama(8192, 28672, 80, 64, 8, 128_256),
    "mistral-7b": LLAMA_8B._replace(vocab_size=32_000),
}
_LONG_PROMPT = 1024  # batches of longer ones run far slower for each token, and no engine of ours has them


def published():
    """(model's name, the graph's arguments) -> the median of the seconds that AWS gives for it."""
    found = defaultdict(list)
    for path in sorted((PEERS / "aws-neuron-sdk/about-neuron/benchmarks/inf2").glob("*_decoder.csv")):
        for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
            if not (name := next(filter(row["Model"].lower().startswith, MODELS), None)):
                continue
            cores, rows, prompt, output = (
                int(row[key]) for key in ("TP Degree", "Batch Size", "Input Length", "Output Length")
            )
            int8 = row["Weight Storage Data Type"] == "int8"
            extent = min(1 << (prompt + output // 2 - 1).bit_length(), int(row["Sequence Length"]))
            found[name, (cores, rows, 1, extent, int8)].append(float(row["TPOT Latency P50 (ms)"]) / 1000)
            if rows == 1 or prompt < _LONG_PROMPT:
                found[name, (cores, rows, prompt, prompt, int8)].append(
                    float(row["TTFT Latency P50 (ms)"]) / 1000
                )
    return {key: statistics.median(seconds) for key, seconds in found.items()}


def fit(points):
    """The constants with the least squared error in the logarithm, by trying each a little off."""

    def loss(fitted):
        return sum(math.log(work.seconds(fitted) / seconds) ** 2 for work, seconds in points)

    best = Fitted(0.5, 30e-6, 50e9)
    for step in (1.5, 1.1, 1.02, 1.005):
        for _ in range(20):
            factors = itertools.product((1, step, 1 / step), repeat=len(best))
            best = min((Fitted(*map(math.prod, zip(best, each, strict=True))) for each in factors), key=loss)
    return best


def spread(errors):
    median = statistics.median(map(abs, errors))
    return f"median error {median:.0%}, from {min(errors):+.0%} to {max(errors):+.0%}"


def main():
    logger.remove()
    points = {key: (stock_work(MODELS[key[0]], *key[1]), seconds) for key, seconds in published().items()}
    print("In use:", Fitted())
    print("Fitted:", fit([point for (name, _), point in points.items() if name.startswith("llama-2")]))
    errors, by_sizes = defaultdict(list), []
    for (name, (cores, rows, width, extent, int8)), (work, seconds) in points.items():
        group = "Fitted" if name.startswith("llama-2") else "Left out", "steps" if width == 1 else "prompts"
        errors[group].append(work.seconds() / seconds - 1)
        spec = ModelSpec.from_config({"model_type": "llama", **MODELS[name]._asdict()})
        config = ShardConfig("", dtype="bfloat16", num_cores=cores, quantize="int8" if int8 else None)
        by_sizes.append(call_work(spec, config, rows, width, extent).seconds() / work.seconds() - 1)
    for (role, kind), each in sorted(errors.items()):
        print(f"{role}, {len(each)} {kind}: {spread(each)}")
    print(f"Doctor's sums for the library engine, against its graphs: {spread(by_sizes)}")
    for title, width in (("step", 1), ("prompt", 4096)):
        print(f"TGI's {title} for Llama 3.1 8B on 8 cores, with 32 slots of 4,096: ", end="")
        print(f"{1000 * stock_work(LLAMA_8B, 8, 32, width, 4096, as_tgi=True).seconds():.1f} ms")


if __name__ == "__main__":
    main()
