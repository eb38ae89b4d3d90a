"""Gemma 3's text model: Gemma 2 with normed queries and keys, and a second RoPE for the windowed layers."""

from shard.families import decoder, gemma2
from shard.families.rope import sections_by_kind
from shard.families.settings import Settings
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
    parts = decoder.Parts(settings, norm_offset=1.0, has_rope=False)
    sections = sections_by_kind(settings, "rope_local_base_freq")
    mixers = gemma2.mixers(settings, parts, settings.count("sliding_window_pattern"))
    turned = [parts.with_rope(parts.normed(mixer), sections[bool(mixer.window)]) for mixer in mixers]
    return gemma2.model(settings, parts, turned)


FAMILY = decoder.Family(DEFAULTS, build)
