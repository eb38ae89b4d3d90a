"""From a config to a back end that holds its cores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

from loguru import logger

from shard.backends.base import Capabilities
from shard.backends.embeddings import Embeddings
from shard.backends.neuron.failures import explained
from shard.backends.neuron.native.adapters import Bands, adapter_weights, fitting_adapters
from shard.backends.neuron.native.backend import Head, NativeBackend
from shard.backends.neuron.native.calls import Calls
from shard.backends.neuron.native.compiling import compile_layout
from shard.backends.neuron.native.device import as_fed
from shard.backends.neuron.native.encoder import NativeEncoder, encoder_weights
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.profile import ENGINE, checked_layout
from shard.backends.neuron.native.record import EncoderRecord, GraphRecord, check_neffs
from shard.backends.neuron.native.residents import Residents
from shard.backends.neuron.native.sdk.opening import find_runtime
from shard.backends.neuron.native.sdk.seam import Runtime
from shard.backends.neuron.native.shapes import OF_THE_SHORTLIST, is_wanted, plan_shapes
from shard.backends.neuron.native.weights import Splitter
from shard.backends.neuron.runtime import choose_meeting_point, compile_scratch, runtime_environment
from shard.backends.readout import Pooler
from shard.checkpoint.reader import Weights
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig


def load_native(config: ShardConfig, spec: ModelSpec, head: Head | None = None) -> NativeBackend:
    """`head` is for tests and benchmarks, and overrides the choice that warm-up makes."""
    layout = checked_layout(spec, config)
    adapters, capabilities = fitting_adapters(layout), capabilities_of(layout)
    start_runtime = _runtime(config)
    with _compiled(layout) as folder, explained(config, ENGINE), runtime_environment(config):
        record = GraphRecord.read(folder)
        record.check_suits(layout)
        check_neffs(record.graphs, folder)
        # The graphs are fed as they were compiled, also where less of them is used.
        layout = Layout(
            layout.model, replace(config, speculate=record.drafts, max_batch_total_tokens=record.pool_tokens)
        )
        graphs = [graph for graph in record.graphs if is_wanted(graph.shape, layout)]
        weights, residents = Splitter(layout), Residents(start_runtime(), config, folder, graphs)
        residents.upload(chain(weights.for_cores(), adapter_weights(layout, adapters)))
        device = residents.load_what_fits()
        # Read last, so that the host never holds it together with the head.
        calls = Calls(
            layout, device, {name: as_fed(table) for name, table in weights.tables().items()}, record.listed
        )
    if record.shortlist_failure and config.shortlist:
        logger.warning(f"The plain head serves. {record.shortlist_failure}")
        listing = (shape for shape in plan_shapes(layout) if shape.kind in OF_THE_SHORTLIST)
        device.absent |= dict.fromkeys(listing, record.shortlist_failure)
    logger.info(f"Loaded {len(device.shapes)} native graphs through {residents.runtime.name}")
    return NativeBackend(calls, capabilities, head, Bands(layout, residents) if config.max_loras else None)


def load_native_encoder(config: ShardConfig, spec: ModelSpec) -> NativeEncoder:
    layout, start_runtime = checked_layout(spec, config), _runtime(config)
    with _compiled(layout) as folder, explained(config, ENGINE), runtime_environment(config):
        record = EncoderRecord.read(folder)
        record.check_suits(layout)
        check_neffs(record.graphs, folder)
        stored = Weights(config.model_dir, layout.model)
        residents = Residents(start_runtime(), config, folder, record.graphs)
        residents.upload(encoder_weights(layout, stored))
        device = residents.load_all()
    pooler = Pooler(config.model_dir, spec, stored) if spec.task.pools else None
    return NativeEncoder(layout, device, Embeddings(spec, stored), pooler)


def capabilities_of(layout: Layout) -> Capabilities:
    return replace(
        Capabilities.of(layout.config, layout.model.vocab_size),
        appends=True,
        max_drafts=layout.config.speculate,
        adapters=tuple(name for name, _ in layout.config.lora_adapters),
        adapter_room=layout.config.max_loras,
        pool=layout.pool,
    )


def _runtime(config: ShardConfig) -> Callable[[], Runtime]:
    choose_meeting_point(config)
    return find_runtime(config)


@contextmanager
def _compiled(layout: Layout) -> Iterator[Path]:
    """The folder with the NEFFs. If the config names none, they are compiled now and not kept."""
    if layout.config.compiled_dir:
        yield Path(layout.config.compiled_dir)
        return
    with compile_scratch() as folder:
        compile_layout(layout, Path(folder), 1, _log_progress)
        yield Path(folder)


def _log_progress(done: int, total: int) -> None:
    logger.debug(f"Compiled {done} of {total} graphs")
