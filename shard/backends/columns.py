"""Logits that lie in memory as [vocabulary, slots], which is how a Neuron graph leaves them."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

GROUPS = 2048  # also the tokens in a stripe, which then fits the CPU's cache
_GATHERED_SHARE = 0.04  # of the table; beyond it, reading all of it in order is faster

Head = tuple[NDArray[np.float32], NDArray[np.intp]]


class Columns:
    """Some of a table's columns. Indexing gives one as a contiguous row, by transposing them all.

    That costs more than the rest of a step, so the other methods read the table where it lies.
    """

    def __init__(
        self, table: NDArray[np.float32], slots: list[int], transpose: Callable[[], NDArray[np.float32]]
    ) -> None:
        self.vocab_size, self.width = table.shape
        self._table = table
        self._slots = slots
        self._transpose = transpose

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: int) -> NDArray[np.float32]:
        return self._rows[self._slots[index]]

    @cached_property
    def _rows(self) -> NDArray[np.float32]:
        return self._transpose()

    def view(self, index: int) -> NDArray[np.float32]:
        """A column in place. Write to it before any indexing."""
        return self._table[:, self._slots[index]]

    @cached_property
    def maxima(self) -> NDArray[np.float32]:
        """[columns, GROUPS]: each column's largest logit among the ids that are equal modulo GROUPS."""
        folded = np.full(GROUPS * self.width, -np.inf, np.float32)
        for _, stripe in self._stripes():
            np.maximum(folded[: len(stripe)], stripe, out=folded[: len(stripe)])
        return folded.reshape(GROUPS, self.width).T[self._slots]

    def at_least(self, floors: dict[int, float]) -> dict[int, Head]:
        """For each index, the logits that reach its floor, and their ids in ascending order."""
        groups = {index: (self.maxima[index] >= floor).nonzero()[0] for index, floor in floors.items()}
        if sum(map(len, groups.values())) > _GATHERED_SHARE * GROUPS * self.width:
            return self._scan(floors)
        return {index: self._gather(index, groups[index], floor) for index, floor in floors.items()}

    def _gather(self, index: int, groups: NDArray[np.intp], floor: float) -> Head:
        ids = (np.arange(0, self.vocab_size, GROUPS)[:, None] + groups).reshape(-1)
        ids = ids[: ids.searchsorted(self.vocab_size)]
        values = self.view(index)[ids]
        reaching = (values >= floor).nonzero()[0]
        return values[reaching], ids[reaching]

    def _scan(self, floors: dict[int, float]) -> dict[int, Head]:
        by_slot = np.full(self.width, np.nan, np.float32)  # nothing reaches NaN
        by_slot[[self._slots[index] for index in floors]] = list(floors.values())
        tiled = np.tile(by_slot, GROUPS)
        found = []
        for start, stripe in self._stripes():
            reaching = (stripe >= tiled[: len(stripe)]).nonzero()[0]
            found.append((stripe.take(reaching), reaching + start))
        values, places = map(np.concatenate, zip(*found, strict=True))
        ids = places // self.width
        slots = (places - ids * self.width).astype(np.uint16)  # so narrow that numpy sorts by radix
        order = slots.argsort(kind="stable")
        values, ids = values.take(order), ids.take(order)
        ends = [0, *np.bincount(slots, minlength=self.width).cumsum().tolist()]
        parts = {index: slice(ends[self._slots[index]], ends[self._slots[index] + 1]) for index in floors}
        return {index: (values[part], ids[part]) for index, part in parts.items()}

    def _stripes(self) -> Iterator[tuple[int, NDArray[np.float32]]]:
        flat, size = self._table.reshape(-1), GROUPS * self.width
        return ((start, flat[start : start + size]) for start in range(0, len(flat), size))


def are_few(count: int, width: int) -> bool:
    """Whether copying so many columns one by one beats transposing the table."""
    return 8 * count <= width
