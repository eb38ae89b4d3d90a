"""Granite 3's dense models: Llama with four scales of its own."""

from dataclasses import replace

from shard.families import decoder, llama
from shard.families.settings import Settings
from shard.model.architecture import Architecture, Embedding

_SCALES = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
DEFAULTS = decoder.DEFAULTS | dict.fromkeys(_SCALES, 1.0)


def scaled(settings: Settings, model: Architecture) -> Architecture:
    query_scale = settings.number("attention_multiplier")
    model = model.with_mixers(lambda _, mixer: replace(mixer, query_scale=query_scale))
    return replace(
        model,
        embedding=Embedding(scale=settings.number("embedding_multiplier")),
        residual_scale=settings.number("residual_multiplier"),
        head=replace(model.head, scale=1 / settings.number("logits_scaling")),
    )


FAMILY = decoder.Family(DEFAULTS, lambda settings: scaled(settings, llama.build(settings)))
