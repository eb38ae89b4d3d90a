"""Qwen3 with many narrow experts, and perhaps dense layers among them."""

from dataclasses import replace

from shard.families import decoder, mixtures, qwen2
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.base import Block
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = qwen2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def feed_forwards(settings: Settings, parts: decoder.Parts, has_shared: bool = False) -> list[Block]:
    mlp = parts.mlp(GatedMlp)
    if settings.get(settings.first_given("num_local_experts", "num_experts")) == 0:
        return [mlp] * settings.num_layers
    router = mixtures.router(settings, "num_experts", renormalises=settings.switch("norm_topk_prob"))
    experts = mixtures.mixture(
        replace(mlp, intermediate_size=settings.count("moe_intermediate_size")), router
    )
    if has_shared:
        shared = mixtures.shared(mlp, "mlp.shared_expert", settings.count("shared_expert_intermediate_size"))
        experts = replace(experts, shared=shared, shared_gate="mlp.shared_expert_gate")
    dense, step = settings.layer_numbers("mlp_only_layers") or (), settings.count("decoder_sparse_step")
    return [mlp if index in dense or (index + 1) % step else experts for index in range(settings.num_layers)]


def build(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings)
    window = settings.optional_count("sliding_window") if settings.switch("use_sliding_window") else None
    mixer = replace(parts.normed(parts.biased_attention()), window=window)
    return parts.model(mixer, feed_forwards(settings, parts))


FAMILY = decoder.Family(DEFAULTS, build)
