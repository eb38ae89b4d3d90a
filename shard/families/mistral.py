"""Mistral 7B, Nemo, Small and Ministral 8B: a sliding window, and a head size of their own."""

from shard.families import decoder
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = decoder.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def build(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings)
    mixers = decoder.windowed(
        settings, parts.attention, settings.optional_count("sliding_window"), lambda _: True
    )
    return parts.model(mixers, parts.mlp(GatedMlp))


FAMILY = decoder.Family(DEFAULTS, build)
