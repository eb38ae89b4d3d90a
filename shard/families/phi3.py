"""Phi-3, Phi-3.5 and Phi-4: fused projections, LongRoPE, and RoPE on only part of a head."""

from dataclasses import replace

from shard.families import decoder
from shard.families.rope import rope_kind, rope_section
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = decoder.DEFAULTS | {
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
    parts = decoder.Parts(settings, rope=rope, partial_rotary=True)
    mixer = replace(
        parts.attention,
        window=settings.optional_count("sliding_window"),
        modules=(*["self_attn.qkv_proj"] * 3, "self_attn.o_proj"),
    )
    return parts.model(mixer, parts.mlp(GatedMlp, modules=(*["mlp.gate_up_proj"] * 2, "mlp.down_proj")))


FAMILY = decoder.Family(DEFAULTS, build)
