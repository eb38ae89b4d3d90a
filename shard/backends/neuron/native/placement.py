"""Which features of a checkpoint's matrices go where in each core's matrices."""

from collections.abc import Iterator
from typing import NamedTuple

from shard.backends.neuron.native.layout import Layout


class Run(NamedTuple):
    """Features that are neighbours both in the checkpoint and on a core."""

    core: int
    source: int
    target: int
    length: int


def placement(layout: Layout, role: str) -> dict[str, list[Run]]:
    """For one of a layer's matrices, the runs of each checkpoint role that it is made of."""
    size = layout.model.head_dim
    if role == "qkv":
        keys_at = layout.query_heads * size
        return {
            "q": list(_query_runs(layout)),
            "k": list(_kv_runs(layout, keys_at)),
            "v": list(_kv_runs(layout, keys_at + layout.kv_heads * size)),
        }
    if role == "o":
        return {"o": list(_query_runs(layout))}
    sources = [f"{role}.{expert}" for expert in range(layout.model.experts)] or [role]
    return {
        source: even_runs(layout.model.intermediate_size, layout.inner, at * layout.inner)
        for at, source in enumerate(sources)
    }


def even_runs(count: int, share: int, target: int = 0) -> list[Run]:
    """`share` features for each core in turn, until all `count` are placed."""
    starts = range(0, count, share)
    return [Run(core, start, target, min(share, count - start)) for core, start in enumerate(starts)]


def _seats(layout: Layout) -> Iterator[tuple[int, int, int, int]]:
    """For each copy of each KV head: its core, its place on that core, the head, and which copy it is."""
    for seat in range(layout.model.num_kv_heads * layout.kv_copies):
        yield (*divmod(seat, layout.kv_heads), *divmod(seat, layout.kv_copies))


def _kv_runs(layout: Layout, target: int) -> Iterator[Run]:
    size = layout.model.head_dim
    for core, place, head, _ in _seats(layout):
        yield Run(core, head * size, target + place * size, size)


def _query_runs(layout: Layout) -> Iterator[Run]:
    size, served = layout.model.head_dim, layout.model.num_heads // layout.model.num_kv_heads
    for core, place, head, copy in _seats(layout):
        first = copy * layout.group
        if first < served:
            count = min(layout.group, served - first)
            yield Run(core, (head * served + first) * size, place * layout.group * size, count * size)
