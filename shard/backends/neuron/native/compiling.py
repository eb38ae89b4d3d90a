"""Turns a config into NEFFs and their record. Needs neither a device nor the weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from shard import emulator
from shard.backends.neuron.compile_workers import write_neffs
from shard.backends.neuron.failures import broken_import, explained
from shard.backends.neuron.native import sdk
from shard.backends.neuron.native.bindings import bindings
from shard.backends.neuron.native.cache import write_clear, write_copy
from shard.backends.neuron.native.encoder import write_encoder
from shard.backends.neuron.native.graph import Traced, trace
from shard.backends.neuron.native.head import write_edit, write_head, write_pick, write_shortlist
from shard.backends.neuron.native.layout import ENCODER_REVISION, REVISION, Layout
from shard.backends.neuron.native.profile import ENGINE, checked_layout
from shard.backends.neuron.native.record import (
    ENCODER_FORMAT,
    GRAPHS_FORMAT,
    CompiledGraph,
    EncoderRecord,
    GraphRecord,
    neff_file,
)
from shard.backends.neuron.native.shapes import (
    LISTED,
    TRUNKS,
    Shape,
    plan_encoder_shapes,
    plan_shapes,
    widths,
)
from shard.backends.neuron.native.trunk import write_trunk
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.files import sha256
from shard.types import SetupError

_WRITERS = {
    **dict.fromkeys(TRUNKS, write_trunk),
    "head": write_head,
    "shortlist": write_shortlist,
    "pick": write_pick,
    "edit": write_edit,
    "copy": write_copy,
    "clear": write_clear,
}


def compile_graphs(
    config: ShardConfig,
    spec: ModelSpec,
    out_dir: str | Path,
    workers: int,
    progress: Callable[[int, int], None],
) -> None:
    """Write every NEFF into `out_dir`, calling `progress(done, total)` at the start and after each."""
    layout = checked_layout(spec, config)
    open_sdk(config)
    compile_layout(layout, Path(out_dir), workers, progress)


def open_sdk(config: ShardConfig) -> None:
    """Import the SDK or the emulator, and refuse one that lacks anything that the engine calls."""
    if config.emulate:
        emulator.activate(library=False)
    try:
        missing = sdk.missing_entry_points()
    except Exception as error:  # native libraries fail to load with OSError, RuntimeError and more
        raise broken_import(error, "torch-neuronx") from error
    if missing:
        raise SetupError(
            f"The installed Neuron SDK lacks {', '.join(missing)}, which the native engine calls",
            "install the packages of Neuron SDK 2.25; `neuron-shard doctor` prints the command.",
        )


def trace_graphs(layout: Layout) -> dict[Shape, Traced]:
    if layout.model.is_encoder:
        shapes = plan_encoder_shapes(layout.config)
        return {
            shape: trace("encoder", partial(write_encoder, layout=layout, shape=shape)) for shape in shapes
        }
    return {
        shape: trace(shape.kind, partial(_WRITERS[shape.kind], layout=layout, shape=shape))
        for shape in plan_shapes(layout.config)
    }


def compile_layout(layout: Layout, folder: Path, workers: int, progress: Callable[[int, int], None]) -> None:
    """The record is written last, so a folder that has one is complete."""
    with explained(layout.config, ENGINE):
        traced = trace_graphs(layout)
    (folder / (ENCODER_FORMAT if layout.model.is_encoder else GRAPHS_FORMAT).file).unlink(missing_ok=True)
    jobs = {neff_file(shape): partial(sdk.compile_module, graph.module) for shape, graph in traced.items()}
    write_neffs(jobs, folder, workers, progress)
    graphs = [
        CompiledGraph(shape=shape, sha256=sha256(folder / neff_file(shape)), inputs=inputs, outputs=outputs)
        for shape, (_, inputs, outputs) in traced.items()
    ]
    if layout.model.is_encoder:
        EncoderRecord(encoder_revision=ENCODER_REVISION, graphs=graphs).write(folder)
        return
    GraphRecord(
        layout_revision=REVISION,
        settings=bindings(layout),
        chunk=widths(layout.config)[-1],
        drafts=layout.config.speculate,
        listed=LISTED,
        graphs=graphs,
    ).write(folder)
