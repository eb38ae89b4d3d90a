"""The graph of all layers. Its shape makes it a prompt, append, decode or verify graph.

It takes embeddings, writes the cache, and leaves the last hidden states on the device for a head.
"""

from shard.backends.neuron.native import attention, ops
from shard.backends.neuron.native.cache import declare_caches, with_cells
from shard.backends.neuron.native.experts import expert_shares
from shard.backends.neuron.native.graph import Graph
from shard.backends.neuron.native.layout import SUMMED, Layout
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.shapes import Shape

Weights = dict[str, Value]  # one layer's, by role

_ACTIVATIONS = {"silu": ops.silu, "gelu_tanh": ops.gelu_tanh}


def write_trunk(graph: Graph, layout: Layout, shape: Shape) -> None:
    _Trunk(graph, layout, shape).write()


class _Trunk:
    """Hidden states are [rows, width, hidden size]. Attention puts the width first, as the cache does."""

    def __init__(self, graph: Graph, layout: Layout, shape: Shape) -> None:
        self._graph, self._layout, self._shape = graph, layout, shape
        self._model = model = layout.model
        kind, rows, width, extent = shape
        self._embeddings = graph.fed("embeddings", layout.dtype, rows, width, model.hidden_size)
        self._cells = graph.fed("cells", "s32", width * rows, 1)
        # A prompt starts its slot, so it reads no cache. An append reads one slot among several.
        held = graph.fed("held", "s32", rows) if kind != "prompt" else None
        self._slot = graph.fed("slot", "s32", 1) if kind == "append" and layout.slots > 1 else None
        turns = (width, rows, model.rotary_dim // 2)
        self._turns = {
            rope: graph.fed(f"rope{rope}", layout.dtype, 2, *turns)
            for rope in sorted({layer.rope for layer in model.layers if layer.rope is not None})
        }
        adapters = graph.fed("adapters", "s32", rows) if layout.adapted else None  # 0 is the base model
        self._own_bands = {role: self._own_band(adapters, role) for role in layout.adapted if adapters}
        self._caches = declare_caches(graph, layout, extent)
        self._weights = [
            {role: graph.weight(f"{index}.{role}", spec) for role, spec in layout.layer_weights.items()}
            for index in range(model.num_layers)
        ]
        windows = dict.fromkeys(layer.window for layer in model.layers)
        self._sees_new = {w: attention.visible_among_new(graph.scribe, rows, width, w) for w in windows}
        self._sees_cache = {w: attention.visible_in_cache(held, width, extent, w) for w in windows if held}
        self._written: dict[str, Value] = {}

    def write(self) -> None:
        states = self._embeddings
        for index, weights in enumerate(self._weights):
            attended = self._attention(index, self._norm(states, weights, "attention_norm"))
            states = self._add_block(states, attended, weights, "o_bias", "attention_post_norm")
            expanded = self._mlp(weights, self._norm(states, weights, "mlp_norm"))
            states = self._add_block(states, expanded, weights, "down_bias", "mlp_post_norm")
        states = states.reshape(-1, self._model.hidden_size)
        # A NaN or an infinity among a token's values reaches every dimension of its state, so one shows it.
        self._graph.output("probe", "host", states.narrow(1, 0, 1).cast("f32"))
        self._graph.output("states", "state", states)
        for name, cache in self._written.items():
            self._graph.update(name, cache)

    def _attention(self, index: int, states: Value) -> Value:
        model, weights, layer = self._model, self._weights[index], self._model.layers[index]
        _, rows, width, _ = self._shape
        queries, keys, values = self._heads(weights, states)
        if layer.rope is not None:
            cos, sin = (self._turns[layer.rope].narrow(0, at, 1).reshape(width, rows, -1) for at in (0, 1))
            queries, keys = attention.rotate(queries, cos, sin), attention.rotate(keys, cos, sin)
        names = f"{index}.keys", f"{index}.values"
        sources = [attention.Source(keys, values, self._sees_new[layer.window])]
        if self._sees_cache:
            old_keys, old_values = (self._rows_of(self._caches[name]) for name in names)
            sources.insert(0, attention.Source(old_keys, old_values, self._sees_cache[layer.window]))
        mixed = attention.attend(queries / (1 / model.query_scale), sources, model.score_cap)
        for name, new in zip(names, (keys, values), strict=True):
            self._written[name] = with_cells(self._caches[name], self._cells, new)
        projected = self._project(mixed.reshape(width * rows, -1), weights, "o")
        return projected.reshape(width, rows, -1).permute(1, 0, 2)

    def _heads(self, weights: Weights, states: Value) -> list[Value]:
        """Queries, keys and values."""
        layout, size = self._layout, self._model.head_dim
        _, rows, width, _ = self._shape
        fused = self._project(states.permute(2, 1, 0).reshape(-1, width * rows), weights, "qkv", axis=0)
        parts, start = [], 0
        for role, count in (("q", layout.query_heads), ("k", layout.kv_heads), ("v", layout.kv_heads)):
            heads = fused.narrow(1, start * size, count * size)
            if f"{role}_norm" in weights:
                heads = self._norm(heads.reshape(-1, count, size), weights, f"{role}_norm")
            parts.append(heads.reshape(width, rows, count, size))
            start += count
        return parts

    def _rows_of(self, cache: Value) -> Value:
        return cache.take(1, self._slot) if self._slot else cache

    def _mlp(self, weights: Weights, states: Value) -> Value:
        model = self._model
        tokens = states.reshape(-1, model.hidden_size)
        gate = _ACTIVATIONS[model.activation](self._project(tokens, weights, "gate"))
        inner = gate * self._project(tokens, weights, "up")
        if model.experts:  # they lie side by side, as one wide MLP
            shares = expert_shares(tokens, weights["router"], model.experts_per_token)
            inner *= shares.broadcast((*shares.sizes, self._layout.inner), [0, 1]).reshape(*inner.sizes)
        return self._project(inner, weights, "down").reshape(*states.sizes)

    def _add_block(self, states: Value, partial: Value, weights: Weights, bias: str, norm: str) -> Value:
        """Finish a block, of whose output each core has a part."""
        output = ops.sum_over_cores(partial, self._layout.cores)
        if bias in weights:
            output += weights[bias].broadcast(output.sizes, [2])
        if norm in weights:
            output = self._norm(output, weights, norm)
        if self._model.residual_scale != 1:
            output *= self._model.residual_scale
        return output + states

    def _norm(self, value: Value, weights: Weights, role: str) -> Value:
        return ops.rms_norm(value, weights[role], self._model.norm_epsilon)

    def _project(self, inputs: Value, weights: Weights, role: str, axis: int = 1) -> Value:
        """[tokens, outputs], from a matrix whose `axis` has the inputs. A summed one's bias comes later."""
        inputs_axis = int(role in SUMMED)
        outputs = ops.dot(inputs, weights[role].cast(inputs.dtype), (axis, inputs_axis))
        if scale := weights.get(f"{role}_scale"):
            outputs = (outputs.cast("f32") * scale.broadcast(outputs.sizes, [1])).cast(inputs.dtype)
        if role not in SUMMED and (bias := weights.get(f"{role}_bias")):
            outputs += bias.broadcast(outputs.sizes, [1])
        if is_own := self._own_bands.get(role):
            low = ops.dot(inputs, weights[f"{role}_lora_a"], (axis, inputs_axis))
            low = ops.where(is_own, low.reshape(*is_own.sizes), 0.0).reshape(*low.sizes)
            outputs += ops.dot(low, weights[f"{role}_lora_b"], (1, inputs_axis))
        return outputs

    def _own_band(self, adapters: Value, role: str) -> Value:
        """For each token and rank, whether the rank belongs to the token's adapter."""
        _, rows, width, _ = self._shape
        count, rank = self._layout.config.max_loras, self._layout.config.max_lora_rank
        tokens, row_axis = ((width, rows), 1) if role in ("qkv", "o") else ((rows, width), 0)
        sizes = (*tokens, self._layout.ranks(role) // (count * rank), count, rank)
        band, own = ops.iota(adapters.scribe, sizes, 3) + 1, adapters.broadcast(sizes, [row_axis])
        return (band >= own) & (own >= band)
