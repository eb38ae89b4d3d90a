"""Experts and recurrent layers: `python -m tests.benchmarks.newer_models [bytes] [MODEL ...]`.

`bytes` counts what one row of Qwen3-30B-A3B moves, by the cost model. The others time the CPU back end
through gRPC against transformers, in turn within each round, on random weights in bfloat16.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.backends.costs import Costs
from shard.backends.neuron.native.calls import Call
from shard.backends.neuron.native.estimates import call_work
from shard.backends.simulated import load_simulated
from shard.system.files import write_json
from shard.system.processor import default_dtype
from tests.benchmarks.cpu_engines import MEAN_PROMPT, our_shard
from tests.benchmarks.paging import plan, verdict
from tests.support.models import write_tokenizer
from tests.support.published import QWEN3_30B_A3B, useful_bytes

BATCH, ROUNDS, STEPS, TARGET = 8, 3, 6, 3
MODELS = {
    # So that transformers can hold it in float32: a sixteenth of its layers, and of its vocabulary.
    "experts": {**QWEN3_30B_A3B, "num_hidden_layers": 3, "vocab_size": 9496},
    "delta": {  # the sizes of Qwen3.5-0.8B
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "mamba": {  # about those of Granite 4.0 H 350M
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "hidden_size": 768,
        "num_hidden_layers": 32,
        "layer_types": (["mamba"] * 7 + ["attention"]) * 4,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_local_experts": 0,
        "shared_intermediate_size": 2048,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "mamba_chunk_size": 32,
        "tie_word_embeddings": True,
    },
}


def moved_bytes(folder):
    write_json(folder / "config.json", QWEN3_30B_A3B)
    for cores, limit, context in ((8, 4096, 1000), (8, 32768, 8000), (8, 32768, 30000), (24, 4096, 1000)):
        backend = load_simulated(plan(folder, cores, limit).config, Costs(step=0, scale=0))
        calls, layout, slots = backend.calls, backend.calls.layout, BySlot(backend)
        slots.placed([ForwardSpan(0, 0, [0] * context, 0)])
        trunk = calls.fitting(Call(layout, slots.placed([ForwardSpan(0, context, [0], is_step=True)])))
        moved = cores * sum(
            call_work(layout, each).moved for each in (trunk, calls.device.by_kind["head"][0])
        )
        ratio = moved / useful_bytes(context)
        print(
            f"{cores} cores, {context} tokens, {trunk.name}: {ratio:.2f} times the useful bytes: {verdict(ratio <= 2)}"
        )


@torch.inference_mode()
def timed_steps(model):
    """Gives a function that decodes a few more tokens, and returns their number a second."""
    tokens = torch.randint(model.config.vocab_size, (BATCH, MEAN_PROMPT))
    output = model(tokens, use_cache=True, logits_to_keep=1)
    name = "cache" if "cache" in output else "past_key_values"  # by version

    @torch.inference_mode()
    def run():
        tokens, start = torch.randint(model.config.vocab_size, (BATCH, 1)), time.perf_counter()
        for _ in range(STEPS):
            tokens = model(tokens, use_cache=True, **{name: output[name]}).logits.argmax(-1)
        return BATCH * STEPS / (time.perf_counter() - start)

    return run


def race(name, folder):
    config = transformers.AutoConfig.for_model(**MODELS[name])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs = {dtype: timed_steps(load(folder, dtype=dtype)) for dtype in ("bfloat16", "float32")}
    with our_shard(folder, default_dtype(), False) as ours:
        ours(1)  # first calls are slow
        rounds = [(ours(BATCH).decode, *(run() for run in theirs.values())) for _ in range(ROUNDS)]
    rates = (
        f"{label} {median(each):.1f}"
        for label, each in zip(("ours", *theirs), zip(*rounds, strict=True), strict=True)
    )
    ratio = median(own / max(others) for own, *others in rounds)
    print(
        f"{name}: tokens/s {', '.join(rates)}; {ratio:.2f} times their better: {verdict(ratio >= TARGET)}",
        flush=True,
    )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for wanted in sys.argv[1:] or ["bytes", *MODELS]:
        with tempfile.TemporaryDirectory() as scratch:
            moved_bytes(Path(scratch)) if wanted == "bytes" else race(wanted, Path(scratch))
