"""Qwen3's dense models: each head's queries and keys are normed."""

from dataclasses import replace

from shard.families import qwen2
from shard.families.architecture import Architecture
from shard.families.common import Family, decoder
from shard.families.settings import Settings


def build(settings: Settings) -> Architecture:
    biased = settings.switch("attention_bias")
    return replace(
        decoder(settings), layers=qwen2.layers(settings), qk_norms=True, qkv_bias=biased, output_bias=biased
    )


FAMILY = Family(qwen2.DEFAULTS | {"head_dim": 128}, build)
