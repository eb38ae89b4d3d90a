"""Granite 3's dense models: Llama with four scales of its own."""

from dataclasses import replace

from shard.families import llama
from shard.families.architecture import Architecture
from shard.families.common import DEFAULTS, Family
from shard.families.settings import Settings

_SCALES = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")


def build(settings: Settings) -> Architecture:
    return replace(
        llama.build(settings),
        embedding_scale=settings.number("embedding_multiplier"),
        residual_scale=settings.number("residual_multiplier"),
        query_scale=settings.number("attention_multiplier"),
        logit_scale=1 / settings.number("logits_scaling"),
    )


FAMILY = Family(DEFAULTS | dict.fromkeys(_SCALES, 1.0), build)
