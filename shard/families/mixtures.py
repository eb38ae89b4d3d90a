"""The parts of a mixture of experts that families share."""

from dataclasses import replace
from typing import Any

from shard.families.settings import Settings
from shard.model.blocks.experts import Experts
from shard.model.blocks.mlp import Mlp
from shard.model.blocks.router import Router
from shard.model.weights import Stacks

_MOST_EXPERTS = 4096


def router(
    settings: Settings, count_key: str, chosen_key: str = "num_experts_per_tok", **features: Any
) -> Router:
    """For several families, transformers saves `count_key` as num_local_experts."""
    count = settings.count(settings.first_given("num_local_experts", count_key), most=_MOST_EXPERTS)
    chosen = settings.count(chosen_key, most=count)
    return Router(
        hidden_size=settings.count("hidden_size"), experts=count, experts_per_token=chosen, **features
    )


def grouped_router(settings: Settings, module: str) -> Router:
    """DeepSeek-V3's: a sigmoid, a bias for choosing, groups and a scale."""
    settings.require("topk_method", "noaux_tc")
    settings.require("scoring_func", "sigmoid")
    groups = settings.count("n_group")
    routing = router(
        settings,
        "n_routed_experts",
        module=module,
        scoring="sigmoid",
        choice_bias=f"{module}.e_score_correction_bias",
        groups=groups,
        groups_per_token=settings.count("topk_group", most=groups),
        renormalises=settings.switch("norm_topk_prob"),
        share_scale=settings.number("routed_scaling_factor"),
    )
    size, rest = divmod(routing.experts, groups)
    if rest or size < min(groups, 2) or size * routing.groups_per_token < routing.experts_per_token:
        settings.refuse("n_group", groups)
    return routing


def mixture(mlp: Mlp, routing: Router, home: str = "mlp.experts", **features: Any) -> Experts:
    """Each expert is like `mlp`, whose norm comes before them all. `home` is the module that holds them."""
    stacks = Stacks(routing.experts, f"{home}.{'_'.join(mlp.ROLES)}_proj", f"{home}.down_proj")
    expert = replace(within(mlp, f"{home}.{{}}"), norm=None, is_partial=True, stacks=mlp.stacks or stacks)
    return Experts(hidden_size=routing.hidden_size, norm=mlp.norm, router=routing, expert=expert, **features)


def shared(mlp: Mlp, home: str, size: int) -> Mlp:
    """The expert that every token passes through."""
    return replace(
        within(mlp, home), intermediate_size=size, norm=None, role_prefix="shared_", is_partial=True
    )


def within(mlp: Mlp, home: str) -> Mlp:
    return replace(mlp, modules=tuple(f"{home}.{module.rpartition('.')[2]}" for module in mlp.modules))
