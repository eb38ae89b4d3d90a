"""A bound on the memory that all open requests hold together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from launcher.front.core.errors import ApiError

_LARGE_BYTES = 131_072

Reserve = Callable[[int], None]
"""Counts this many more bytes against one request until its end, or refuses the request."""


class MemoryBudget:
    """Large requests share `size` bytes. As much again is kept for small ones, so that they still get in."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._held = 0

    @contextmanager
    def share(self) -> Iterator[Reserve]:
        own = 0

        def reserve(more: int) -> None:
            nonlocal own
            # Only the others' bytes count, so that any one request fits an idle server.
            if self._held - own > (self._size if own + more > _LARGE_BYTES else 2 * self._size):
                raise ApiError(429, "overloaded", "Model is overloaded: too many large requests are open")
            own += more
            self._held += more

        try:
            yield reserve
        finally:
            self._held -= own
