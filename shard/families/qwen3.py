"""Qwen3's dense models: each head's queries and keys are normed."""

from dataclasses import replace

from shard.families import decoder, qwen2
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.mlp import GatedMlp


def build(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings)
    mixers = qwen2.windowed(settings, replace(parts.biased_attention(), qk_norms=True))
    return parts.model(mixers, parts.mlp(GatedMlp))


FAMILY = decoder.Family(qwen2.DEFAULTS | {"head_dim": 128}, build)
