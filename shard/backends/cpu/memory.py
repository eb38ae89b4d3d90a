"""Keeping the process's memory close to its weights and cache."""

import ctypes
import os

_KERNELS = 30  # about six sizes of batch


def limit_kernel_caches() -> None:
    """oneDNN compiles a kernel of up to 1 MB for each shape of product, and would keep a thousand.

    It and torch's cache in front of it read these variables when they are first used.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_KERNELS))


def return_freed_memory() -> None:
    """glibc keeps the holes that temporary copies leave between the weights, a third of their size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
