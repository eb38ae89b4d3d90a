"""A mixture of experts. Every core holds some of each expert's features, so any number of cores will do."""

from dataclasses import dataclass
from functools import cached_property

from shard.model.blocks.base import Block
from shard.model.blocks.mlp import Mlp
from shard.model.blocks.router import Router
from shard.model.ops import Ops, V
from shard.model.splits import Whole
from shard.model.weights import Matrix, Projection, Weight


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    """The sum of the chosen experts' outputs by their shares, and of the shared expert's."""

    FOLDS_NORM = False

    router: Router
    expert: Mlp  # what each of them is. Its norm is applied once for all
    scales_input: bool = False  # a share multiplies the expert's input in place of its output
    shared: Mlp | None = None  # which every token passes through
    shared_gate: str = ""  # a module with one output, whose sigmoid multiplies the shared expert's
    latent: tuple[str, ...] = ()  # the modules to the experts' own hidden size and back, if they have one
    latent_bias: bool = False

    @cached_property
    def gate(self) -> Projection:
        return Projection((Matrix("shared_share", self.shared_gate, Whole(1)),), self.hidden_size)

    @cached_property
    def around(self) -> tuple[Projection, ...]:
        if not self.latent:
            return ()
        hidden, narrow, is_biased = self.hidden_size, self.expert.hidden_size, self.latent_bias
        inward, outward = map(
            Matrix, ("latent_in", "latent_out"), self.latent, (Whole(narrow), Whole(hidden))
        )
        return Projection((inward,), hidden, is_biased), Projection(
            (outward,), narrow, is_biased, is_partial=True
        )

    def own_weights(self) -> tuple[Weight, ...]:
        parts = filter(None, (self.router, self.expert, self.shared))
        gates = [self.gate] if self.shared_gate else []
        return (*(weight for part in parts for weight in part.weights()), *gates, *self.around)

    def apply(self, ops: Ops[V], x: V) -> V:
        routed = ops.norm(x, self.expert.norm) if self.expert.norm else x
        if self.latent:
            (routed,) = ops.project(routed, self.around[0])
        mixed = ops.experts(routed, self.router.run(ops, x), self)
        if self.latent:
            (mixed,) = ops.project(mixed, self.around[1])
        if self.shared:
            common = self.shared.run(ops, x)
            if self.shared_gate:
                common = common * ops.repeat(ops.activate(ops.project(x, self.gate)[0], "sigmoid"), common)
            mixed = mixed + common
        return ops.sum_over_cores(mixed)
