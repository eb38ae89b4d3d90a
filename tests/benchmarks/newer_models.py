"""Experts and recurrent layers: `python -m tests.benchmarks.newer_models [bytes] [MODEL ...]`.

`bytes` counts what one row of Qwen3-30B-A3B moves, by the cost model. The others time the CPU back end
against transformers, in turn within each round, on random weights in bfloat16.
"""

import itertools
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
from shard.backends.load import load_backend
from shard.backends.neuron.native.calls import Call
from shard.backends.neuron.native.estimates import call_work
from shard.backends.simulated import load_simulated
from shard.config import ShardConfig
from shard.system.files import write_json
from shard.system.processor import default_dtype
from tests.benchmarks.paging import plan, verdict
from tests.support.published import QWEN3_30B_A3B, useful_bytes

BATCH, PROMPT, ROUNDS, STEPS, TARGET = 8, 128, 5, 6, 3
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
        print(f"{cores} cores, {context} tokens: {ratio:.2f} times the useful bytes: {verdict(ratio <= 2)}")


def rate(step, vocab_size, number):
    """Every engine gets the same random tokens, since rows with equal ones would choose the same experts."""
    tokens, start = (
        torch.randint(vocab_size, (STEPS, BATCH, 1), generator=torch.manual_seed(number)),
        time.perf_counter(),
    )
    for each in tokens:
        step(each).argmax(-1)
    return BATCH * STEPS / (time.perf_counter() - start)


def transformers_steps(folder, dtype, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    output = model(prompts, use_cache=True, logits_to_keep=1)
    name = "cache" if "cache" in output else "past_key_values"  # by version
    return lambda tokens: model(tokens, use_cache=True, **{name: output[name]}).logits


def our_steps(folder, prompts):
    config = ShardConfig(
        str(folder), dtype=default_dtype(), max_batch_size=BATCH, max_total_tokens=2 * PROMPT
    )
    backend, positions = BySlot(load_backend(config)), itertools.count(PROMPT)
    backend.forward([ForwardSpan(slot, 0, prompt) for slot, prompt in enumerate(prompts.tolist())])

    def step(tokens):
        at = next(positions)
        return backend.forward(
            [ForwardSpan(slot, at, each, 1, True) for slot, each in enumerate(tokens.tolist())]
        )

    return step


@torch.inference_mode()
def race(name, folder):
    config = transformers.AutoConfig.for_model(**MODELS[name])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    prompts = torch.randint(config.vocab_size, (BATCH, PROMPT))
    steps = {"ours": our_steps(folder, prompts)}
    steps |= {dtype: transformers_steps(folder, dtype, prompts) for dtype in ("bfloat16", "float32")}
    # First calls are slow.
    _, *rounds = ([rate(step, config.vocab_size, n) for step in steps.values()] for n in range(1 + ROUNDS))
    rates = (f"{label} {median(each):.1f}" for label, *each in zip(steps, *rounds, strict=True))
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
