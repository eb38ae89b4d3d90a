"""The KV cache in graphs, and the graph that touches nothing else.

A layer's keys, like its values, are [block, position in the block, KV head, head size]. Graphs write a token
to its cell, block * block size + position, which the host computes. No token ever sees block 0.
"""

from shard.backends.neuron.native import ops
from shard.backends.neuron.native.graph import Graph
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.shapes import Shape


def declare_caches(graph: Graph, layout: Layout) -> dict[str, Value]:
    return {name: graph.cache(name, spec) for name, (_, spec) in layout.caches.items()}


def with_cells(cache: Value, cells: Value, contents: Value) -> Value:
    """The cache after writing `contents` to `cells`, which is [count, 1]."""
    by_cell = cache.reshape(cache.sizes[0] * cache.sizes[1], -1)
    return by_cell.put_rows(cells, contents.reshape(cells.sizes[0], -1)).reshape(*cache.sizes)


def write_clear(graph: Graph, layout: Layout, shape: Shape) -> None:
    """Sets cells to zero in every layer."""
    cells = {group: graph.fed(f"cells{group}", "s32", shape.width, 1) for group in layout.groups}
    caches = declare_caches(graph, layout)
    if not caches:  # a graph needs an output
        graph.output("cells", "host", cells[0].cast("f32"))
    widths = {name: cache.sizes[2] * cache.sizes[3] for name, cache in caches.items()}
    zeros = {
        n: ops.full(graph.scribe, 0.0, layout.dtype, (shape.width, n)) for n in sorted({*widths.values()})
    }
    for name, (group, _) in layout.caches.items():
        graph.update(name, with_cells(caches[name], cells[group], zeros[widths[name]]))
