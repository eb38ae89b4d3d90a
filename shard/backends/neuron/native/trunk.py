"""The graph of all layers, for any mix of steps and pieces of prompts.

It takes embeddings, writes the cache, and leaves the wanted tokens' last states on the device for a head.
"""

from collections.abc import Sequence

from shard.backends.neuron.native import attention, ops
from shard.backends.neuron.native.cache import declare_caches, with_cells
from shard.backends.neuron.native.experts import AllExperts, ChosenExperts
from shard.backends.neuron.native.graph import Graph, GraphOps
from shard.backends.neuron.native.layout import Joined, Layout
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.paged import Lists, Spans
from shard.backends.neuron.native.recurrence import Convolving, Recurring
from shard.backends.neuron.native.shapes import Shape, gathers
from shard.model.blocks.attention import Attention
from shard.model.blocks.experts import Experts
from shard.model.forward import forward
from shard.model.ops import Activation
from shard.model.states import Convolution, Recurrence
from shard.model.weights import Norm, Projection

_LEAST_MEAN = 1e-30  # of the squares of a group that has no features on a core


def write_trunk(graph: Graph, layout: Layout, shape: Shape) -> None:
    embeddings = graph.fed("embeddings", layout.dtype, shape.rows, layout.model.hidden_size)
    kept = graph.fed("kept", "s32", shape.rows, 1)  # each token's row of the states; 0 is for the unwanted
    trunk = _TrunkOps(graph, layout, shape, embeddings)
    states = forward(layout.model, trunk, embeddings)
    # A NaN or an infinity among a token's values reaches every dimension of its state, so one shows it.
    graph.output("probe", "host", states.narrow(1, 0, 1).cast("f32"))
    graph.update("states", graph.cache("states", layout.states).put_rows(kept, states))
    for name, cache in trunk.written.items():
        graph.update(name, cache)


class _TrunkOps(GraphOps):
    """A value is [tokens, features]."""

    def __init__(self, graph: Graph, layout: Layout, shape: Shape, embeddings: Value) -> None:
        self._layout, self._tokens, model = layout, shape.rows, layout.model
        mixers, dtype = model.attentions.values(), layout.dtype
        if mixers:
            spans = Spans(graph, layout, shape)
            self._lists = [Lists(graph, layout, shape, spans, group) for group in layout.groups]
        if layout.kept_inputs:
            self._convolving = Convolving(graph, layout, shape, layout.kept_inputs)
        if layout.has_recurrence:
            self._recurring = Recurring(graph, layout, shape)
        self._turns = {
            rope: graph.fed(f"rope{rope}", dtype, shape.rows, 2 * len(model.ropes[rope].frequencies))
            for rope in sorted({mixer.rope for mixer in mixers if mixer.rope is not None})
        }
        if any(mixer.growth_rate for mixer in mixers):
            self._growths = graph.fed("growths", "f32", shape.rows)
        if table := model.embedding.by_layer:
            rows = graph.fed("layer_embeddings", dtype, shape.rows, model.num_layers * table.width)
            self._embeddings = [
                (embeddings, rows.narrow(1, at * table.width, table.width)) for at in range(model.num_layers)
            ]
        has_adapters = layout.config.max_loras and layout.config.max_lora_rank
        self._adapters = graph.fed("adapters", "s32", shape.rows) if has_adapters else None  # 0 is the base
        self._own_bands: dict[int, Value] = {}
        self._caches = declare_caches(graph, layout)
        self._caches |= {name: graph.cache(name, spec) for name, spec in layout.recurrent.items()}
        super().__init__({name: graph.weight(name, spec) for name, spec in layout.layer_weights.items()})
        self._layer = 0
        self._new: dict[int, tuple[Value, Value]] = {}  # each layer's keys and values of these tokens
        self.written: dict[str, Value] = {}

    def enter(self, layer: int | None) -> None:
        super().enter(layer)
        self._layer = layer or 0

    def norm(self, x: Value, norm: Norm) -> Value:
        if not norm.split:
            return super().norm(x, norm)
        wide, name, cores = x.cast("f32"), self._prefix + norm.role, self._layout.cores
        members, runs = self._weights[f"{name}_groups"], list(norm.split.runs(cores))
        means = ops.dot(wide * wide, members, (1, 0)) / float(norm.size)
        if any(run.source % norm.size or run.length % norm.size for run in runs):
            means = self.sum_over_cores(means) * (norm.features / sum(run.length for run in runs))
        factors = ops.dot((means + max(norm.epsilon, _LEAST_MEAN)).apply("Rsqrt"), members, (1, 1))
        return (wide * factors * self._weights[name].broadcast(x.sizes, [1])).cast(x.dtype)

    def project(self, x: Value, projection: Projection) -> Sequence[Value]:
        parts, x = Joined.of(projection), x.cast("f32" if projection.is_router else self._layout.dtype)
        if projection.stacks:
            multiply = self._experts.outward if projection.is_output else self._experts.inward
            return [multiply(x, joined.name) for joined in parts]
        products = [self._product(x, joined) for joined in parts]
        if projection.is_output and not projection.is_partial:
            products = [self.sum_over_cores(products[0])]
        products = [self._biased(each, joined.name) for each, joined in zip(products, parts, strict=True)]
        if len(parts) == len(projection.matrices):
            return products
        return _parts(products[0], [matrix.split.share(self._layout.cores) for matrix in projection.matrices])

    def sum_over_cores(self, x: Value) -> Value:
        return ops.sum_over_cores(x.reshape(1, *x.sizes), self._layout.cores).reshape(*x.sizes)

    def embeddings(self) -> tuple[Value, Value]:
        return self._embeddings[self._layer]

    def grow(self, queries: Value, block: Attention) -> Value:
        return (queries.cast("f32") * self._growths.broadcast(queries.sizes, [0])).cast(queries.dtype)

    def rotate(self, heads: Sequence[Value], block: Attention) -> Sequence[Value]:
        assert block.rope is not None
        cos, sin = _parts(self._turns[block.rope], [block.rotary_dim // 2] * 2)
        return [attention.rotate(self._heads(each, block), cos, sin) for each in heads]

    def attend(self, heads: Sequence[Value], block: Attention) -> Value:
        queries, *new = (self._heads(each, block) for each in heads)
        layer = self._layout.model.keys_of(self._layer) if block.shares_keys else self._layer
        names, lists = (
            (f"{layer}.keys", f"{layer}.values"),
            self._lists[self._layout.pool.group_of(block.window)],
        )
        if new:
            self._new[layer] = new[0], new[1]
            self.written |= {
                name: with_cells(self._caches[name], lists.cells, each)
                for name, each in zip(names, new, strict=True)
            }
        pools, sinks = (
            (self._caches[names[0]], self._caches[names[1]]),
            self._weights.get(f"{self._prefix}sinks"),
        )
        return lists.attend(
            queries / (1 / block.query_scale), self._new[layer], pools, block.score_cap, sinks
        )

    def convolve(
        self, parts: Sequence[Value], convolution: Convolution, activation: Activation | None
    ) -> Sequence[Value]:
        name, taps = f"{self._prefix}inputs", self._weights[self._prefix + convolution.weight.role]
        mixed, self.written[name] = self._convolving(ops.concatenate(parts, 1), self._caches[name], taps)
        mixed = self.plus(mixed, convolution.bias) if convolution.bias else mixed
        return _parts(
            self.activate(mixed, activation) if activation else mixed, [part.sizes[1] for part in parts]
        )

    def recur(
        self, heads: Sequence[Value], decays: Value, strengths: Value | None, recurrence: Recurrence
    ) -> Value:
        name, operands = f"{self._prefix}matrices", [*heads, decays, *filter(None, [strengths])]
        outputs, self.written[name] = self._recurring(operands, self._caches[name], recurrence)
        return outputs

    def experts(self, x: Value, shares: Value, block: Experts) -> Value:
        roles = (
            f"{joined.name}{suffix}"
            for each in block.expert.projections()
            for joined in Joined.of(each)
            for suffix in ("", "_scale", "_bias")
        )
        own = {role: weight for role in roles if (weight := self._weights.get(self._prefix + role))}
        self._experts = AllExperts(own, shares, block.scales_input)
        if gathers(self._layout, block, self._tokens):
            self._experts = ChosenExperts(own, shares, block.scales_input, block.router.experts_per_token)
        return block.expert.apply(self, x)

    def _heads(self, x: Value, block: Attention) -> Value:
        return x.reshape(self._tokens, 1, -1, block.head_dim)

    def _product(self, inputs: Value, joined: Joined) -> Value:
        """[tokens, outputs], without the bias."""
        weights, name, axes = self._weights, self._prefix + joined.name, (1, int(joined.projection.is_output))
        outputs = ops.dot(inputs, weights[name].cast(inputs.dtype), axes)
        if scale := weights.get(f"{name}_scale"):
            outputs = (outputs.cast("f32") * scale.broadcast(outputs.sizes, [1])).cast(inputs.dtype)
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


def _parts(x: Value, widths: Sequence[int]) -> list[Value]:
    return [x.narrow(1, sum(widths[:at]), width) for at, width in enumerate(widths)]
