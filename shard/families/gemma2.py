"""Gemma 2: norms on both sides of each block, soft caps, and a window in every other layer."""

from collections.abc import Sequence
from dataclasses import replace

from shard.families import decoder, gemma
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = gemma.DEFAULTS | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def sandwiched(parts: decoder.Parts, mlp: GatedMlp, post_epsilon: float | None = None) -> GatedMlp:
    post_norm = parts.norm.like("mlp_post_norm", "post_feedforward_layernorm")
    return replace(
        mlp,
        norm=parts.norm.like("mlp_norm", "pre_feedforward_layernorm"),
        post_norm=post_norm if post_epsilon is None else replace(post_norm, epsilon=post_epsilon),
    )


def build(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings, norm_offset=1.0)
    return model(settings, parts, mixers(settings, parts, 2))


def mixers(settings: Settings, parts: decoder.Parts, period: int) -> list[Attention]:
    """The last layer of each `period` has no window."""
    mixer = replace(
        parts.biased_attention(),
        post_norm=parts.norm.like("attention_post_norm", "post_attention_layernorm"),
        query_scale=settings.number("query_pre_attn_scalar") ** -0.5,
        score_cap=settings.optional_number("attn_logit_softcapping"),
    )
    window = settings.optional_count("sliding_window")
    return decoder.windowed(settings, mixer, window, lambda i: (i + 1) % period != 0)


def model(settings: Settings, parts: decoder.Parts, mixers: Sequence[Attention]) -> Architecture:
    mlp = sandwiched(parts, parts.mlp(GatedMlp, decoder.read_activation(settings, "hidden_activation")))
    head = replace(parts.head, cap=settings.optional_number("final_logit_softcapping"))
    return gemma.with_scaled_embedding(replace(parts.model(mixers, mlp), head=head))


FAMILY = decoder.Family(DEFAULTS, build)
