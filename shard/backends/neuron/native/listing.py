"""The host's side of `paged`: which blocks the spans of one call read, and in which list each goes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from shard.backends.base import ForwardSpan
from shard.backends.pool import Pool

Numbers = NDArray[np.intp]

_NEEDS_SHARED = 1 << 30  # more than the readers of any block


class Tokens:
    """Those of some spans, end to end. A span is *short* if the flat list has seats for all its tokens."""

    def __init__(self, spans: Sequence[ForwardSpan], depth: int) -> None:
        self.counts = np.array([len(span.tokens) for span in spans])
        self.starts = np.array([span.start for span in spans])
        self.firsts = self.counts.cumsum() - self.counts
        self.span = np.arange(len(spans)).repeat(self.counts)  # of each token, from 0
        self.places = np.arange(len(self.span)) - self.firsts[self.span]
        self.positions = self.starts[self.span] + self.places
        self.is_long, self._depth = self.counts > depth, depth

    def __len__(self) -> int:
        return len(self.span)

    def feeds(self) -> dict[str, Numbers]:
        """A seat that is left over repeats its span's last token, so that its weights cannot overflow.

        A long span has no entries, so its seats give nothing, whatever another span's scores are.
        """
        depth, number = self._depth, self.span + 1
        seated = np.zeros((len(self.counts) + 1, depth), np.intp)
        seated[1:] = self.firsts[:, None] + np.minimum(np.arange(depth), self.counts[:, None] - 1)
        seats = number * depth + np.minimum(self.places, depth - 1)
        return {"spans": number, "places": self.places, "seated": seated, "seats": seats}


class Listing:
    """For one group. There is an entry for each block that a span reads."""

    def __init__(self, spans: Sequence[ForwardSpan], tokens: Tokens, pool: Pool, group: int) -> None:
        size, window, self._group = pool.block_size, pool.groups[group].window, group
        firsts = np.maximum(tokens.starts - window + 1, 0) // size if window else 0 * tokens.starts
        lasts = -(-(tokens.starts + tokens.counts) // size)
        counts = lasts - firsts
        bounds = zip(spans, firsts.tolist(), lasts.tolist(), strict=True)
        blocks = np.fromiter(chain.from_iterable([span.tables[group][a:b] for span, a, b in bounds]), np.intp)
        origins = counts.cumsum() - lasts  # where each table's block 0 would lie in `blocks`
        places, offsets = np.divmod(tokens.positions, size)
        self.cells = blocks[origins[tokens.span] + places] * size + offsets

        readers = np.arange(len(spans)).repeat(counts)
        ends = tokens.starts[readers] - (np.arange(len(blocks)) - origins[readers]) * size
        is_read = ends > 0
        self._blocks, self._readers, self._ends = blocks[is_read], readers[is_read], ends[is_read]
        self._is_long = tokens.is_long[self._readers]

    def fits(self, shared: int, flat: int) -> bool:
        """In lists of these lengths."""
        _, ranks, needed, _ = self._ranking
        return needed <= shared and (len(ranks) <= flat or int((ranks >= shared).sum()) <= flat)

    def feeds(self, rows: int, shared: int, flat: int) -> dict[str, np.ndarray]:
        """A block with one short reader goes in the shared list only if the flat one is full."""
        ranked, ranks, _, gainful = self._ranking
        taken = min(shared, max(gainful, len(ranked) - flat))
        is_shared = ranks < taken
        is_flat, shared_ends = ~is_shared, np.zeros((rows, shared), np.float32)
        shared_ends[self._readers[is_shared] + 1, ranks[is_shared]] = self._ends[is_shared]
        named = {
            "cells": self.cells,
            "shared": ranked[:taken],
            "shared_ends": shared_ends,
            "flat": self._blocks[is_flat],
            "flat_ends": self._ends[is_flat],
            "owners": self._readers[is_flat] + 1,
        }
        return {f"{name}{self._group}": feed for name, feed in named.items()}

    @cached_property
    def _ranking(self) -> tuple[Numbers, Numbers, int, int]:
        """The blocks by their gain from the shared list, each entry's rank, and how many need it or gain."""
        blocks, numbers, gains = np.unique(self._blocks, return_inverse=True, return_counts=True)
        gains[numbers[self._is_long]] = _NEEDS_SHARED
        order = (-gains).argsort(kind="stable")
        needed, gainful = int((gains == _NEEDS_SHARED).sum()), int((gains > 1).sum())
        return blocks[order], order.argsort()[numbers], needed, gainful


def spread(feeds: Mapping[str, np.ndarray], group: int, shared: int, flat: int) -> dict[str, np.ndarray]:
    """The same entries from the end of each list to its start, so that a check with few reaches both."""
    moved = {}
    for names, length in ((("shared", "shared_ends"), shared), (("flat", "flat_ends", "owners"), flat)):
        count = len(feeds[f"{names[0]}{group}"])
        places = np.linspace(length - 1, 0, count).round().astype(np.intp)
        for name in (f"{name}{group}" for name in names):
            moved[name] = np.zeros((*feeds[name].shape[:-1], length), feeds[name].dtype)
            moved[name][..., places] = feeds[name][..., :count]
    return moved
