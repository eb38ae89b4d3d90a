"""Turns a model's graphs into NEFFs. Needs no device.

This takes the place of the library's `compile`, which reports no progress and cannot say why a worker died.
"""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from shard.backends.neuron.compile_workers import Compile, compile_all, write_neffs
from shard.backends.neuron.failures import explained
from shard.backends.neuron.library.model import LibraryModel, library_module, open_model
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig


class Kernel(Protocol):
    """The library's handle on one graph."""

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
    write_neffs(_compile_calls(graphs), out_dir, workers, progress)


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
        neffs = dict(compile_all(_compile_calls(dict(kernels)), workers=1))
        for name, kernel in kernels:
            kernel.neff_bytes = neffs[name]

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


def _compile_calls(graphs: dict[str, Kernel]) -> dict[str, Compile]:
    return {name: partial(kernel.compile, kernel.num_exec_repetition) for name, kernel in graphs.items()}
