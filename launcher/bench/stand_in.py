"""A real shard process over a simulated device, with a made-up tokenizer of any size."""

import itertools
import json
import os
import string
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from launcher.bench.workload import WORDS
from launcher.process.children import Child, python_module
from launcher.process.supervisor import without_secrets
from shard.backends.costs import Costs
from shard.config import ShardConfig
from shard.wire.sockets import is_listening

LEAST_VOCAB_SIZE = 1024
# Llama 3.1 8B's, which decide how much the host feeds to the native engine's graphs.
_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**18,
}
_SPACE = "Ġ"  # as byte-level tokenizers spell it


def write_model(folder: Path, vocab_size: int) -> None:
    """Words on top of bytes, decoded as Llama 3's tokens are. There is no EOS to end a request."""
    made_up = map("".join, itertools.product(string.ascii_lowercase, repeat=5))
    spaced = (_SPACE + word for word in itertools.chain(WORDS, made_up))
    vocab: dict[str, int] = {}
    for token in itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), spaced):
        vocab.setdefault(token, len(vocab))
        if len(vocab) == vocab_size:
            break
    tokenizer = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "vocab_size": vocab_size, **_SIZES})
    )


def stand_in_shard(config: ShardConfig, step_seconds: float) -> AbstractContextManager[ShardConfig]:
    """The library engine. `config.model_dir` comes from `write_model`."""
    return private_shard(
        config, lambda ours: python_module("shard.backends.timed", ours.to_json(), str(step_seconds))
    )


def simulated_native_shard(config: ShardConfig, costs: Costs) -> AbstractContextManager[ShardConfig]:
    return private_shard(
        config, lambda ours: python_module("shard.backends.simulated", ours.to_json(), costs.to_json())
    )


@contextmanager
def private_shard(
    config: ShardConfig, command: Callable[[ShardConfig], list[str]], env: Mapping[str, str] | None = None
) -> Iterator[ShardConfig]:
    """Runs a shard on a socket of its own, and yields the config with that socket."""
    # Not under TMPDIR, which may be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="neuron-shard-", dir="/tmp") as folder:
        config = replace(config, socket_path=f"{folder}/shard-0")
        variables = {**without_secrets(os.environ), "LOG_LEVEL": "WARNING", **(env or {})}
        with Child("shard", command(config), variables) as shard:
            while not is_listening(config.socket_path):
                if not shard.running:
                    raise shard.failure()
                time.sleep(0.05)
            try:
                yield config
            finally:
                if not shard.running:  # the better explanation of a failed call
                    raise shard.failure()
