"""The gated delta rule of Qwen3-Next and Qwen3.5: each token corrects what the state gives for its key."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from shard.model.blocks.recurrent import Recurrent
from shard.model.ops import Ops, V
from shard.model.splits import Chain, Heads
from shard.model.weights import Matrix, Norm, Projection, Rows, Weight

_LEAST_SQUARE = 1e-6  # added to the squared length of a query or a key


@dataclass(frozen=True, kw_only=True)
class GatedDelta(Recurrent):
    is_stored_by_key: bool = False  # in two tensors, each with all that belongs to a key head side by side

    @cached_property
    def inputs(self) -> Projection:
        keys, values = self.recurrence
        wide, narrow = {"q": keys, "k": keys, "v": values, "z": values}, dict.fromkeys("ba", self.by_head)
        if self.is_stored_by_key:
            matrices = [*self._by_key(wide), *self._by_key(narrow)]
        else:
            matrices = [
                Matrix(role, f"{self.module}.in_proj_{'qkv' if role in 'qkv' else role}", split)
                for role, split in (wide | narrow).items()
            ]
        return Projection(tuple(matrices), self.hidden_size)

    @cached_property
    def output_norm(self) -> Norm:
        return Norm("output_norm", f"{self.module}.norm", self.value_dim, self.output_epsilon)

    @cached_property
    def convolved(self) -> Chain:
        keys, values = self.recurrence
        return Chain((keys, keys, values))

    @cached_property
    def unit_norms(self) -> tuple[Norm, Norm]:
        """They give a key the length 1, and a query that over the root of its size."""
        size = self.key_dim
        epsilon = _LEAST_SQUARE / size
        return Norm("q_norm", "", size, epsilon, 1 / size), Norm("k_norm", "", size, epsilon, size**-0.5)

    def own_weights(self) -> tuple[Weight, ...]:
        return *super().own_weights(), *self.unit_norms

    def apply(self, ops: Ops[V], x: V) -> V:
        *heads, gate, strengths, steps = ops.project(x, self.inputs)
        heads = list(ops.convolve(heads, self.convolution, self.mixer_activation))
        heads[:2] = map(ops.norm, heads, self.unit_norms)
        decays = ops.times(self.steps(ops, steps), self.rates)
        mixed = ops.recur(heads, decays, ops.activate(ops.widen(strengths), "sigmoid"), self.recurrence)
        gated = ops.norm(mixed, self.output_norm) * ops.activate(ops.widen(gate), "silu")
        return ops.project(gated, self.output)[0]

    def _by_key(self, splits: dict[str, Heads]) -> list[Matrix]:
        module = f"{self.module}.in_proj_{''.join(splits)}"
        edges = list(accumulate((split.features // self.key_heads for split in splits.values()), initial=0))
        return [
            Matrix(role, module, split, Rows(edges[-1], range(*bounds)))
            for (role, split), bounds in zip(splits.items(), pairwise(edges), strict=True)
        ]
