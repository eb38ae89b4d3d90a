"""Turns a model's graphs into NEFFs. Needs no device.

This takes the place of the library's `compile`, which reports no progress and cannot say why a worker died.
"""

import gc
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Generator
from contextlib import closing
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Protocol

from loguru import logger

from shard.backends.neuron.library.failures import (
    SDK_CACHE,
    compiler_died,
    compiler_failed,
    compiler_words,
    explained,
)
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
    folder = Path(out_dir)
    folder.mkdir(parents=True, exist_ok=True)
    progress(0, len(graphs))
    with closing(_compile_all(graphs, workers)) as compiled:
        for done, (name, neff) in enumerate(compiled, 1):
            partial = folder / f"{name}.partial"
            partial.write_bytes(neff)
            partial.replace(folder / name)
            progress(done, len(graphs))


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
        neffs = dict(_compile_all(dict(kernels), workers=1))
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


def _compile_all(graphs: dict[str, Kernel], workers: int) -> Generator[tuple[str, bytes], None, None]:
    waiting = list(graphs)
    running: dict[Connection, tuple[str, BaseProcess]] = {}
    workers = max(1, min(workers, len(graphs)))
    logger.info(f"Compiling {len(graphs)} graphs, {workers} at a time")
    scratch = tempfile.TemporaryDirectory(prefix="neuron-shard-compile-", ignore_cleanup_errors=True)
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                name = waiting.pop()
                answer, worker = _start_worker(graphs[name], scratch.name)
                running[answer] = name, worker
            ready = wait(list(running))
            for answer in [answer for answer in running if answer in ready]:
                name, worker = running.pop(answer)
                yield name, _collect(answer, worker, workers)
    finally:
        for answer, (_, worker) in running.items():
            worker.kill()
            worker.join()
            answer.close()
        scratch.cleanup()


def _start_worker(kernel: Kernel, scratch: str) -> tuple[Connection, BaseProcess]:
    answer, sender = multiprocessing.Pipe(duplex=False)

    def work() -> None:
        answer.close()  # so that sending fails, and does not block, if the parent has gone
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            _move_into(scratch)
            sender.send(kernel.compile(kernel.num_exec_repetition) or "it returned an empty NEFF")
        except Exception as error:
            sender.send(compiler_words(error))

    # Forked, as the library's workers are: they inherit the imported SDK.
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    sender.close()
    return answer, worker


def _move_into(scratch: str) -> None:
    """neuronx-cc writes to its working folder, and the SDK's shared cache keeps failures and stale locks."""
    cache = os.environ.get(SDK_CACHE) or os.path.join(scratch, "cache")
    os.environ[SDK_CACHE] = cache if "://" in cache else os.path.abspath(cache)
    os.chdir(tempfile.mkdtemp(dir=scratch))


def _collect(answer: Connection, worker: BaseProcess, workers: int) -> bytes:
    try:
        with answer:
            outcome = answer.recv()
    except (EOFError, OSError):
        outcome = None
    worker.join()
    if outcome is None:
        raise compiler_died(worker.exitcode or 0, workers)
    if isinstance(outcome, str):
        raise compiler_failed(outcome, workers)
    return outcome
