"""Attention with grouped queries: softmax(cap(q . k * query_scale)) weighs the values."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from shard.model.blocks.base import Block
from shard.model.ops import Ops, V
from shard.model.splits import Heads
from shard.model.states import PerToken
from shard.model.weights import Matrix, Norm, Projection, Rows, Vector, Weight

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    query_scale: float
    is_causal: bool = True  # otherwise a token sees its whole text, which comes in one call
    window: int | None = None  # a token sees this many positions, its own included; None is all
    is_chunked: bool = False  # the window does not slide, but begins anew at each multiple of its length
    rope: int | None = None  # an index into Architecture.ropes
    rotary_dim: int = 0  # the leading dimensions of a head that RoPE turns
    score_cap: float | None = None
    has_sinks: bool = False  # each head has a learnt score, which takes part in the softmax with no value
    shares_keys: bool = False  # it reads the keys and values of the last layer with this window that has some
    growth_rate: float = 0.0  # see `growths`
    growth_period: int = 1
    growth_lead: int = 0
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: tuple[Norm, ...] = ()  # of the queries, the keys and the values, as far as they go
    modules: tuple[str, ...] = tuple(f"self_attn.{role}_proj" for role in "qkvo")
    rows: tuple[Rows | None, ...] = (None, None, None)  # of the first three

    @cached_property
    def query_heads(self) -> Heads:
        return Heads(self.num_kv_heads, self.head_dim, self.num_heads)

    @cached_property
    def kv_heads(self) -> Heads:
        return Heads(self.num_kv_heads, self.head_dim)

    @cached_property
    def qkv(self) -> Projection:
        splits = (self.query_heads,) if self.shares_keys else (self.query_heads, self.kv_heads, self.kv_heads)
        matrices = map(Matrix, "qkv", self.modules, splits, self.rows)
        return Projection(tuple(matrices), self.hidden_size, self.qkv_bias)

    @cached_property
    def output(self) -> Projection:
        matrix = Matrix("o", self.modules[3], self.query_heads)
        return Projection((matrix,), self.hidden_size, self.output_bias, is_output=True)

    @cached_property
    def sinks(self) -> Vector | None:
        return (
            Vector("sinks", "self_attn.sinks", replace(self.query_heads, size=1)) if self.has_sinks else None
        )

    @property
    def turned(self) -> dict[str, int]:
        """The roles of the weights whose outputs RoPE turns, each with the size of its heads."""
        return dict.fromkeys(("q", "k", "q_bias", "k_bias", "q_norm", "k_norm"), self.head_dim)

    def growths(self, positions: "ArrayLike") -> "NDArray[np.float32]":
        """What multiplies the queries at these positions, to keep attention sharp in a long text."""
        import numpy as np

        periods = (np.asarray(positions) + self.growth_lead) // self.growth_period
        return (1 + self.growth_rate * np.log1p(periods)).astype(np.float32)

    def first_seen(self, positions: "NDArray[np.int32]") -> "NDArray[np.int32]":
        """The earliest position that a token at each of these sees."""
        if not self.window:
            return positions * 0
        return (
            positions - positions % self.window if self.is_chunked else (positions - self.window + 1).clip(0)
        )

    def own_weights(self) -> tuple[Weight, ...]:
        return (*self.head_norms, self.qkv, self.output, *filter(None, [self.sinks]))

    def state(self) -> PerToken | None:
        return PerToken(self.kv_heads, self.window) if self.is_causal and not self.shares_keys else None

    def attended(self, ops: Ops[V], x: V) -> V:
        """What `output` takes."""
        heads = list(ops.project(x, self.qkv))
        heads[: len(self.head_norms)] = map(ops.norm, heads, self.head_norms)
        if self.growth_rate:
            heads[0] = ops.grow(heads[0], self)
        if self.rope is not None:
            heads[:2] = ops.rotate(heads[:2], self)
        return ops.attend(heads, self)

    def apply(self, ops: Ops[V], x: V) -> V:
        return ops.project(self.attended(ops, x), self.output)[0]


def pairs_apart(size: int) -> tuple[int, ...]:
    """The order that gives our RoPE, which turns i with i + size / 2, a head that turns neighbours."""
    return (*range(0, size, 2), *range(1, size, 2))
