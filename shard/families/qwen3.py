"""Qwen3's dense models: each head's queries and keys are normed."""

from shard.families import decoder, qwen2
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def build(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings)
    mixers = qwen2.windowed(settings, parts.normed(parts.biased_attention()))
    return parts.model(mixers, parts.mlp(GatedMlp))


FAMILY = decoder.Family(DEFAULTS, build)
