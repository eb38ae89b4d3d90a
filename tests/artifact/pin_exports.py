"""`python -m tests.artifact.pin_exports COMMIT [NAME ...]`: export tiny models with that commit's own code.

They go to exports/COMMIT, and are never edited afterwards. The library engine's need transformers-neuronx.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from launcher.plan.graphs import is_outdated
from shard.artifact.manifest import MANIFEST, Manifest
from tests.answering.models import write_encoder
from tests.support.models import write_featured_model, write_tiny_model
from tests.support.neuron import edited_copy
from tests.support.servers import NEURON_SHARD, ROOT, clean_environment
from tests.vectors.models import write_pinned_embedder, write_pinned_ranker

EXPORTS = Path(__file__).with_name("exports")

OUTDATED = [
    f"{commit}/native-{family}"
    for commit in ("807a4c4", "1b0e552")
    for family in ("llama", "gemma2", "mixtral")
]

_NARROW = {"hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.4}
_LLAMA = partial(write_tiny_model, family="llama", **_NARROW)
_DECODER = "--dtype float32 --max-batch-size 2"


def _write_ternary_mixtral(folder):
    """int8 holds these weights exactly, so transformers is the oracle for the quantised graphs too."""

    def make_ternary(weights):
        for name, weight in weights.items():
            if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
                weights[name] = 0.375 * weight.sign() * (weight.abs() > 0.2)

    plain = write_tiny_model(folder.with_name("plain"), "mixtral", **_NARROW, num_local_experts=3)
    edited_copy(plain, folder, None, make_ternary)


# name -> how its model is written, and the flags of its export
RECIPES = {
    "library-llama": (_LLAMA, f"{_DECODER} --num-cores 2 --max-total-tokens 160"),
    "library-gpt2": (
        partial(write_tiny_model, family="gpt2", n_embd=16, initializer_range=0.4),
        f"{_DECODER} --max-total-tokens 64 --enable-prefill-logprobs",
    ),
    "native-llama": (_LLAMA, f"{_DECODER} --neuron-engine native --max-total-tokens 160"),
    "native-gemma2": (
        partial(write_tiny_model, family="gemma2", **_NARROW, head_dim=8),
        f"{_DECODER} --num-cores 2 --max-total-tokens 64 --speculate 2 --max-loras 1 --max-lora-rank 4 "
        "--max-batch-total-tokens 96 --block-size 8",
    ),
    "native-mixtral": (
        _write_ternary_mixtral,
        f"{_DECODER} --neuron-engine native --num-cores 2 --max-total-tokens 64 --quantize int8",
    ),
    "native-qwen3_next": (
        partial(write_featured_model, name="qwen3_next", **_NARROW, num_experts=8, num_experts_per_tok=1),
        f"{_DECODER} --num-cores 2 --max-total-tokens 64 --speculate 1 --block-size 8 --few-graphs",
    ),
    "encoder-bert": (partial(write_encoder, family="bert"), "--max-batch-size 2"),
    "embedder-bert": (write_pinned_embedder, "--max-batch-size 2"),
    "ranker-gemma2": (write_pinned_ranker, "--max-batch-size 2 --dtype float32"),
}


def native_exports(family="*"):
    """The names of those whose graphs this release loads. Earlier ones are compiled anew."""
    paths = sorted(EXPORTS.glob(f"*/native-{family}/{MANIFEST}"))
    return [str(path.parent.relative_to(EXPORTS)) for path in paths if not is_outdated(Manifest.read(path))]


def pin(commit, names):
    with tempfile.TemporaryDirectory() as scratch:
        code = subprocess.check_output(["git", "archive", commit, "shard", "launcher"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", scratch], input=code, check=True)
        env = clean_environment(PYTHONPATH=scratch, NEURON_SHARD_CACHE=f"{scratch}/cache")
        for name in names:
            write, flags = RECIPES[name]
            write(Path(scratch, name))
            # The model goes by a relative path, since the manifest records it.
            command = [*NEURON_SHARD, "export", "--model-id", name, "--emulate", *flags.split()]
            subprocess.run([*command, "--output", EXPORTS / commit / name], cwd=scratch, env=env, check=True)


if __name__ == "__main__":
    pin(sys.argv[1], sys.argv[2:] or RECIPES)
