"""The work of a decoder's graphs, by the cost model. It needs no torch, no weights and little time."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache

from shard.backends.neuron import costs
from shard.backends.neuron.costs import Work
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import (
    RECENT_EDITS,
    Shape,
    gathering_rows,
    is_wanted,
    longest_history,
    pieces,
    reaches,
)
from shard.backends.neuron.native.writers import written
from shard.backends.profile import Chats
from shard.model.architecture import Layer

_PADDING = 4 / 3  # of a list, on average, since each is twice as long as the last


def token_seconds(layout: Layout, chats: Chats) -> float:
    """A step with its head. As many of them carry a whole piece as it takes to keep up with the prompts."""
    blocks, piece = layout.pool.blocks_for(chats.context), pieces(layout.config)[-1]
    blocks, longest = min(blocks, longest_history(layout)), layout.pool.blocks_for(reaches(layout)[-1])
    further, rest = divmod(chats.requests * blocks - 1, longest)  # what no list holds takes more calls
    rows = next((rows for rows in gathering_rows(layout) if rows >= chats.requests), layout.slots)
    step = Shape("trunk", rows, 1, min(round(_PADDING * (rest + 1)), longest))
    overflow = further and further * call_seconds(layout, step._replace(extent=longest))
    alone = call_seconds(layout, step)
    mixed = call_seconds(layout, step._replace(rows=layout.slots + piece, width=round(_PADDING * blocks)))
    head = Shape("shortlist", layout.slots, RECENT_EDITS, 1)
    head_seconds = call_seconds(layout, head if is_wanted(head, layout) else head._replace(kind="head"))
    return overflow + alone + (mixed - alone) * chats.requests / piece + head_seconds


def call_seconds(layout: Layout, shape: Shape) -> float:
    return call_work(layout, shape).seconds()


@lru_cache(1024)
def call_work(layout: Layout, shape: Shape) -> Work:
    """From a graph with one layer of each kind, and what a further one of each adds to it."""
    kinds = Counter(layout.model.layers)
    total = least = _counted(layout, shape, tuple(kinds))
    for layer, times in kinds.items() if shape.kind in ("trunk", "clear") else ():
        if times > 1:
            total = total.plus(_counted(layout, shape, (*kinds, layer)).plus(least, -1), times - 1)
    return total


def _counted(layout: Layout, shape: Shape, layers: tuple[Layer, ...]) -> Work:
    graph = written(Layout(replace(layout.model, layers=layers), layout.config), shape)
    cores_read = layout.cores if shape.kind in ("head", "pick") else 1
    returned = sum(port.spec.nbytes for port in graph.outputs if port.role == "host")
    return costs.count(graph.instructions())._replace(returned=cores_read * returned)
