"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from dataclasses import replace

from shard.families import mistral
from shard.families.architecture import Architecture
from shard.families.common import Family, decoder, uniform_window
from shard.families.settings import Settings

DEFAULTS = mistral.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def build(settings: Settings) -> Architecture:
    experts = settings.count("num_local_experts", most=256)
    return replace(
        decoder(settings),
        layers=uniform_window(settings),
        experts=experts,
        experts_per_token=settings.count("num_experts_per_tok", most=experts),
    )


FAMILY = Family(DEFAULTS, build)
