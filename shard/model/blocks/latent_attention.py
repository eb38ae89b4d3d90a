"""DeepSeek's attention: keys and values are expanded from a narrow vector, and all keys share their RoPE.

The cache holds the expanded heads, which cores can split, where each would need the narrow vector whole.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from shard.model.blocks.attention import Attention, pairs_apart
from shard.model.ops import Ops, V
from shard.model.splits import Whole
from shard.model.weights import Matrix, Norm, Projection, Rows, Weight

_EPSILON = 1e-6  # of the narrow vectors' norms, whatever the config says


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """`head_dim` is the larger of the two sizes below. Zeros fill the other kind of head."""

    FOLDS_NORM = False

    key_dim: int
    value_dim: int
    query_rank: int | None  # None where queries come straight from the input
    kv_rank: int
    pairs_are_neighbours: bool

    @property
    def turned(self) -> dict[str, int]:
        return {"q": self.key_dim, "k_rope": self.rotary_dim, "k_rope_bias": self.rotary_dim}

    @cached_property
    def narrowing(self) -> Projection:
        module, rank, size = "self_attn.kv_a_proj_with_mqa", self.kv_rank, self.kv_rank + self.rotary_dim
        matrices = [
            Matrix("kv_narrow", module, Whole(rank), Rows(size, range(rank))),
            Matrix("k_rope", module, Whole(self.rotary_dim), Rows(size, self._turning(rank))),
        ]
        if self.query_rank:
            matrices.append(Matrix("q_narrow", "self_attn.q_a_proj", Whole(self.query_rank)))
        return Projection(tuple(matrices), self.hidden_size, self.qkv_bias)

    @cached_property
    def queries(self) -> Projection:
        """What RoPE turns is stored last in each head, and comes first in ours."""
        still, module = self.key_dim - self.rotary_dim, "q_b_proj" if self.query_rank else "q_proj"
        rows = Rows(self.key_dim, (*self._turning(still), *range(still)))
        matrix = Matrix("q", f"self_attn.{module}", replace(self.query_heads, size=self.key_dim), rows)
        return Projection((matrix,), self.query_rank or self.hidden_size)

    @cached_property
    def widening(self) -> Projection:
        still = self.key_dim - self.rotary_dim
        size = still + self.value_dim
        matrices = (
            Matrix(role, "self_attn.kv_b_proj", replace(self.kv_heads, size=len(picks)), Rows(size, picks))
            for role, picks in (("k", range(still)), ("v", range(still, size)))
        )
        return Projection(tuple(matrices), self.kv_rank)

    @cached_property
    def output(self) -> Projection:
        matrix = Matrix("o", self.modules[3], replace(self.query_heads, size=self.value_dim))
        return Projection((matrix,), self.hidden_size, self.output_bias, is_output=True)

    @cached_property
    def narrow_norms(self) -> tuple[Norm, ...]:
        ranks = (("kv", self.kv_rank), ("q", self.query_rank))
        return tuple(
            Norm(f"{role}_narrow_norm", f"self_attn.{role}_a_layernorm", rank, _EPSILON)
            for role, rank in ranks
            if rank
        )

    def own_weights(self) -> tuple[Weight, ...]:
        return *self.narrow_norms, self.narrowing, self.queries, self.widening, self.output

    def attended(self, ops: Ops[V], x: V) -> V:
        size, turning = self.head_dim, self.rotary_dim
        narrow, shared, *narrow_queries = ops.project(x, self.narrowing)
        if narrow_queries:
            x = ops.norm(narrow_queries[0], self.narrow_norms[1])
        queries = ops.resize(ops.project(x, self.queries)[0], self.key_dim, size)
        keys, values = ops.project(ops.norm(narrow, self.narrow_norms[0]), self.widening)
        keys = ops.resize(keys, self.key_dim - turning, size, turning)
        keys = keys + ops.repeat(ops.resize(shared, turning, size), keys, size)
        heads = [*ops.rotate([queries, keys], self), ops.resize(values, self.value_dim, size)]
        return ops.resize(ops.attend(heads, self), size, self.value_dim)

    def _turning(self, first: int) -> tuple[int, ...]:
        order = pairs_apart(self.rotary_dim) if self.pairs_are_neighbours else range(self.rotary_dim)
        return tuple(first + at for at in order)
