"""Chooses each token's experts, and says what share each has in its output."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from shard.model.blocks.base import Block
from shard.model.ops import Ops, V
from shard.model.splits import Whole
from shard.model.weights import Matrix, Projection, Vector, Weight

_EXCLUDED = 1e4  # what an expert's rank loses outside the chosen groups
_LEAST_SUM = 1e-20


@dataclass(frozen=True, kw_only=True)
class Router(Block):
    """It gives a feature for each expert, in float32: the share, which is 0 for those that are not chosen."""

    experts: int
    experts_per_token: int
    module: str = "mlp.gate"
    router_bias: bool = False
    score_scale: float = 1.0
    router_cap: float | None = None
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: str = ""  # a tensor that is added to the shares only to rank them
    groups: int = 1  # of neighbouring experts. A token chooses within those whose two best rank highest
    groups_per_token: int = 1
    renormalises: bool = True  # whether the chosen shares are scaled to sum to 1
    share_scale: float = 1.0
    expert_scales: str = ""  # a tensor with a last factor for each share

    @cached_property
    def scorer(self) -> Projection:
        matrix = Matrix("router", self.module, Whole(self.experts))
        return Projection((matrix,), self.hidden_size, self.router_bias, is_router=True)

    @cached_property
    def vectors(self) -> dict[str, Vector]:
        tensors = {"choice_bias": self.choice_bias, "expert_scales": self.expert_scales}
        return {role: Vector(role, name, Whole(self.experts)) for role, name in tensors.items() if name}

    def own_weights(self) -> tuple[Weight, ...]:
        return self.scorer, *self.vectors.values()

    def apply(self, ops: Ops[V], x: V) -> V:
        (scores,) = ops.project(x, self.scorer)
        if self.score_scale != 1:
            scores = scores * self.score_scale
        if self.router_cap:
            scores = ops.soft_cap(scores, self.router_cap)
        shares = ops.activate(scores, self.scoring)
        ranks = ops.plus(shares, self.vectors["choice_bias"]) if self.choice_bias else scores
        if self.groups_per_token < self.groups:
            size = self.experts // self.groups
            by_group = ops.total(ranks * ops.top(ranks, 2, size), size)
            ranks = ranks + (ops.top(by_group, self.groups_per_token * size, self.experts) + -1.0) * _EXCLUDED
        shares = shares * ops.top(ranks, self.experts_per_token, self.experts)
        if self.renormalises:
            shares = shares / (ops.total(shares, self.experts) + _LEAST_SUM)
        if self.share_scale != 1:
            shares = shares * self.share_scale
        return ops.times(shares, self.vectors["expert_scales"]) if self.expert_scales else shares
