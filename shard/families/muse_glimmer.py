"""Muse Glimmer's text model: gated attention, norms without weights, and no RoPE in its full layers."""

from dataclasses import replace

from shard.families import decoder, gemma2
from shard.families.settings import Settings
from shard.model.architecture import Architecture, Embedding
from shard.model.blocks.gated_attention import GatedAttention
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = decoder.DEFAULTS | {
    "vocab_size": 202048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 52,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "hidden_activation": "silu",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "post_norm_eps": 1e-8,
    "sliding_window": 2048,
    "final_logit_softcapping": 20.0,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
}


def build(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings, norm_offset=1.0)
    plain, norm, epsilon = parts.biased_attention(), parts.norm, settings.number_or_zero("post_norm_eps")
    mixer = decoder.extended(
        plain,
        GatedAttention,
        post_norm=replace(norm.like("attention_post_norm", "post_attention_layernorm"), epsilon=epsilon),
        head_norms=tuple(norm.weightless(role, plain.head_dim) for role in ("q_norm", "k_norm")),
        query_scale=plain.query_scale * settings.number("qk_scale_factor"),
        gate_module="self_attn.gate_proj",
    )
    is_local = [(settings.num_layers - 1 - index) % 4 != 0 for index in range(settings.num_layers)]
    mixers = decoder.windowed(
        settings, mixer, settings.optional_count("sliding_window"), is_local.__getitem__
    )
    thetas = settings.by_layer("layer_rope_theta") or [parts.ropes[0].theta * local for local in is_local]
    if odd := [theta for theta in thetas if theta not in (0, parts.ropes[0].theta)]:
        settings.refuse("layer_rope_theta", odd[0])
    mlp = parts.mlp(GatedMlp, decoder.read_activation(settings, "hidden_activation"))
    model = parts.model(
        [each if theta else replace(each, rope=None) for each, theta in zip(mixers, thetas, strict=True)],
        gemma2.sandwiched(parts, mlp, epsilon),
    )
    head = replace(
        parts.head,
        norm=replace(norm, offset=0.0),
        scale=settings.number("output_multiplier"),
        cap=settings.number("final_logit_softcapping"),
    )
    return replace(model, head=head, embedding=Embedding(norm=norm.weightless("embedding_norm")))


FAMILY = decoder.Family(DEFAULTS, build)
