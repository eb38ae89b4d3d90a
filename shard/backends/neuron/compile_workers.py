"""Runs the compiler on each graph in a process of its own, and says why one died. Needs no device."""

import multiprocessing
import signal
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from loguru import logger

from shard.backends.neuron.failures import compiler_died, compiler_failed, compiler_words
from shard.backends.neuron.runtime import compile_scratch, compile_within

Compile = Callable[[], bytes]  # compiles one graph and returns its NEFF


def write_neffs(
    graphs: Mapping[str, Compile], out_dir: str | Path, workers: int, progress: Callable[[int, int], None]
) -> None:
    """Write each NEFF under its name, calling `progress(done, total)` at the start and after each."""
    folder = Path(out_dir)
    folder.mkdir(parents=True, exist_ok=True)
    progress(0, len(graphs))
    with closing(compile_all(graphs, workers)) as compiled:
        for done, (name, neff) in enumerate(compiled, 1):
            partial = folder / f"{name}.partial"
            partial.write_bytes(neff)
            partial.replace(folder / name)
            progress(done, len(graphs))


def compile_all(graphs: Mapping[str, Compile], workers: int) -> Generator[tuple[str, bytes], None, None]:
    """Each name with its NEFF, as they become ready. Closing the generator ends the workers."""
    waiting = list(graphs)
    running: dict[Connection, tuple[str, BaseProcess]] = {}
    workers = max(1, min(workers, len(graphs)))
    logger.info(f"Compiling {len(graphs)} graphs, {workers} at a time")
    scratch = compile_scratch()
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


def _start_worker(compile_graph: Compile, scratch: str) -> tuple[Connection, BaseProcess]:
    answer, sender = multiprocessing.Pipe(duplex=False)

    def work() -> None:
        answer.close()  # so that sending fails, and does not block, if the parent has gone
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            compile_within(scratch)
            sender.send(compile_graph() or "it returned an empty NEFF")
        except Exception as error:
            sender.send(compiler_words(error))

    # Forked, as the library's workers are: they inherit the imported SDK.
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    sender.close()
    return answer, worker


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
