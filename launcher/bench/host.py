"""What the host adds to a decode step, through the real engine, Neuron adapter and gRPC."""

import itertools
import json
import os
import statistics
import string
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from launcher.batcher import Batcher, Method
from launcher.bench.load import run_level
from launcher.bench.targets import ShardTarget
from launcher.bench.workload import WORDS, Workload
from launcher.process.children import Child, python_module
from launcher.process.supervisor import without_secrets
from shard.backends.costs import Costs
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import plan_shapes
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.sockets import is_listening
from shard.types import Step
from shard.wire.client import ShardClient

SIMULATED_CORES = 8
_SETTLING_STEPS = 4
SPARE_TOKENS = _SETTLING_STEPS + 8  # requests do not all join in one step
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


@dataclass(frozen=True)
class HostCost:
    batch_size: int
    sampling: str
    lookahead: bool
    steps: int
    step_ms: float  # the mean, from one reply to the next
    host_ms: float  # the part of it in which the device waits for the host
    engine_ms: float  # sampling and text, part of which lookahead hides
    device_busy: float


@contextmanager
def simulated_engine(config: ShardConfig, step_seconds: float) -> Iterator[tuple[ShardConfig, float]]:
    """Serves the config's Neuron engine. Also yields the least time that its device takes for a full step.

    The native engine runs a head after each step, and the cheaper of its two is counted. A dearer head and
    any rows that are fetched count against the host.
    """
    if config.neuron_engine == "library":
        with stand_in_shard(config, step_seconds) as serving:
            yield serving, step_seconds
        return
    costs, config = Costs(step=step_seconds), replace(config, dtype="bfloat16", num_cores=SIMULATED_CORES)
    layout = Layout(ModelSpec.read(config.model_dir).outline, config)
    heads = (shape for shape in plan_shapes(layout) if shape.kind in ("head", "shortlist"))
    head_seconds = min(costs.of(layout, shape) for shape in heads if shape.rows == config.max_batch_size)
    with simulated_native_shard(config, costs) as serving:
        yield serving, step_seconds + head_seconds


def measure_host(
    config: ShardConfig, step_seconds: float, prompt_tokens: int, sampling: str, steps: int
) -> HostCost:
    """Times the steps in which every slot of a running stand-in decodes."""
    size = config.max_batch_size
    full_steps: list[tuple[float, int]] = []

    def note(method: Method, step: Step | None, _: float) -> None:
        if method == "decode" and step and len(step.generations) == size:
            full_steps.append((time.perf_counter(), step.decode_ns))

    # Clients start one by one, so the first may take a step for each of the others before all have joined.
    workload = Workload(prompt_tokens, steps + SPARE_TOKENS + size, sampling)
    with ShardClient(config.socket_path) as client, Batcher(client, client.limits(), on_step=note) as batcher:
        run_level(ShardTarget(batcher, {}), workload, size, rounds=1)
    ends, engine_ns = zip(*full_steps[_SETTLING_STEPS:][: steps + 1], strict=True)
    period = (ends[-1] - ends[0]) / (len(ends) - 1)
    return HostCost(
        batch_size=size,
        sampling=sampling,
        lookahead=config.lookahead,
        steps=len(ends) - 1,
        step_ms=1000 * period,
        host_ms=1000 * (period - step_seconds),
        engine_ms=statistics.mean(engine_ns) / 1e6,
        device_busy=step_seconds / period,
    )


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
    """A real shard process: the library engine over a simulated device, for a model from `write_model`."""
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
