"""The books of TGI's protocol: which requests each batch holds. A batch with none ceases to exist."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Generic, TypeVar

from shard.types import CachedBatch, CapacityError, LimitError, Request, UnknownBatchError

T = TypeVar("T")


class Batches(Generic[T]):
    """Each request has an entry, and counts as a slot in use. `on_drop` hears of each that leaves."""

    def __init__(
        self, slots: int, slot_length: int, on_drop: Callable[[T], None] = lambda entry: None
    ) -> None:
        self._slots, self._slot_length, self._on_drop = slots, slot_length, on_drop
        self._batches: dict[int, dict[int, T]] = {}

    def __contains__(self, batch_id: int) -> bool:
        return batch_id in self._batches

    @property
    def ids(self) -> list[int]:
        return list(self._batches)

    @property
    def free_slots(self) -> int:
        """Any thread may ask."""
        return self._slots - sum(map(len, list(self._batches.values())))

    def entries(self, batch_id: int) -> list[T]:
        return list(self._batches.get(batch_id, {}).values())

    def describe(self, batch_id: int) -> CachedBatch:
        ids = tuple(self._batches.get(batch_id, ()))
        return CachedBatch(batch_id, ids, len(ids) * self._slot_length)

    def add(self, batch_id: int, requests: Sequence[Request], entry_for: Callable[[Request], T]) -> None:
        """A refusal changes nothing."""
        if len(requests) > self.free_slots:
            raise CapacityError(
                f"{len(requests)} requests arrived with {self.free_slots} of {self._slots} slots free. "
                f"Start the router with --max-batch-size {self._slots}"
            )
        new_ids = {request.id for request in requests}.difference(*self._batches.values())
        if batch_id in self._batches or len(new_ids) < len(requests):
            raise LimitError(f"Batch {batch_id} repeats a batch or request id that is in use")
        if requests:
            self._batches[batch_id] = {request.id: entry_for(request) for request in requests}

    def merge(self, batches: Sequence[CachedBatch], into: int | None = None) -> int:
        """Returns their new id: `into`, or else the first one's. Requests that they leave out are dropped."""
        unknown = [batch.id for batch in batches if batch.id not in self._batches]
        if unknown or not batches:
            raise UnknownBatchError(f"The shard holds no batch with the ids {unknown[:8]}")
        merged: dict[int, T] = {}
        for batch in batches:
            self.keep(batch.id, set(batch.request_ids))
        for batch in batches:
            merged |= self._batches.pop(batch.id, {})
        batch_id = batches[0].id if into is None else into
        if merged:
            self._batches[batch_id] = merged
        return batch_id

    def keep(self, batch_id: int, request_ids: Collection[int]) -> None:
        self.drop(batch_id, [id_ for id_ in self._batches.get(batch_id, ()) if id_ not in request_ids])

    def drop(self, batch_id: int, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._on_drop(self._batches[batch_id].pop(request_id))
            if not self._batches[batch_id]:
                del self._batches[batch_id]
