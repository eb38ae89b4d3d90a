"""The graph of all layers, for any mix of steps and pieces of prompts.

It takes embeddings, writes the cache, and leaves the wanted tokens' last states on the device for a head.
"""

from collections.abc import Sequence

from shard.backends.neuron.native import attention, ops
from shard.backends.neuron.native.cache import declare_caches, with_cells
from shard.backends.neuron.native.graph import Graph, GraphOps
from shard.backends.neuron.native.layout import Joined, Layout
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.paged import Lists, Spans
from shard.backends.neuron.native.shapes import Shape
from shard.model.blocks.attention import Attention
from shard.model.blocks.experts import Experts
from shard.model.forward import forward
from shard.model.weights import Projection


def write_trunk(graph: Graph, layout: Layout, shape: Shape) -> None:
    embeddings = graph.fed("embeddings", layout.dtype, 1, shape.rows, layout.model.hidden_size)
    kept = graph.fed("kept", "s32", shape.rows, 1)  # each token's row of the states; 0 is for the unwanted
    trunk = _TrunkOps(graph, layout, shape)
    states = forward(layout.model, trunk, embeddings).reshape(shape.rows, -1)
    # A NaN or an infinity among a token's values reaches every dimension of its state, so one shows it.
    graph.output("probe", "host", states.narrow(1, 0, 1).cast("f32"))
    graph.update("states", graph.cache("states", layout.states).put_rows(kept, states))
    for name, cache in trunk.written.items():
        graph.update(name, cache)


class _TrunkOps(GraphOps):
    """The stream is [1, tokens, hidden size], and within a block a value is [tokens, features]."""

    def __init__(self, graph: Graph, layout: Layout, shape: Shape) -> None:
        self._layout, self._tokens, model = layout, shape.rows, layout.model
        spans = Spans(graph, layout, shape)
        self._lists = [Lists(graph, layout, shape, spans, group) for group in layout.groups]
        self._turns = {
            rope: graph.fed(f"rope{rope}", layout.dtype, shape.rows, 2 * len(model.ropes[rope].frequencies))
            for rope in sorted({layer.mixer.rope for layer in model.layers if layer.mixer.rope is not None})
        }
        has_adapters = layout.config.max_loras and layout.config.max_lora_rank
        self._adapters = graph.fed("adapters", "s32", shape.rows) if has_adapters else None  # 0 is the base
        self._own_bands: dict[int, Value] = {}
        self._caches = declare_caches(graph, layout)
        super().__init__({name: graph.weight(name, spec) for name, spec in layout.layer_weights.items()})
        self.written: dict[str, Value] = {}

    def project(self, x: Value, projection: Projection) -> Sequence[Value]:
        parts = Joined.of(projection)
        products = [self._product(x.reshape(self._tokens, -1), joined) for joined in parts]
        if projection.is_output:
            summed = ops.sum_over_cores(products[0].reshape(1, self._tokens, -1), self._layout.cores)
            return [self._biased(summed, parts[0].name)]
        if len(parts) == len(projection.matrices):
            return products
        shares = [matrix.split.share(self._layout.cores) for matrix in projection.matrices]
        return [products[0].narrow(1, sum(shares[:at]), share) for at, share in enumerate(shares)]

    def rotate(self, queries: Value, keys: Value, block: Attention) -> tuple[Value, Value]:
        assert block.rope is not None
        turns = self._turns[block.rope]
        cos, sin = (turns.narrow(1, at, turns.sizes[1] // 2) for at in (0, turns.sizes[1] // 2))
        queries, keys = (attention.rotate(self._heads(each, block), cos, sin) for each in (queries, keys))
        return queries, keys

    def attend(self, queries: Value, keys: Value, values: Value, block: Attention) -> Value:
        queries, keys, values = (self._heads(each, block) for each in (queries, keys, values))
        names = f"{self._prefix}keys", f"{self._prefix}values"
        lists = self._lists[self._layout.pool.group_of(block.window)]
        for name, new in zip(names, (keys, values), strict=True):
            self.written[name] = with_cells(self._caches[name], lists.cells, new)
        pools = self._caches[names[0]], self._caches[names[1]]
        return lists.attend(queries / (1 / block.query_scale), (keys, values), pools, block.score_cap)

    def experts(self, x: Value, block: Experts) -> Value:
        """They lie side by side, as one wide MLP. Each computes every token, and the router weighs them."""
        inner = block.expert.expand(self, x)
        shares = _shares(self.project(x, block.router)[0], block.experts_per_token)
        inner *= shares.broadcast((*shares.sizes, inner.sizes[1] // block.experts), [0, 1]).reshape(
            *inner.sizes
        )
        return self.project(inner, block.expert.down)[0]

    def _heads(self, x: Value, block: Attention) -> Value:
        return x.reshape(self._tokens, 1, -1, block.head_dim)

    def _product(self, inputs: Value, joined: Joined) -> Value:
        """[tokens, outputs]. An output's bias comes later."""
        weights, name, axes = self._weights, self._prefix + joined.name, (1, int(joined.projection.is_output))
        outputs = ops.dot(inputs, weights[name].cast(inputs.dtype), axes)
        if scale := weights.get(f"{name}_scale"):
            outputs = (outputs.cast("f32") * scale.broadcast(outputs.sizes, [1])).cast(inputs.dtype)
        if not joined.projection.is_output:
            outputs = self._biased(outputs, joined.name)
        if self._adapters and f"{name}_lora_a" in weights:
            is_own = self._own_band(self._adapters, joined)
            low = ops.dot(inputs, weights[f"{name}_lora_a"], axes)
            low = ops.where(is_own, low.reshape(*is_own.sizes), 0.0).reshape(*low.sizes)
            outputs += ops.dot(low, weights[f"{name}_lora_b"], axes)
        return outputs

    def _own_band(self, adapters: Value, joined: Joined) -> Value:
        """For each token and rank, whether the rank belongs to the token's adapter."""
        matrices, room = len(joined.matrices), self._layout.config
        if matrices not in self._own_bands:
            sizes = (self._tokens, matrices, room.max_loras, room.max_lora_rank)
            band, own = ops.iota(adapters.scribe, sizes, 2) + 1, adapters.broadcast(sizes, [0])
            self._own_bands[matrices] = band.equals(own)
        return self._own_bands[matrices]


def _shares(scores: Value, chosen: int) -> Value:
    """[tokens, experts]: a softmax over each token's `chosen` best experts, and 0 for the others."""
    tokens, experts = scores.sizes
    best, indices = ops.top_k(scores.reshape(1, tokens, experts), chosen)
    # The sums run over the last of four axes, as attention's do.
    sizes = (1, tokens, experts, chosen)
    best = best.cast("f32").reshape(1, tokens, 1, chosen)
    weights = ops.exp(best - best.max(3).broadcast(best.sizes, [0, 1, 2]))
    weights /= weights.sum(3).broadcast(best.sizes, [0, 1, 2])
    is_expert = indices.broadcast(sizes, [0, 1, 3]).compare("EQ", ops.iota(scores.scribe, sizes, 2, "u32"))
    shares = weights.broadcast(sizes, [0, 1, 2, 3]) * is_expert.cast("f32")
    return shares.sum(3).cast(scores.dtype).reshape(tokens, experts)
