"""The KV cache in graphs, and the two graphs that touch nothing else.

A layer's keys, like its values, are [position, slot, KV head, head size]. Token p lies at position p + 1.
Position 0 takes the writes of padding and idle rows, and no token ever sees it. Graphs address a token by
its cell, position * slots + slot, which the host computes.
"""

from shard.backends.neuron.native import ops
from shard.backends.neuron.native.graph import Graph
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.shapes import Shape


def declare_caches(graph: Graph, layout: Layout, extent: int) -> dict[str, Value]:
    return {name: graph.cache(name, spec) for name, spec in layout.caches(extent).items()}


def with_cells(cache: Value, cells: Value, contents: Value) -> Value:
    """The cache after writing `contents` to `cells`, which is [count, 1]."""
    return _by_cell(cache).put_rows(cells, contents.reshape(cells.sizes[0], -1)).reshape(*cache.sizes)


def write_copy(graph: Graph, layout: Layout, shape: Shape) -> None:
    """Copies cells in every layer."""
    sources, cells = graph.fed("sources", "s32", shape.width), graph.fed("cells", "s32", shape.width, 1)
    for name, cache in declare_caches(graph, layout, shape.extent).items():
        graph.update(name, with_cells(cache, cells, _by_cell(cache).take(0, sources)))


def write_clear(graph: Graph, layout: Layout, shape: Shape) -> None:
    """Sets cells to zero in every layer."""
    cells = graph.fed("cells", "s32", shape.width, 1)
    caches = declare_caches(graph, layout, shape.extent)
    widths = {name: cache.sizes[2] * cache.sizes[3] for name, cache in caches.items()}
    zeros = {
        n: ops.full(graph.scribe, 0.0, layout.dtype, (shape.width, n)) for n in sorted({*widths.values()})
    }
    for name, cache in caches.items():
        graph.update(name, with_cells(cache, cells, zeros[widths[name]]))


def _by_cell(cache: Value) -> Value:
    return cache.reshape(cache.sizes[0] * cache.sizes[1], -1)
