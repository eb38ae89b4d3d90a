"""The graph of all layers. Its shape makes it a prompt, append, decode or verify graph.

It takes embeddings, writes the cache, and leaves the last hidden states on the device for a head.
"""

from collections.abc import Sequence

from shard.backends.neuron.native import attention, ops
from shard.backends.neuron.native.cache import declare_caches, with_cells
from shard.backends.neuron.native.graph import Graph, GraphOps
from shard.backends.neuron.native.layout import Joined, Layout, is_by_heads
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.shapes import Shape
from shard.model.blocks.attention import Attention
from shard.model.blocks.experts import Experts
from shard.model.forward import forward
from shard.model.weights import Projection


def write_trunk(graph: Graph, layout: Layout, shape: Shape) -> None:
    hidden = layout.model.hidden_size
    embeddings = graph.fed("embeddings", layout.dtype, shape.rows, shape.width, hidden)
    trunk = _TrunkOps(graph, layout, shape)
    states = forward(layout.model, trunk, embeddings).reshape(-1, hidden)
    # A NaN or an infinity among a token's values reaches every dimension of its state, so one shows it.
    graph.output("probe", "host", states.narrow(1, 0, 1).cast("f32"))
    graph.output("states", "state", states)
    for name, cache in trunk.written.items():
        graph.update(name, cache)


class _TrunkOps(GraphOps):
    """The stream is [rows, width, hidden size], and within a block a value is [tokens, features].

    Attention has its tokens with the width first, as the cache does.
    """

    def __init__(self, graph: Graph, layout: Layout, shape: Shape) -> None:
        self._layout, model = layout, layout.model
        kind, self._rows, self._width, extent = _, rows, width, _ = shape
        self._cells = graph.fed("cells", "s32", width * rows, 1)
        # A prompt starts its slot, so it reads no cache. An append reads one slot among several.
        held = graph.fed("held", "s32", rows) if kind != "prompt" else None
        self._slot = graph.fed("slot", "s32", 1) if kind == "append" and layout.slots > 1 else None
        self._turns = {
            rope: graph.fed(f"rope{rope}", layout.dtype, 2, width, rows, len(model.ropes[rope].frequencies))
            for rope in sorted({layer.mixer.rope for layer in model.layers if layer.mixer.rope is not None})
        }
        has_adapters = layout.config.max_loras and layout.config.max_lora_rank
        self._adapters = graph.fed("adapters", "s32", rows) if has_adapters else None  # 0 is the base model
        self._own_bands: dict[tuple[bool, int], Value] = {}
        self._caches = declare_caches(graph, layout, extent)
        super().__init__({name: graph.weight(name, spec) for name, spec in layout.layer_weights.items()})
        windows = dict.fromkeys(state.window for state in model.states().values())
        self._sees_new = {w: attention.visible_among_new(graph.scribe, rows, width, w) for w in windows}
        self._sees_cache = {w: attention.visible_in_cache(held, width, extent, w) for w in windows if held}
        self.written: dict[str, Value] = {}

    def project(self, x: Value, projection: Projection) -> Sequence[Value]:
        rows, width, parts = self._rows, self._width, Joined.of(projection)
        if projection.is_output:
            y = self._product(x.reshape(rows * width, -1), parts[0])
            by_heads = is_by_heads(projection)
            y = y.reshape(width, rows, -1).permute(1, 0, 2) if by_heads else y.reshape(rows, width, -1)
            return [self._biased(ops.sum_over_cores(y, self._layout.cores), parts[0].name)]
        if not is_by_heads(projection):
            tokens = x.reshape(rows * width, -1)
            return [self._product(tokens, joined) for joined in parts]
        fused = self._product(x.permute(2, 1, 0).reshape(-1, width * rows), parts[0], axis=0)
        shares = [matrix.split.share(self._layout.cores) for matrix in projection.matrices]
        return [fused.narrow(1, sum(shares[:at]), share) for at, share in enumerate(shares)]

    def rotate(self, queries: Value, keys: Value, block: Attention) -> tuple[Value, Value]:
        assert block.rope is not None
        turns = self._turns[block.rope]
        cos, sin = (turns.narrow(0, at, 1).reshape(self._width, self._rows, -1) for at in (0, 1))
        queries, keys = (attention.rotate(self._heads(each, block), cos, sin) for each in (queries, keys))
        return queries, keys

    def attend(self, queries: Value, keys: Value, values: Value, block: Attention) -> Value:
        queries, keys, values = (self._heads(each, block) for each in (queries, keys, values))
        names = f"{self._prefix}keys", f"{self._prefix}values"
        sources = [attention.Source(keys, values, self._sees_new[block.window])]
        if self._sees_cache:
            old_keys, old_values = (self._rows_of(self._caches[name]) for name in names)
            sources.insert(0, attention.Source(old_keys, old_values, self._sees_cache[block.window]))
        for name, new in zip(names, (keys, values), strict=True):
            self.written[name] = with_cells(self._caches[name], self._cells, new)
        return attention.attend(queries / (1 / block.query_scale), sources, block.score_cap)

    def experts(self, x: Value, block: Experts) -> Value:
        """They lie side by side, as one wide MLP. Each computes every token, and the router weighs them."""
        inner = block.expert.expand(self, x)
        shares = _shares(self.project(x, block.router)[0], block.experts_per_token)
        inner *= shares.broadcast((*shares.sizes, inner.sizes[1] // block.experts), [0, 1]).reshape(
            *inner.sizes
        )
        return self.project(inner, block.expert.down)[0]

    def _heads(self, x: Value, block: Attention) -> Value:
        return x.reshape(self._width, self._rows, -1, block.head_dim)

    def _rows_of(self, cache: Value) -> Value:
        return cache.take(1, self._slot) if self._slot else cache

    def _product(self, inputs: Value, joined: Joined, axis: int = 1) -> Value:
        """[tokens, outputs], from a value whose `axis` has the inputs. An output's bias comes later."""
        weights, name, inputs_axis = (
            self._weights,
            self._prefix + joined.name,
            int(joined.projection.is_output),
        )
        outputs = ops.dot(inputs, weights[name].cast(inputs.dtype), (axis, inputs_axis))
        if scale := weights.get(f"{name}_scale"):
            outputs = (outputs.cast("f32") * scale.broadcast(outputs.sizes, [1])).cast(inputs.dtype)
        if not joined.projection.is_output:
            outputs = self._biased(outputs, joined.name)
        if self._adapters and f"{name}_lora_a" in weights:
            is_own = self._own_band(self._adapters, joined)
            low = ops.dot(inputs, weights[f"{name}_lora_a"], (axis, inputs_axis))
            low = ops.where(is_own, low.reshape(*is_own.sizes), 0.0).reshape(*low.sizes)
            outputs += ops.dot(low, weights[f"{name}_lora_b"], (1, inputs_axis))
        return outputs

    def _own_band(self, adapters: Value, joined: Joined) -> Value:
        """For each token and rank, whether the rank belongs to the token's adapter."""
        key = by_heads, matrices = is_by_heads(joined.projection), len(joined.matrices)
        if key not in self._own_bands:
            tokens = (self._width, self._rows) if by_heads else (self._rows, self._width)
            sizes = (*tokens, matrices, self._layout.config.max_loras, self._layout.config.max_lora_rank)
            band, own = ops.iota(adapters.scribe, sizes, 3) + 1, adapters.broadcast(sizes, [int(by_heads)])
            self._own_bands[key] = (band >= own) & (own >= band)
        return self._own_bands[key]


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
