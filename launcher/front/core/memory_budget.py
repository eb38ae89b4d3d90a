"""A bound on the memory that all open requests hold together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from launcher.front.core.errors import ApiError

_LARGE_BYTES = 131_072

Reserve = Callable[[int], None]
"""Counts this many more bytes against one request until its end, or refuses the request."""


class MemoryBudget:
    """Large requests share `size` bytes. Small ones have as much again, so that they still get in.

    One large request is not counted, so that any fits an idle server: the one that asks or, with
    `beside_largest`, the largest, which then cannot keep the others out.
    """

    def __init__(self, size: int, beside_largest: bool = False) -> None:
        self._size = size
        self._beside_largest = beside_largest
        self._shares: dict[Reserve, int] = {}
        self._held = {False: 0, True: 0}  # by whether they are large

    @contextmanager
    def share(self) -> Iterator[Reserve]:
        own = 0

        def reserve(more: int) -> None:
            nonlocal own
            was_large, is_large = own > _LARGE_BYTES, own + more > _LARGE_BYTES
            counted = self._held[is_large] - own * (was_large == is_large)
            if is_large and self._beside_largest:
                counted -= max(max(self._shares.values(), default=0) - (own + more), 0)
            if counted > self._size:
                raise ApiError(429, "overloaded", "Model is overloaded: too many large requests are open")
            self._held[was_large] -= own
            self._shares[reserve] = own = own + more
            self._held[is_large] += own

        try:
            yield reserve
        finally:
            self._held[own > _LARGE_BYTES] -= self._shares.pop(reserve, 0)
