"""The most resident memory that loading a quantised checkpoint adds, against the size of the loaded weights.

    python -m tests.benchmarks.quantised_loading [SCHEME ...]

It quantises a random Llama of 0.5 B parameters, and loads it in bfloat16 in a new process: on the CPU, and as
the native engine reads it. Mapped files and what the allocator keeps are counted.
"""

import gc
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import torch

from shard.backends.cpu.loading import load_cpu
from shard.backends.neuron.native.profile import checked_layout
from shard.backends.neuron.native.weights import Splitter
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import parameter_count
from shard.config import ShardConfig
from shard.system.memory import return_freed_memory
from tests.support.cpu import stored_as
from tests.support.models import write_tiny_model
from tests.support.quantised import SCHEMES, quantise

MOST = 1.3
SIZES = {
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_hidden_layers": 16,
    "vocab_size": 32000,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "initializer_range": 0.02,
}


def random_integers(method):
    """AWQ's or GPTQ's tensors, in groups of 128. Only their shapes matter here."""

    def write(name, weight):
        outputs, inputs = weight.shape
        shape = (inputs, outputs // 8) if method == "awq" else (inputs // 8, outputs)
        parts = {
            "qweight": torch.randint(2**31, shape, dtype=torch.int32),
            "qzeros": torch.randint(2**31, (inputs // 128, outputs // 8), dtype=torch.int32),
            "scales": torch.full((inputs // 128, outputs), 0.01, dtype=torch.float16),
        }
        if method == "gptq":
            parts["g_idx"] = torch.randperm(inputs).int() // 128
        return {name.removesuffix("weight") + part: each for part, each in parts.items()}, weight[:0]

    return {"quant_method": method, "bits": 4, "group_size": 128}, write


def read_native(config, spec):
    """A device takes each weight in turn, so only the embedding stays."""
    weights = Splitter(checked_layout(spec, config))
    for _, shards in weights.for_cores():
        del shards
    return weights.tables()["embeddings"]


def measure(load, folder, warm_up):
    """Bytes at the peak, and seconds. A tiny model first loads the code that any model needs."""

    def run(model):
        config = ShardConfig(
            str(model), dtype="bfloat16", max_batch_size=1, max_input_tokens=32, max_total_tokens=64
        )
        return load(config, ModelSpec.read(model))

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    run(warm_up)
    gc.collect()
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = status("VmRSS"), time.perf_counter()
    run(folder)
    return status("VmHWM") - before, time.perf_counter() - start


def report(title, folder, warm_up):
    """The largest ratio."""
    loaded, ratios, line = 2 * parameter_count(ModelSpec.read(folder)), [], f"{title:16}"
    for load in (load_cpu, read_native):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak, seconds = pool.apply(measure, (load, folder, warm_up))
        ratios.append(peak / loaded)
        line += f"{load.__name__} {peak / 1e6:5.0f} MB = {ratios[-1]:.2f}x in {seconds:4.1f} s   "
    print(f"{line}of {loaded / 1e6:.0f} MB", flush=True)
    return max(ratios)


def main():
    ratios = []
    with tempfile.TemporaryDirectory() as root:
        tiny = write_tiny_model(Path(root, "tiny"))
        plain = stored_as(torch.bfloat16, write_tiny_model(Path(root, "wide"), **SIZES), Path(root))
        report("unquantised", plain, tiny)
        for name in sys.argv[1:] or ("fp8", "awq", "gptq", "ct-w4a16-zeros", "ct-nvfp4", "nf4-double"):
            scheme = random_integers(name) if name in ("awq", "gptq") else SCHEMES[name]()
            with tempfile.TemporaryDirectory() as scratch:
                ratios.append(report(name, quantise(plain, scratch, scheme).quantised, tiny))
    sys.exit(f"A load took more than {MOST}x the loaded size" if max(ratios) > MOST else 0)


if __name__ == "__main__":
    main()
