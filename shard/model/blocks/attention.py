"""Attention with grouped queries: softmax(cap(q . k * query_scale)) weighs the values."""

from dataclasses import dataclass
from functools import cached_property

from shard.model.blocks.base import Block, PerToken
from shard.model.ops import Ops, V
from shard.model.splits import Heads
from shard.model.weights import Matrix, Norm, Projection, Weight


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    query_scale: float
    is_causal: bool = True  # otherwise a token sees its whole text, which comes in one call
    window: int | None = None  # a token sees this many positions, its own included; None is all
    rope: int | None = None  # an index into Architecture.ropes
    rotary_dim: int = 0  # the leading dimensions of a head that RoPE turns
    score_cap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: bool = False  # on each head, of the same kind as `norm`
    modules: tuple[str, ...] = tuple(f"self_attn.{role}_proj" for role in "qkvo")

    @cached_property
    def query_heads(self) -> Heads:
        return Heads(self.num_kv_heads, self.head_dim, self.num_heads)

    @cached_property
    def kv_heads(self) -> Heads:
        return Heads(self.num_kv_heads, self.head_dim)

    @cached_property
    def qkv(self) -> Projection:
        splits = (self.query_heads, self.kv_heads, self.kv_heads)
        return Projection(tuple(map(Matrix, "qkv", self.modules, splits)), self.hidden_size, self.qkv_bias)

    @cached_property
    def output(self) -> Projection:
        matrix = Matrix("o", self.modules[3], self.query_heads)
        return Projection((matrix,), self.hidden_size, self.output_bias, is_output=True)

    @cached_property
    def head_norms(self) -> tuple[Norm, ...]:
        if not (self.qk_norms and self.norm):
            return ()
        return tuple(
            self.norm.like(role, f"self_attn.{role}", self.head_dim) for role in ("q_norm", "k_norm")
        )

    def own_weights(self) -> tuple[Weight, ...]:
        return (*self.head_norms, self.qkv, self.output)

    def state(self) -> PerToken | None:
        return PerToken(self.kv_heads, self.window) if self.is_causal else None

    def apply(self, ops: Ops[V], x: V) -> V:
        queries, keys, values = ops.project(x, self.qkv)
        if self.qk_norms:
            queries, keys = map(ops.norm, (queries, keys), self.head_norms)
        if self.rope is not None:
            queries, keys = ops.rotate(queries, keys, self)
        return ops.project(ops.attend(queries, keys, values, self), self.output)[0]
