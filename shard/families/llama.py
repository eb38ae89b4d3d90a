"""Llama 1 to 3, and the many models that share its shape, such as SmolLM2 and TinyLlama."""

from dataclasses import replace

from shard.families.architecture import Architecture
from shard.families.common import DEFAULTS, Family, decoder
from shard.families.settings import Settings


def build(settings: Settings) -> Architecture:
    biased = settings.switch("attention_bias")
    return replace(
        decoder(settings), qkv_bias=biased, output_bias=biased, mlp_bias=settings.switch("mlp_bias")
    )


FAMILY = Family(DEFAULTS, build)
