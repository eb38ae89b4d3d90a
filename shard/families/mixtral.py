"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from dataclasses import replace

from shard.families import decoder, mistral, mixtures
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = mistral.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def build(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings)
    router = mixtures.router(settings, "num_local_experts", module="block_sparse_moe.gate")
    experts = mixtures.mixture(
        parts.mlp(GatedMlp, modules=("w1", "w3", "w2")), router, "block_sparse_moe.experts"
    )
    model = parts.model(replace(parts.attention, window=settings.optional_count("sliding_window")), experts)
    return replace(model, spellings=((".block_sparse_moe.", ".mlp."),))


FAMILY = decoder.Family(DEFAULTS, build)
