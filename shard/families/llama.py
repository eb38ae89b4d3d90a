"""Llama 1 to 3, and the many models that share its shape, such as SmolLM2 and TinyLlama."""

from shard.families import decoder
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.mlp import GatedMlp


def build(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings)
    return parts.model(parts.biased_attention(), parts.mlp(GatedMlp, mlp_bias=settings.switch("mlp_bias")))


FAMILY = decoder.Family(decoder.DEFAULTS, build)
