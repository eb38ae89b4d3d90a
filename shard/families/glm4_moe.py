"""GLM-4.5 to 4.7: experts under a sigmoid router, beside a shared one. 4.7-Flash has latent attention."""

import math
from dataclasses import replace

from shard.families import decoder, mixtures
from shard.families.rope import rope_kind, rope_section
from shard.families.settings import Settings, is_positive
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention
from shard.model.blocks.base import Block
from shard.model.blocks.latent_attention import LatentAttention
from shard.model.blocks.mlp import GatedMlp

_BOTH = decoder.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
_FULL = _BOTH | {
    "vocab_size": 151552,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 1.0,
}
_LITE = _BOTH | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "max_position_embeddings": 202752,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "kv_lora_rank": 512,
    "q_lora_rank": 768,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rope_interleave": True,
}
_MOST = 4096  # of a head's sizes, and of layers that predict further tokens


def _model(settings: Settings, parts: decoder.Parts, mixer: Attention, first: int) -> Architecture:
    """`first` is the first layer with experts, unless the config lists them."""
    mlp, width = parts.mlp(GatedMlp), settings.count("moe_intermediate_size")
    shared = mixtures.shared(mlp, "mlp.shared_experts", width * settings.count("n_shared_experts"))
    router = mixtures.grouped_router(settings, "mlp.gate")
    experts = mixtures.mixture(replace(mlp, intermediate_size=width), router, shared=shared)
    blocks: dict[str, Block] = {"dense": mlp, "sparse": experts}
    model = parts.model(
        mixer, settings.chosen("mlp_layer_types", blocks, lambda i: mlp if i < first else experts)
    )
    predicting = range(settings.optional_size("num_nextn_predict_layers", most=_MOST))
    return replace(model, skipped=tuple(f"{model.num_layers + index}." for index in predicting))


def _full(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings, partial_rotary=True)
    mixer = replace(parts.biased_attention(), output_bias=False)
    mixer = parts.normed(mixer) if settings.switch("use_qk_norm") else mixer
    return _model(settings, parts, mixer, settings.optional_size("first_k_dense_replace"))


def _lite(settings: Settings) -> Architecture:
    parts, rope = decoder.Parts(settings, has_rope=False), rope_section(settings)
    settings.require("num_key_value_heads", parts.attention.num_heads)
    turning = settings.count(settings.first_given("head_dim", "qk_rope_head_dim"), most=_MOST)
    key_dim, value_dim = (
        turning + settings.count("qk_nope_head_dim", most=_MOST),
        settings.count("v_head_dim"),
    )
    weight, factor = rope.get("mscale_all_dim"), rope.get("factor")
    is_stretched = rope_kind(rope) != "default" and is_positive(weight) and is_positive(factor)
    gain = 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1)) if is_stretched else 1.0
    size = max(key_dim, value_dim)
    mixer = decoder.extended(
        parts.with_rope(replace(parts.biased_attention(), head_dim=turning), rope),
        LatentAttention,
        head_dim=size + size % 2,
        query_scale=key_dim**-0.5 * gain**2,
        key_dim=key_dim,
        value_dim=value_dim,
        query_rank=settings.optional_count("q_lora_rank"),
        kv_rank=settings.count("kv_lora_rank"),
        pairs_are_neighbours=settings.switch("rope_interleave"),
    )
    return _model(settings, parts, mixer, 1)


FULL = decoder.Family(_FULL, _full)
LITE = decoder.Family(_LITE, _lite)
