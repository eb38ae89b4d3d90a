"""The pages of memory that the kernels and their compiler use."""

import contextlib
import ctypes
import mmap
import re
from pathlib import Path

import torch
from torch import Tensor

_ARENA_BYTES = 64 << 20
LINE_BYTES = 64  # of the processor's caches


class Arena:
    """Weights side by side in huge pages, where Linux grants them, since a step reads every page once.

    A page takes memory once it is written, and a mapping is freed with the last of its tensors.
    """

    def __init__(self) -> None:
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

    Compiling touches 90 MB of LLVM, which is not used again. Only mappings with no page of their own count.
    """
    mappings = re.finditer(
        rf"^(\w+)-(\w+) r-.p .*/{name}[^/\n]*\n(?:[A-Z].*\n)*?Anonymous: +(\d+) kB",
        Path("/proc/self/smaps").read_text(errors="replace"),
        re.MULTILINE,
    )
    for mapping in mappings:
        start, end = int(mapping[1], 16), int(mapping[2], 16)
        if mapping[3] == "0":
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
            )
