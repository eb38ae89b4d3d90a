"""From a config to a back end that holds its cores."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from loguru import logger

from shard.backends.base import Capabilities
from shard.backends.neuron.failures import explained
from shard.backends.neuron.native.adapters import adapter_weights, fitting_adapters
from shard.backends.neuron.native.backend import Head, NativeBackend
from shard.backends.neuron.native.calls import Calls
from shard.backends.neuron.native.compiling import compile_layout, open_sdk
from shard.backends.neuron.native.device import as_fed, load_device
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.profile import ENGINE, checked_layout
from shard.backends.neuron.native.record import GraphRecord, check_neffs
from shard.backends.neuron.native.weights import Weights
from shard.backends.neuron.runtime import compile_scratch, runtime_environment
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.lora import LoraAdapter


def load_native(config: ShardConfig, spec: ModelSpec, head: Head | None = None) -> NativeBackend:
    """`head` is for tests and benchmarks, and overrides the choice that warm-up makes."""
    layout = checked_layout(spec, config)
    adapters = fitting_adapters(layout)
    open_sdk(config)
    if config.compiled_dir:
        return _load(layout, Path(config.compiled_dir), adapters, head)
    with compile_scratch() as folder:
        compile_layout(layout, Path(folder), 1, _log_progress)
        return _load(layout, Path(folder), adapters, head)


def _log_progress(done: int, total: int) -> None:
    logger.debug(f"Compiled {done} of {total} graphs")


def _load(layout: Layout, folder: Path, adapters: Sequence[LoraAdapter], head: Head | None) -> NativeBackend:
    config = layout.config
    record = GraphRecord.read(folder)
    record.check_suits(layout)
    check_neffs(record.graphs, folder)
    graphs = [graph for graph in record.graphs if config.speculate or graph.shape.kind != "verify"]
    with explained(config, ENGINE), runtime_environment(config):
        weights = Weights(layout)
        device = load_device(
            config, graphs, folder, chain(weights.for_cores(), adapter_weights(layout, adapters))
        )
        # Read last, so that the host never holds it together with the head.
        calls = Calls(layout, device, as_fed(weights.embedding()), record.listed)
    logger.info(f"Loaded {len(graphs)} native graphs; prompts go in chunks of {record.chunk} tokens")
    return NativeBackend(
        calls, capabilities_of(layout, "neuron-emulated" if config.emulate else "neuron"), head
    )


def capabilities_of(layout: Layout, device: str) -> Capabilities:
    config = layout.config
    return Capabilities(
        slots=config.max_batch_size,
        max_prompt_tokens=config.max_input_tokens,
        slot_length=config.max_total_tokens,
        vocab_size=layout.model.vocab_size,
        dtype=config.dtype,
        device=device,
        prompt_logits=True,
        appends=True,
        max_drafts=config.speculate,
        adapters=tuple(name for name, _ in config.lora_adapters),
    )
