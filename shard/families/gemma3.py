"""Gemma 3's text model: Gemma 2 with normed queries and keys, and a second RoPE for the windowed layers."""

from dataclasses import replace

from shard.families import decoder, gemma2
from shard.families.settings import Config, Settings
from shard.model.architecture import Architecture

DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


def build(settings: Settings) -> Architecture:
    if cap := settings.get("attn_logit_softcapping"):  # transformers reads it, and then does not apply it
        settings.refuse("attn_logit_softcapping", cap)
    model = gemma2.build(settings, settings.count("sliding_window_pattern"), _rope_sections(settings))
    return model.with_mixers(lambda _, mixer: replace(mixer, qk_norms=True, rope=1 if mixer.window else 0))


def _rope_sections(settings: Settings) -> list[Config]:
    """For the layers that see everything, then for those with a window."""
    by_kind = Settings(settings.section("rope_parameters"), {})
    if strays := settings.section("rope_parameters").keys() - {"full_attention", "sliding_attention"}:
        settings.refuse("rope_parameters", sorted(strays))
    full = by_kind.section("full_attention") | settings.section("rope_scaling")
    return [
        {"rope_theta": settings.number("rope_theta")} | full,
        {"rope_theta": settings.number("rope_local_base_freq")} | by_kind.section("sliding_attention"),
    ]


FAMILY = decoder.Family(DEFAULTS, build)
