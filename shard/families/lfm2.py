"""Liquid's LFM2: a short gated convolution in most layers, and attention in the rest."""

import math
from dataclasses import replace

from shard.families import decoder
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.base import Block
from shard.model.blocks.mlp import GatedMlp
from shard.model.blocks.short_convolution import ShortConvolution

DEFAULTS = decoder.DEFAULTS | {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
}


def build(settings: Settings) -> Architecture:
    settings.require("use_pos_enc", True)
    settings.require("block_use_swiglu", True)
    parts = decoder.Parts(settings, epsilon_key="norm_eps")
    norm = parts.norm.like("mixer_norm", "operator_norm")
    attention = replace(
        parts.normed(parts.attention, "layernorm"),
        norm=norm,
        modules=(*parts.attention.modules[:3], "self_attn.out_proj"),
    )
    taps, is_biased = decoder.read_taps(settings, "conv_L_cache"), settings.switch("conv_bias")
    convolution = ShortConvolution(hidden_size=norm.size, norm=norm, taps=taps, mixer_bias=is_biased)
    blocks: dict[str, Block] = {"conv": convolution, "full_attention": attention}
    attending = settings.layer_numbers("full_attn_idxs")
    mixers = settings.chosen(
        "layer_types", blocks, lambda i: attention if attending is None or i in attending else convolution
    )
    mlp = replace(
        parts.mlp(GatedMlp, "silu", modules=tuple(f"feed_forward.w{number}" for number in (1, 3, 2))),
        norm=norm.like("mlp_norm", "ffn_norm"),
        intermediate_size=_width(settings),
    )
    return replace(
        parts.model(mixers, mlp),
        head=replace(parts.head, norm=replace(parts.norm, module="embedding_norm")),
        tied_embeddings=settings.switch(settings.first_given("tie_embedding", "tie_word_embeddings")),
    )


def _width(settings: Settings) -> int:
    width = settings.count(settings.first_given("block_ff_dim", "intermediate_size"))
    if not settings.switch("block_auto_adjust_ff_dim"):
        return width
    width, unit = 2 * width // 3, settings.count("block_multiple_of")
    if multiplier := settings.optional_number("block_ffn_dim_multiplier"):
        width = unit * math.ceil(int(multiplier * width) / unit)
    return max(width, 1)


FAMILY = decoder.Family(DEFAULTS, build)
