"""Compiling kernels, and running a list of calls to them on torch's own OpenMP threads.

Threads of our own would compete for the cores with torch's, which spin for a while after each operation.
"""

import contextlib
import ctypes
import functools
import mmap
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
import torch
from llvmlite import ir
from numpy.typing import NDArray
from torch import Tensor

from shard.backends.cpu.kernels.language import I32, I64, POINTER, Int, Kernel, Variable, call

# A row of a table is one call: the kernel's address, its phase, and its arguments. The first two arguments
# of every kernel are the first of the batch's rows that it works on, and their count.
_PHASE, FIRST_ROW, ROW_COUNT, _WIDTH = 1, 2, 3, 16
Table = NDArray[np.int64]
_ARENA_BYTES = 64 << 20
LINE_BYTES = 64  # of the processor's caches


class Call(NamedTuple):
    """Kernels check nothing. Tensors must be laid out as the kernel says, and outlive the call."""

    kernel: int
    arguments: Sequence[Tensor | int | None]  # those after the rows


def table_of(phases: Sequence[Sequence[Call]]) -> Table:
    """The calls of one phase may overlap, and the threads wait for each other before the next."""
    rows = []
    for phase, calls in enumerate(phases):
        for kernel, arguments in calls:
            values = [x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in arguments]
            rows.append([kernel, phase, 0, 0, *values, *[0] * (_WIDTH - ROW_COUNT - 1 - len(values))])
    return np.array(rows, np.int64)


def run(table: Table) -> None:
    header = (ctypes.c_int64 * 2)(table.ctypes.data, len(table))
    _openmp().GOMP_parallel(compiled(_run_table), header, torch.get_num_threads(), 0)


def compiled(write: Callable[..., None], *settings: Hashable) -> int:
    """The address of the kernel that `write(kernel, *settings)` writes."""
    return _compile(write, *settings)[0]


@functools.cache  # which also keeps the engine, the owner of the machine code, alive
def _compile(write: Callable[..., None], *settings: Hashable) -> tuple[int, Any]:
    _openmp()
    module, machine = optimised(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), write, *settings
    )
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    release_library("libllvmlite")
    return address, engine


def optimised(
    processor: str, features: str, write: Callable[..., None], *settings: Hashable
) -> tuple[Any, Any]:
    """A kernel's module, and the machine that turns it into instructions for that processor."""
    source = ir.Module()
    kernel = Kernel(source)
    write(kernel, *settings)
    kernel.code.ret_void()

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(processor, features, jit=True)
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(source))
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module, machine


def can_compile(feature: str) -> bool:
    """LLVM ends the process if it is asked for an instruction that it does not find in this processor."""
    return bool(llvm.get_host_cpu_features().get(feature))


@functools.cache
def _openmp() -> ctypes.CDLL:
    """A symbol is also looked for in a library's dependencies, so this finds the runtime that torch uses."""
    library = ctypes.CDLL(torch._C.__file__)
    library.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    library.GOMP_parallel.restype = None
    for name in ("GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"):
        llvm.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    return library


def _run_table(k: Kernel) -> None:
    """Every thread runs this. OpenMP passes only the arguments, so it asks for the thread's number."""
    code = k.code
    table, count = k.array(torch.int64), k.integer()
    thread, threads = (
        Int(code, code.zext(call(code, name, I32, []), I64))
        for name in ("omp_get_thread_num", "omp_get_num_threads")
    )
    signature = ir.FunctionType(ir.VoidType(), [POINTER, I64, I64]).as_pointer()
    phase = Variable((table + _PHASE).integer())
    with k.loop(0, count) as index:
        row = table + index * _WIDTH
        with k.when((row + _PHASE).integer().compare("!=", phase.get())):
            call(code, "GOMP_barrier", ir.VoidType(), [])
        phase.set((row + _PHASE).integer())
        share = (thread + index) % threads  # so that calls too small to divide fall to different threads
        kernel = code.inttoptr(row.integer().value, signature)
        code.call(kernel, [(row + FIRST_ROW).pointer, share.value, threads.value])


class Arena:
    """Weights side by side in huge pages, where Linux grants them, since a step reads every page once.

    A page takes memory once it is written, and a mapping is freed with the last of its tensors.
    """

    def __init__(self) -> None:
        self.end_mapping()

    def end_mapping(self) -> None:
        """What was taken so far can then be freed apart from what is taken next."""
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if size > len(self._free):
            mapping = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # Linux can be built without huge pages
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(mapping, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % LINE_BYTES :]
        return taken.view(dtype)


def release_library(name: str) -> None:
    """Unmap the pages of a shared library's code and constants, which return from its file when needed.

    Compiling touches 90 MB of LLVM, which is not used again.
    """
    for start, end in _unwritten_mappings(name):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@functools.cache  # reading them takes as long as compiling a small kernel
def _unwritten_mappings(name: str) -> list[tuple[int, int]]:
    """Those of a library that are read-only and have no page of their own."""
    mappings = re.finditer(
        rf"^(\w+)-(\w+) r-.p .*/{name}[^/\n]*\n(?:[A-Z].*\n)*?Anonymous: +(\d+) kB",
        Path("/proc/self/smaps").read_text(errors="replace"),
        re.MULTILINE,
    )
    return [(int(each[1], 16), int(each[2], 16)) for each in mappings if each[3] == "0"]
