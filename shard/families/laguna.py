"""Poolside's Laguna: each layer has its own number of heads, with a softplus gate, and sigmoid experts."""

from dataclasses import replace

from shard.families import decoder, mixtures
from shard.families.rope import sections_by_kind
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.base import Block
from shard.model.blocks.gated_attention import GatedAttention
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = decoder.DEFAULTS | {
    "vocab_size": 100352,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 40,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "gating": True,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_routed_scaling_factor": 1.0,
    "rope_parameters": {
        "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_theta": 1e4},
    },
}
_HEADS = "num_attention_heads_per_layer"
_SPELLINGS = ((".shared_expert.", ".shared_experts."), (".experts.e_score", ".gate.e_score"))


def build(settings: Settings) -> Architecture:
    settings.require("gating", True, "per-head", "per-element")
    settings.require("moe_apply_router_weight_on_input", False)
    settings.require("swa_attention_sink_enabled", False)
    settings.require("swa_rope_parameters")
    settings.require("norm_topk_prob", True)
    parts, sections = decoder.Parts(settings, has_rope=False, partial_rotary=True), sections_by_kind(settings)
    gated = decoder.extended(
        parts.normed(parts.biased_attention()),
        GatedAttention,
        gate_module="self_attn.g_proj",
        gate_activation="softplus",
        gates_whole_heads=settings.get("gating") != "per-element",
    )
    mixers = decoder.windowed(settings, gated, settings.optional_count("sliding_window"), lambda _: False)
    for index, count in enumerate(settings.by_layer(_HEADS) or ()):
        heads = Settings({_HEADS: count}, {}).count(_HEADS)
        settings.divisor("num_key_value_heads", heads)
        mixers[index] = replace(mixers[index], num_heads=heads)

    mlp = parts.mlp(GatedMlp)
    router = mixtures.router(
        settings,
        "num_experts",
        scoring="sigmoid",
        router_cap=settings.number_or_zero("moe_router_logit_softcapping") or None,
        choice_bias="mlp.experts.e_score_correction_bias",
        share_scale=settings.number("moe_routed_scaling_factor"),
    )
    shared = mixtures.shared(mlp, "mlp.shared_expert", settings.count("shared_expert_intermediate_size"))
    narrow = replace(mlp, intermediate_size=settings.count("moe_intermediate_size"))
    blocks: dict[str, Block] = {"dense": mlp, "sparse": mixtures.mixture(narrow, router, shared=shared)}
    model = parts.model(
        [parts.with_rope(each, sections[bool(each.window)]) for each in mixers],
        settings.chosen("mlp_layer_types", blocks, lambda index: blocks["sparse" if index else "dense"]),
    )
    return replace(model, spellings=_SPELLINGS)


FAMILY = decoder.Family(DEFAULTS, build)
