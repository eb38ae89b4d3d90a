"""Olmo 3: norms only after its blocks, queries and keys normed across all heads, and YaRN in full layers."""

from dataclasses import replace

from shard.families import decoder
from shard.families.rope import sections_by_kind
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = decoder.DEFAULTS | {
    "vocab_size": 50304,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "sliding_window": 4096,
}


def build(settings: Settings) -> Architecture:
    parts, sections = decoder.Parts(settings, has_rope=False), sections_by_kind(settings)
    if not settings.get(
        "rope_parameters"
    ):  # transformers 4 gives another to all layers, and 5 only to full ones
        settings.require("rope_theta", DEFAULTS["rope_theta"])
    plain, norm = parts.biased_attention(), parts.norm
    across = (
        replace(norm.like(role, f"self_attn.{role}", heads.features), split=heads)
        for role, heads in (("q_norm", plain.query_heads), ("k_norm", plain.kv_heads))
    )
    post_norm = norm.like("attention_post_norm", "post_attention_layernorm")
    mixer = replace(plain, norm=None, post_norm=post_norm, head_norms=tuple(across))
    mixers = decoder.windowed(
        settings, mixer, settings.optional_count("sliding_window"), lambda i: i % 4 != 3
    )
    mlp = replace(
        parts.mlp(GatedMlp), norm=None, post_norm=norm.like("mlp_post_norm", "post_feedforward_layernorm")
    )
    return parts.model([parts.with_rope(each, sections[bool(each.window)]) for each in mixers], mlp)


FAMILY = decoder.Family(DEFAULTS, build)
