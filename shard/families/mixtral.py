"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from dataclasses import replace

from shard.families import decoder, mistral
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.experts import Experts
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = mistral.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def build(settings: Settings) -> Architecture:
    parts, count = decoder.Parts(settings), settings.count("num_local_experts", most=256)
    mlp = parts.mlp(GatedMlp)
    experts = Experts(
        hidden_size=mlp.hidden_size,
        norm=mlp.norm,
        experts=count,
        experts_per_token=settings.count("num_experts_per_tok", most=count),
        expert=replace(mlp, norm=None),
    )
    return parts.model(replace(parts.attention, window=settings.optional_count("sliding_window")), experts)


FAMILY = decoder.Family(DEFAULTS, build)
