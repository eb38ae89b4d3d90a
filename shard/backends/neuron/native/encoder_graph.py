"""An encoder's graph on one NeuronCore, from summed embeddings to each token's scores or last state.

For a task that pools, a row holds several windows end to end, and the host says what each token sees.
"""

from collections.abc import Iterator, Sequence

from shard.backends.neuron.native import attention, ops
from shard.backends.neuron.native.graph import Graph, GraphOps
from shard.backends.neuron.native.layout import Layout, TensorSpec
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.shapes import Shape
from shard.model.architecture import Architecture, Head
from shard.model.blocks.attention import Attention
from shard.model.forward import forward, logits
from shard.model.ops import Ops
from shard.model.weights import Norm, Projection, Weight
from shard.tasks import TASKS


def write_encoder(graph: Graph, layout: Layout, shape: Shape) -> None:
    model, width, rows = layout.model, shape.width, shape.rows
    scoring = TASKS[layout.config.task].scoring
    assert scoring is not None
    embeddings = graph.fed("embeddings", layout.dtype, width, rows, model.hidden_size)
    if scoring.pools:
        ends = graph.fed("ends", "s32", rows, width)
        starts = {window: graph.fed(starts_name(window), "s32", rows, width) for window in by_window(model)}
    else:
        ends, starts = graph.fed("lengths", "s32", rows), {}
    turns = {
        rope: graph.fed(f"rope{rope}", layout.dtype, width * rows, 2 * len(model.ropes[rope].frequencies))
        for rope in ropes_used(model)
    }
    weights = {_key(layer, role): graph.weight(name, spec) for name, spec, layer, role in weights_of(layout)}

    pairs = (rows, width, width)
    before = ends.broadcast(pairs, range(len(ends.sizes)))
    keys = ops.iota(graph.scribe, pairs, 2)
    visible = dict.fromkeys(by_window(model), before > keys)
    for window, first in starts.items():
        visible[window] &= keys >= first.broadcast(pairs, [0, 1])
    encoder = _EncoderOps(weights, visible, turns)
    scores = logits(model.head, encoder, forward(model, encoder, embeddings))
    if scoring.pools:
        graph.output("states", "host", scores)
    for column, name in enumerate(scoring.outputs):
        graph.output(name, "host", scores.narrow(2, column, 1).reshape(width, rows))


def by_window(model: Architecture) -> dict[int | None, Attention]:
    """A block for each way in which tokens see each other."""
    return {mixer.window: mixer for mixer in model.attentions.values()}


def starts_name(window: int | None) -> str:
    return f"starts{window or ''}"


def ropes_used(model: Architecture) -> list[int]:
    return sorted({mixer.rope for mixer in model.attentions.values() if mixer.rope is not None})


def weights_of(layout: Layout) -> Iterator[tuple[str, TensorSpec, int | None, Norm | str]]:
    """Each one's name in the graph, its form there, its layer, and its role or the norm whose gain it is."""
    model = layout.model
    listed: list[tuple[int | None, Weight | None]] = [(None, model.embedding.norm)]
    for index, layer in enumerate(model.layers):
        listed += [(index, projection) for block in layer.blocks for projection in block.projections()]
        listed += [(index, norm) for norm in layout.norms(index)]
    for place, weight in (*listed, (None, model.head.norm), (None, model.head.projection)):
        for role, piece in weight.pieces().items() if weight else ():
            module, is_bias, _ = _key(place, role).partition("_bias")
            spec = TensorSpec("f32" if isinstance(weight, Norm) else layout.dtype, piece.shape)
            source = weight if isinstance(weight, Norm) and not is_bias else role
            yield f"{module}.{'bias' if is_bias else 'weight'}", spec, place, source


def _key(layer: int | None, source: Norm | str) -> str:
    role = source.role if isinstance(source, Norm) else source
    return role if layer is None else f"{layer}.{role}"


class _EncoderOps(GraphOps, Ops[Value]):
    """A value is [width, rows, features], which is the order that attention takes."""

    def __init__(
        self, weights: dict[str, Value], visible: dict[int | None, Value], turns: dict[int, Value]
    ) -> None:
        super().__init__(weights)
        self._visible, self._turns = visible, turns

    def norm(self, x: Value, norm: Norm) -> Value:
        if x.sizes[2] == norm.size:
            return super().norm(x, norm)
        return super().norm(x.reshape(x.sizes[0], -1, norm.size), norm).reshape(*x.sizes)

    def project(self, x: Value, projection: Projection) -> Sequence[Value]:
        width, rows = x.sizes[:2]
        tokens, roles = x.reshape(width * rows, -1), [matrix.role for matrix in projection.matrices]
        products = (ops.dot(tokens, self._weights[self._prefix + role], (1, 1)) for role in roles)
        return [biased.reshape(width, rows, -1) for biased in map(self._biased, products, roles)]

    def rotate(self, heads: Sequence[Value], block: Attention) -> Sequence[Value]:
        assert block.rope is not None
        table, pairs = self._turns[block.rope], block.rotary_dim // 2
        cos, sin = table.narrow(1, 0, pairs), table.narrow(1, pairs, pairs)
        by_token = (x.reshape(table.sizes[0], 1, -1, block.head_dim) for x in heads)
        return [attention.rotate(x, cos, sin).reshape(*heads[0].sizes[:2], -1) for x in by_token]

    def attend(self, heads: Sequence[Value], block: Attention) -> Value:
        queries, keys, values = (x.reshape(*x.sizes[:2], -1, block.head_dim) for x in heads)
        if block.num_kv_heads < block.num_heads:
            keys, values = (_for_each_query(x, queries) for x in (keys, values))
        scaled, visible = queries / (1 / block.query_scale), self._visible[block.window]
        return attention.attend([attention.Dense.of(scaled, keys, values, visible, block.score_cap)])

    def scores(self, x: Value, head: Head) -> Value:
        return self.project(x, head.projection)[0].cast("f32")


def _for_each_query(shared: Value, queries: Value) -> Value:
    width, rows, heads, size = queries.sizes
    return ops.repeat(shared.reshape(width * rows, -1), heads * size, size).reshape(*queries.sizes)
