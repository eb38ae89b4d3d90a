"""A child process that translates each new grammar and tries it out, under limits on time and memory.

llguidance cannot be interrupted, and translating would hold the interpreter that every stream needs.
A process can be stopped, and gives its memory back. What it has compiled is safe for the shard to compile.
"""

import contextlib
import gc
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from shard.grammar.matcher import start
from shard.grammar.widths import Source, Width, Widths
from shard.types import MAX_GRAMMAR_DEPTH

MEMORY_BYTES = 128 << 20
_PATIENCE_SECONDS = 30  # by the clock. The real limit is on CPU time, so that a busy host refuses nothing
_SMALLEST_THREAD_STACK = 2 << 20  # what glibc gives a thread where the stack is unlimited
_TOO_LARGE = f"needs more than {MEMORY_BYTES >> 20} MB of memory, or too deep a stack"

T = TypeVar("T")


class Verdict(NamedTuple):
    grammars: dict[str, Width]  # each with the narrowest width that it serves
    refusal: str = ""


class WorkerError(Exception):
    """The worker failed for a reason that is not the grammar's."""


class OverLimitError(Exception):
    """The job was stopped. The message says what it took, with no subject."""


class Worker:
    """Starts its process when one is needed. For one caller at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._stop: Callable[[], object] = lambda: None

    def translate(self, source: Source, widths: Sequence[Width], seconds: float) -> Verdict:
        try:
            return self.run(partial(judge, source, widths), seconds)
        except OverLimitError as error:
            return Verdict({}, f"compiling it {error}; simplify it")

    def run(self, job: Callable[[], T], seconds: float) -> T:
        """The job is pickled, and must raise nothing."""
        process = self._process if self._process and self._process.poll() is None else self._start()
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump((job, seconds), process.stdin)
            process.stdin.flush()
            reply = select.poll()
            reply.register(process.stdout, select.POLLIN)
            if reply.poll(1000 * _PATIENCE_SECONDS):
                return pickle.load(process.stdout)
        self._stop()
        if process.returncode == -signal.SIGPROF:
            raise OverLimitError(f"takes more than {seconds:g} s")
        if process.returncode in (-signal.SIGABRT, -signal.SIGSEGV):
            raise OverLimitError(_TOO_LARGE)
        raise WorkerError(f"the process that compiles grammars ended with status {process.returncode}")

    def _start(self) -> "subprocess.Popen[bytes]":
        self._stop()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a crash would quote the client's text
                cwd="/",
                env={**os.environ, "PYTHONPATH": path, "RUST_BACKTRACE": "0"},
            )
        except OSError as error:
            raise WorkerError(f"the process that compiles grammars did not start: {error}") from error
        self._stop = weakref.finalize(self, _end, self._process)
        return self._process


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


def judge(source: Source, widths: Sequence[Width]) -> Verdict:
    try:
        grammars: dict[str, Width] = {}
        each = Widths(source)
        for width in widths:
            for grammar in each.grammars(width):
                if grammar not in grammars and (error := start(grammar, items=source.step_items).get_error()):
                    return Verdict({}, error)
                grammars.setdefault(grammar, width)
        return Verdict(grammars)
    except RecursionError:
        return Verdict({}, f"it is nested too deeply; the limit is {MAX_GRAMMAR_DEPTH} levels")
    except MemoryError:
        return Verdict({}, f"compiling it {_TOO_LARGE}; simplify it")
    except ValueError as error:
        return Verdict({}, str(error))


def _serve() -> None:
    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stack = _SMALLEST_THREAD_STACK if stack == resource.RLIM_INFINITY else stack
    # With half the stack of the shard's threads, what does not overflow here will not there.
    limits = {resource.RLIMIT_STACK: stack // 2, resource.RLIMIT_DATA: MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for name, limit in limits.items():
        resource.setrlimit(name, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, wherever it is
    gc.disable()  # collecting between grammars is enough, and leaves their time to them
    with contextlib.suppress(EOFError):
        while True:
            job, seconds = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            outcome = job()
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(outcome, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            gc.collect(0)


if __name__ == "__main__":
    _serve()
