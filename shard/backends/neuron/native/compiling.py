"""Turns a config into NEFFs and their record. Needs neither a device nor the weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from loguru import logger

from shard.backends.neuron.compile_workers import Job, write_neffs
from shard.backends.neuron.failures import explained
from shard.backends.neuron.native.bindings import bindings
from shard.backends.neuron.native.encoder_graph import write_encoder
from shard.backends.neuron.native.graph import Traced, trace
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
from shard.backends.neuron.native.sdk.opening import open_compiler
from shard.backends.neuron.native.shapes import (
    LISTED,
    OF_THE_SHORTLIST,
    Shape,
    by_need,
    plan_encoder_shapes,
    plan_shapes,
)
from shard.backends.neuron.native.writers import written
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.files import sha256

_SPARED_BY = dict.fromkeys(OF_THE_SHORTLIST, "--no-shortlist")


def compile_graphs(
    config: ShardConfig,
    spec: ModelSpec,
    out_dir: str | Path,
    workers: int,
    progress: Callable[[int, int], None],
) -> None:
    """Write every NEFF into `out_dir`, calling `progress(done, total)` at the start and after each."""
    compile_layout(checked_layout(spec, config), Path(out_dir), workers, progress)


def trace_graphs(layout: Layout) -> dict[Shape, Traced]:
    """The largest trunks come first, so that a compiler which cannot manage them says so soon."""
    if layout.model.is_encoder:
        shapes = plan_encoder_shapes(layout.config)
        return {
            shape: trace("encoder", partial(write_encoder, layout=layout, shape=shape)) for shape in shapes
        }
    return {shape: written(layout, shape).finish(shape.kind) for shape in by_need(plan_shapes(layout))}


def compile_layout(layout: Layout, folder: Path, workers: int, progress: Callable[[int, int], None]) -> None:
    """The record is written last, so a folder that has one is complete."""
    compiler = open_compiler(layout.config)
    with explained(layout.config, ENGINE):
        traced = trace_graphs(layout)
    (folder / (ENCODER_FORMAT if layout.model.is_encoder else GRAPHS_FORMAT).file).unlink(missing_ok=True)
    jobs = {
        neff_file(shape): Job(shape.name, partial(compiler, graph.module), _SPARED_BY.get(shape.kind))
        for shape, graph in traced.items()
    }
    failures = write_neffs(jobs, folder, workers, progress, is_timed=not layout.config.emulate)
    if failures:
        logger.warning(f"{failures[0].cause}. The shortlist head is left out, and the plain head will serve")
        for shape in [shape for shape in traced if shape.kind in OF_THE_SHORTLIST]:
            (folder / neff_file(shape)).unlink(missing_ok=True)
            del traced[shape]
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
        pool_tokens=layout.pool.tokens,
        drafts=layout.config.speculate,
        listed=LISTED,
        graphs=graphs,
        shortlist_failure=failures[0].cause if failures else None,
    ).write(folder)
