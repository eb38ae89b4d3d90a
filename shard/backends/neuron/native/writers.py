"""What writes each kind of a decoder's graphs."""

from collections.abc import Callable

from shard.backends.neuron.native.cache import write_clear
from shard.backends.neuron.native.graph import Graph
from shard.backends.neuron.native.head import write_edit, write_head, write_pick, write_shortlist
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import Kind, Shape
from shard.backends.neuron.native.trunk import write_trunk

_WRITERS: dict[Kind, Callable[[Graph, Layout, Shape], None]] = {
    "trunk": write_trunk,
    "head": write_head,
    "shortlist": write_shortlist,
    "pick": write_pick,
    "edit": write_edit,
    "clear": write_clear,
}


def written(layout: Layout, shape: Shape) -> Graph:
    _WRITERS[shape.kind](graph := Graph(), layout, shape)
    return graph
