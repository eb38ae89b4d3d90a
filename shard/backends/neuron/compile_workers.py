"""Runs the compiler on each graph in a process of its own, and says why one died. Needs no device."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from shard.artifact.integrity import COMPILE_SECONDS
from shard.backends.neuron.compiler_failures import (
    HostExhausted,
    compiler_failed,
    compiler_words,
    ending_words,
)
from shard.backends.neuron.runtime import compile_scratch, compile_within
from shard.system.files import write_json
from shard.types import SetupError


class Job(NamedTuple):
    graph: str  # its name in messages
    compile: Callable[[], bytes]  # returns its NEFF
    spared_by: str | None = None  # the flag that leaves an optional graph out


class Outcome(NamedTuple):
    neff: bytes
    seconds: float
    failure: SetupError | None = None  # only of an optional graph, which then has no NEFF


def write_neffs(
    jobs: Mapping[str, Job], folder: Path, workers: int, progress: Callable[[int, int], None], is_timed: bool
) -> list[SetupError]:
    """Write each NEFF under its key, calling `progress(done, total)` at the start and after each.

    Returns the failures of optional graphs.
    """
    folder.mkdir(parents=True, exist_ok=True)
    progress(0, len(jobs))
    failures, seconds = [], {}
    with closing(compile_all(jobs, workers)) as compiled:
        for done, (name, outcome) in enumerate(compiled, 1):
            seconds[jobs[name].graph] = round(outcome.seconds, 1)
            if outcome.failure:
                failures.append(outcome.failure)
            else:
                partial = folder / f"{name}.partial"
                partial.write_bytes(outcome.neff)
                partial.replace(folder / name)
            progress(done, len(jobs))
    if is_timed:
        write_json(folder / COMPILE_SECONDS, seconds)
    return failures


def compile_all(jobs: Mapping[str, Job], workers: int) -> Generator[tuple[str, Outcome], None, None]:
    """In the order given, and each as it becomes ready. Closing the generator ends the workers."""
    waiting = list(jobs)
    running: dict[Connection, tuple[str, BaseProcess, float]] = {}
    workers = max(1, min(workers, len(jobs)))
    logger.info(f"Compiling {len(jobs)} graphs, {workers} at a time")
    scratch = compile_scratch()
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                name = waiting.pop(0)
                answer, worker = _start_worker(jobs[name], scratch.name)
                running[answer] = name, worker, time.monotonic()
            ready = wait(list(running))
            for answer in [answer for answer in running if answer in ready]:
                name, worker, started = running.pop(answer)
                neff, seconds = _collect(answer, worker), time.monotonic() - started
                if isinstance(neff, bytes):
                    yield name, Outcome(neff, seconds)
                    continue
                failure, spared_by = compiler_failed(jobs[name].graph, neff, workers), jobs[name].spared_by
                if not spared_by:
                    raise failure
                # Going on would keep the graph out of the cache for good.
                if isinstance(failure, HostExhausted):
                    raise SetupError(failure.cause, f"{failure.fix} {spared_by} does without this graph.")
                yield name, Outcome(b"", seconds, failure)
    finally:
        for answer, (_, worker, _) in running.items():
            assert worker.pid
            _kill_with_descendants(worker.pid)
            worker.join()
            answer.close()
        scratch.cleanup()


def _start_worker(job: Job, scratch: str) -> tuple[Connection, BaseProcess]:
    answer, sender = multiprocessing.Pipe(duplex=False)

    def work() -> None:
        answer.close()  # so that sending fails, and does not block, if the parent has gone
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            compile_within(scratch)
            sender.send(job.compile() or "it returned an empty NEFF")
        except Exception as error:
            sender.send(compiler_words(error))

    # Forked, as the library's workers are: they inherit the imported SDK.
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    sender.close()
    return answer, worker


def _collect(answer: Connection, worker: BaseProcess) -> bytes | str:
    """A NEFF, or the words of a failure."""
    try:
        with answer:
            outcome = answer.recv()
    except (EOFError, OSError):
        outcome = None
    worker.join()
    return ending_words(worker.exitcode or 0) if outcome is None else outcome


def _kill_with_descendants(pid: int) -> None:
    """A compiler that outlived its worker would go on writing. Their process group is also ours."""
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)  # so that it starts no more
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                for child in listing.read_text().split():
                    _kill_with_descendants(int(child))
        os.kill(pid, signal.SIGKILL)
