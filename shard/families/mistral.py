"""Mistral 7B, Nemo, Small and Ministral 8B: a sliding window, and a head size of their own."""

from dataclasses import replace

from shard.families import common
from shard.families.architecture import Architecture
from shard.families.settings import Settings

DEFAULTS = common.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def build(settings: Settings) -> Architecture:
    layers = common.windows_by_layer(settings, settings.optional_count("sliding_window"), lambda _: True)
    return replace(common.decoder(settings), layers=layers)


FAMILY = common.Family(DEFAULTS, build)
