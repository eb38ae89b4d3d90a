"""Turns a model's graphs into NEFFs. Needs no device.

This takes the place of the library's `compile`, which reports no progress and cannot say why a worker died.
"""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

from shard.backends.neuron.compile_workers import Job, compile_all, write_neffs
from shard.backends.neuron.failures import explained
from shard.backends.neuron.library.model import LibraryModel, library_module, open_model
from shard.backends.neuron.runtime import SDK_CACHE
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.types import SetupError


class Kernel(Protocol):
    """The library's handle on one graph."""

    tag: str | None
    hlo_module: object
    neff_bytes: bytes | None
    num_exec_repetition: int

    def compile(self, num_exec_repetition: int) -> bytes: ...


def compile_graphs(
    config: ShardConfig,
    spec: ModelSpec,
    out_dir: str | Path,
    workers: int,
    progress: Callable[[int, int], None],
) -> None:
    """Write every NEFF into `out_dir`, calling `progress(done, total)` at the start and after each."""
    graphs = _build_graphs(config, spec)
    with _naming_the_cache():
        write_neffs(_jobs(graphs), Path(out_dir), workers, progress, is_timed=not config.emulate)


def missing_neffs(config: ShardConfig, spec: ModelSpec) -> list[str]:
    """The NEFFs that these settings need and `config.compiled_dir` lacks. Reads weights; compiles nothing."""
    folder = config.compiled_dir
    return sorted(
        name for name in _build_graphs(config, spec) if not (folder and Path(folder, name).is_file())
    )


def compile_in_place(model: LibraryModel) -> None:
    """Have `to_neuron` compile one graph at a time, the least that it can do with the host's memory."""

    def compile_kernels(parallel_degree: int | None = None) -> None:
        kernels = _kernels(model)
        with _naming_the_cache():
            outcomes = dict(compile_all(_jobs(dict(kernels)), workers=1))
        for name, kernel in kernels:
            kernel.neff_bytes = outcomes[name].neff

    model.compile = compile_kernels


def _kernels(model: LibraryModel) -> list[tuple[str, Kernel]]:
    """Each kernel with the name of its NEFF. Equal graphs share a name."""
    name_of = library_module("base").hash_hlo
    return [(name_of(kernel.hlo_module), kernel) for kernel in model._get_all_kernels()]


def _build_graphs(config: ShardConfig, spec: ModelSpec) -> dict[str, Kernel]:
    with explained(config):
        model = open_model(config, spec)
        model.compile = lambda parallel_degree=None: None
        model.cpu_compile()
        graphs = dict(_kernels(model))
    # The library needs the weights to build the graphs, but the compiler needs their memory.
    del model
    gc.collect()
    return graphs


def _jobs(graphs: dict[str, Kernel]) -> dict[str, Job]:
    return {name: Job(kernel.tag or name, partial(_compile, kernel)) for name, kernel in graphs.items()}


def _compile(kernel: Kernel) -> bytes:
    """In a worker. Left to itself, libneuronxla works under /tmp/$USER, and removes nothing there."""
    compiler = library_module("compiler")
    compiler.neuron_xla_compile = partial(compiler.neuron_xla_compile, work_dir=os.getcwd())
    return kernel.compile(kernel.num_exec_repetition)


@contextmanager
def _naming_the_cache() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        if not (cache := os.environ.get(SDK_CACHE)):
            raise
        more = f"The cache at {cache} remembers failures: empty it, or unset {SDK_CACHE}."
        raise SetupError(error.cause, f"{error.fix} {more}") from error
