"""From a config to a back end that holds its cores."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from loguru import logger

from shard.backends.base import Capabilities
from shard.backends.embeddings import Embeddings
from shard.backends.neuron.failures import explained
from shard.backends.neuron.native.adapters import adapter_weights, fitting_adapters
from shard.backends.neuron.native.backend import Head, NativeBackend
from shard.backends.neuron.native.calls import Calls
from shard.backends.neuron.native.compiling import compile_layout, open_sdk
from shard.backends.neuron.native.device import as_fed, load_device
from shard.backends.neuron.native.encoder import NativeEncoder, encoder_weights
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.profile import ENGINE, checked_layout
from shard.backends.neuron.native.record import EncoderRecord, GraphRecord, check_neffs
from shard.backends.neuron.native.weights import Splitter
from shard.backends.neuron.runtime import compile_scratch, runtime_environment
from shard.checkpoint.reader import Weights
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig


def load_native(config: ShardConfig, spec: ModelSpec, head: Head | None = None) -> NativeBackend:
    """`head` is for tests and benchmarks, and overrides the choice that warm-up makes."""
    layout = checked_layout(spec, config)
    adapters = fitting_adapters(layout)
    with _compiled(layout) as folder, explained(config, ENGINE), runtime_environment(config):
        record = GraphRecord.read(folder)
        record.check_suits(layout)
        check_neffs(record.graphs, folder)
        graphs = [graph for graph in record.graphs if config.speculate or graph.shape.kind != "verify"]
        weights = Splitter(layout)
        device = load_device(
            config, graphs, folder, chain(weights.for_cores(), adapter_weights(layout, adapters))
        )
        # Read last, so that the host never holds it together with the head.
        calls = Calls(layout, device, as_fed(weights.embedding()), record.listed)
    logger.info(f"Loaded {len(graphs)} native graphs; prompts go in chunks of {record.chunk} tokens")
    return NativeBackend(calls, capabilities_of(layout), head)


def load_native_encoder(config: ShardConfig, spec: ModelSpec) -> NativeEncoder:
    layout = checked_layout(spec, config)
    with _compiled(layout) as folder, explained(config, ENGINE), runtime_environment(config):
        record = EncoderRecord.read(folder)
        record.check_suits(layout)
        check_neffs(record.graphs, folder)
        stored = Weights(config.model_dir, layout.model)
        device = load_device(config, record.graphs, folder, encoder_weights(layout, stored))
    return NativeEncoder(layout, device, Embeddings(spec, stored))


def capabilities_of(layout: Layout) -> Capabilities:
    config = layout.config
    names = tuple(name for name, _ in config.lora_adapters)
    shape = Capabilities.of(config, layout.model.vocab_size)
    return replace(shape, appends=True, max_drafts=config.speculate, adapters=names)


@contextmanager
def _compiled(layout: Layout) -> Iterator[Path]:
    """The folder with the NEFFs. If the config names none, they are compiled now and not kept."""
    open_sdk(layout.config)
    if layout.config.compiled_dir:
        yield Path(layout.config.compiled_dir)
        return
    with compile_scratch() as folder:
        compile_layout(layout, Path(folder), 1, _log_progress)
        yield Path(folder)


def _log_progress(done: int, total: int) -> None:
    logger.debug(f"Compiled {done} of {total} graphs")
