"""The graphs that turn chosen hidden states, which a trunk left on the device, into logits or shortlists.

For shortlists, two tables of [slot, the core's tokens] hold each token's repetition factor and what is taken
from its logit. A zero changes nothing, and the last row stays zero. The head only reads them: it is fed each
row's newest edits and those of its drafts, and writes them to a copy. So a rejected draft leaves nothing to
undo.
"""

from shard.backends.base import BLOCK
from shard.backends.neuron.native import ops
from shard.backends.neuron.native.graph import Graph, GraphOps
from shard.backends.neuron.native.layout import FIRST_TOKEN, Layout, TensorSpec
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.shapes import FAR, LISTED, Shape
from shard.model.architecture import Head
from shard.model.forward import logits

_TABLES = ("factors", "deductions")
_LEAST_EXPONENT = -100.0  # gives next to nothing, and a far lower one has given NaN on devices


def write_head(graph: Graph, layout: Layout, shape: Shape) -> None:
    """Each core returns [rows, its share of the vocabulary], so the host need not transpose."""
    graph.output("logits", "host", head_logits(graph, layout, shape).reshape(shape.rows, -1))


def head_logits(graph: Graph, layout: Layout, shape: Shape) -> Value:
    """[rows, 1, the core's share of the vocabulary]."""
    model, rows = layout.model, shape.rows
    picks = graph.fed("picks", "s32", rows)
    states = graph.parameter("states", "state", layout.states)
    weights = {name: graph.weight(name, spec) for name, spec in layout.head_weights.items()}
    return logits(model.head, _HeadOps(weights), states.take(0, picks + 1).reshape(rows, 1, -1))


class _HeadOps(GraphOps):
    def scores(self, x: Value, head: Head) -> Value:
        rows = x.sizes[0]
        product = ops.dot(self._weights["head"], x.permute(2, 1, 0).reshape(-1, rows), (0, 0))
        product = product.reshape(-1, 1, rows).permute(2, 1, 0)
        return product if head.scale == 1 else product * head.scale


def write_shortlist(graph: Graph, layout: Layout, shape: Shape) -> None:
    """Every core returns the same array. A row of it has, in this order: the best values; where their ids
    are among the next part; the ids of each core's own best values; and the mass of each block.
    """
    rows, cores, share = shape.rows, layout.cores, layout.vocab
    raw = head_logits(graph, layout, shape)
    first = graph.parameter(FIRST_TOKEN, "weight", layout.weights[FIRST_TOKEN])
    logits = _adjusted(graph, layout, shape, raw.cast("f32"), first)

    best, places = ops.top_k(logits, LISTED)
    ids = places.cast("f32") + first.cast("f32").broadcast(places.sizes, [0])
    if cores > 1:
        best, places = ops.top_k(ops.gather_from_cores(best, cores), LISTED)
    else:
        places = ops.iota(graph.scribe, places.sizes, 2, "u32")

    peak = best.narrow(2, 0, 1).broadcast(logits.sizes, [0, 1, 2])
    scales = graph.fed("scales", "f32", rows).broadcast(logits.sizes, [0])
    exponents = ops.maximum((logits - peak) * scales, _LEAST_EXPONENT)
    masses = ops.exp(exponents).reshape(rows, -1, BLOCK).sum(2).reshape(rows, 1, -1)

    parts = [best, places.cast("f32"), *(ops.gather_from_cores(part, cores) for part in (ids, masses))]
    graph.output("shortlists", "host", ops.concatenate(parts, 2).reshape(rows, -1))
    graph.output("logits", "state", raw.reshape(rows, share))


def write_pick(graph: Graph, layout: Layout, shape: Shape) -> None:
    """Whole rows of the logits that the last shortlist head left, as the plain head returns them."""
    picks = graph.fed("picks", "s32", shape.rows)
    logits = graph.parameter("logits", "state", TensorSpec(layout.dtype, (shape.extent, layout.vocab)))
    graph.output("rows", "host", logits.take(0, picks))


def write_edit(graph: Graph, layout: Layout, shape: Shape) -> None:
    """Sets the rows of the tables that are not `kept` to zero, and then writes edits to them."""
    first = graph.parameter(FIRST_TOKEN, "weight", layout.weights[FIRST_TOKEN])
    cells = _cells(graph, layout, shape.width, first)
    kept = graph.fed("kept", "s32", layout.table.sizes[0]).broadcast(layout.table.sizes, [0]) > 0
    for name in _TABLES:
        graph.update(name, _edited(graph, name, ops.where(kept, graph.cache(name, layout.table), 0.0), cells))


def _adjusted(graph: Graph, layout: Layout, shape: Shape, logits: Value, first: Value) -> Value:
    """The logits after the penalties, with the vocabulary's padding far below them."""
    owners = graph.fed("owners", "s32", shape.rows)
    cells = _cells(graph, layout, shape.rows * shape.width, first)
    factors, deductions = (
        _edited(graph, name, graph.cache(name, layout.table).take(0, owners), cells)
        .narrow(1, 0, layout.vocab)
        .reshape(*logits.sizes)
        for name in _TABLES
    )
    factors = ops.where(factors > 0.0, factors, 1.0)
    logits = ops.where(logits > 0.0, logits / factors, logits * factors) - deductions
    ids = ops.iota(graph.scribe, logits.sizes, 2) + first.broadcast(logits.sizes, [0])
    return ops.where(ids.compare("LT", layout.model.vocab_size), logits, -FAR)


def _cells(graph: Graph, layout: Layout, count: int, first: Value) -> Value:
    """Where `count` edits go in a flat table. Those of another core's tokens go to a spare column."""
    tokens, rows = (graph.fed(name, "s32", count, 1) for name in ("edited_tokens", "edited_rows"))
    columns = tokens + first.broadcast(tokens.sizes, [1]) * -1  # no proven graph subtracts integers
    columns = ops.where((columns >= 0) & columns.compare("LT", layout.vocab), columns, layout.vocab)
    return rows * layout.table.sizes[1] + columns


def _edited(graph: Graph, name: str, table: Value, cells: Value) -> Value:
    contents = graph.fed(f"edited_{name}", "f32", *cells.sizes)
    return table.reshape(-1, 1).put_rows(cells, contents).reshape(*table.sizes)
