"""Gives the host back what this process has freed."""

import ctypes


def return_freed_memory() -> None:
    """glibc keeps the holes that temporary copies leave between the objects that stay."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
