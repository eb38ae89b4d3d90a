"""Phi-3, Phi-3.5 and Phi-4: fused projections, LongRoPE, and RoPE on only part of a head."""

from dataclasses import replace

from shard.families import common
from shard.families.architecture import Architecture
from shard.families.rope import rope_kind, rope_section
from shard.families.settings import Settings

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def build(settings: Settings) -> Architecture:
    rope = rope_section(settings)
    if rope_kind(rope) in ("su", "yarn"):  # LongRoPE's names in the first Phi-3 releases
        rope["rope_type"] = "longrope"
    return replace(
        common.decoder(settings, rope_sections=[rope], partial_rotary=True),
        layers=common.uniform_window(settings),
        stored_fused=True,
    )


FAMILY = common.Family(DEFAULTS, build)
