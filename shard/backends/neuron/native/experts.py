"""Experts in a graph, whose shapes are fixed. No token is ever dropped.

A few tokens each gather their own experts' weights. Many tokens all pass through every expert, where a share
of 0 takes no effect. Either way a token's experts lie side by side, as one wide MLP.
"""

from collections.abc import Mapping

from shard.backends.neuron.native import ops
from shard.backends.neuron.native.layout import INT8_MAX
from shard.backends.neuron.native.ops import Value


class AllExperts:
    """`weights` are the layer's, by role. An expert's matrix is [the core's features, hidden size]."""

    def __init__(self, weights: Mapping[str, Value], shares: Value, scales_input: bool) -> None:
        self._weights, self._scales_input = weights, scales_input
        self._all_shares = self._shares = shares

    def inward(self, x: Value, role: str) -> Value:
        products = self._in(x, self._weights[role])
        if scale := self._weights.get(f"{role}_scale"):
            products = (products.cast("f32") * self._for_tokens(scale)).cast(x.dtype)
        if self._scales_input:
            products = self._weighed(products)
        bias = self._weights.get(f"{role}_bias")
        return products + self._for_tokens(bias) if bias else products

    def outward(self, x: Value, role: str) -> Value:
        x, scale = x if self._scales_input else self._weighed(x), self._weights.get(f"{role}_scale")
        if scale:  # in two factors, since in float16 the whole would make `x` too small
            x = (x.cast("f32") * self._for_tokens(scale * float(INT8_MAX))).cast(x.dtype)
        products = self._out(x, self._weights[role])
        if scale:
            products /= float(INT8_MAX)
        bias = self._weights.get(f"{role}_bias")
        return products + ops.dot(self._all_shares.cast(x.dtype), bias, (1, 0)) if bias else products

    def _weighed(self, x: Value) -> Value:
        return x * ops.repeat(self._shares.cast(x.dtype), x.sizes[1])

    def _in(self, x: Value, weight: Value) -> Value:
        return ops.dot(x, weight.cast(x.dtype).reshape(-1, x.sizes[1]), (1, 1))

    def _out(self, x: Value, weight: Value) -> Value:
        return ops.dot(x, weight.cast(x.dtype).reshape(x.sizes[1], -1), (1, 0))

    def _for_tokens(self, by_expert: Value) -> Value:
        flat = by_expert.reshape(-1)
        return flat.broadcast((self._shares.sizes[0], *flat.sizes), [1])


class ChosenExperts(AllExperts):
    def __init__(self, weights: Mapping[str, Value], shares: Value, scales_input: bool, count: int) -> None:
        super().__init__(weights, shares, scales_input)
        self._tokens, experts = shares.sizes
        _, chosen = ops.top_k(ops.maximum(shares, shares * -1.0).reshape(1, -1, experts), count)
        sizes = (1, self._tokens, count, experts)
        is_own = chosen.broadcast(sizes, [0, 1, 2]).compare("EQ", ops.iota(shares.scribe, sizes, 3, "u32"))
        self._shares = (shares.broadcast(sizes, [1, 3]) * is_own.cast("f32")).sum(3).reshape(-1, count)
        # Among NaNs the best may be padding, and an index out of range would stop the runtime.
        self._chosen = ops.minimum(chosen.cast("f32"), experts - 1.0).cast("s32").reshape(-1)

    def _in(self, x: Value, weight: Value) -> Value:
        return ops.batched(self._gathered(weight, x.dtype), x.reshape(self._tokens, 1, -1, 1)).reshape(
            self._tokens, -1
        )

    def _out(self, x: Value, weight: Value) -> Value:
        return ops.batched(x.reshape(self._tokens, 1, 1, -1), self._gathered(weight, x.dtype)).reshape(
            self._tokens, -1
        )

    def _for_tokens(self, by_expert: Value) -> Value:
        return by_expert.take(0, self._chosen).reshape(self._tokens, -1)

    def _gathered(self, weight: Value, dtype: str) -> Value:
        return weight.take(0, self._chosen).cast(dtype).reshape(self._tokens, 1, -1, weight.sizes[2])
