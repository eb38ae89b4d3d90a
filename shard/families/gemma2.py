"""Gemma 2: norms on both sides of each block, soft caps, and a window in every other layer."""

from collections.abc import Sequence
from dataclasses import replace

from shard.families import decoder, gemma
from shard.families.settings import Config, Settings
from shard.model.architecture import Architecture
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


def build(settings: Settings, period: int = 2, rope_sections: Sequence[Config] = ()) -> Architecture:
    """The last layer of each `period` has no window."""
    parts = decoder.Parts(settings, norm_offset=1.0, rope_sections=rope_sections)
    mixer = replace(
        parts.biased_attention(),
        post_norm=parts.norm.like("attention_post_norm", "post_attention_layernorm"),
        query_scale=settings.number("query_pre_attn_scalar") ** -0.5,
        score_cap=settings.optional_number("attn_logit_softcapping"),
    )
    mlp = replace(
        parts.mlp(GatedMlp, decoder.read_activation(settings, "hidden_activation")),
        norm=parts.norm.like("mlp_norm", "pre_feedforward_layernorm"),
        post_norm=parts.norm.like("mlp_post_norm", "post_feedforward_layernorm"),
    )
    window = settings.optional_count("sliding_window")
    model = parts.model(decoder.windowed(settings, mixer, window, lambda i: (i + 1) % period != 0), mlp)
    head = replace(parts.head, cap=settings.optional_number("final_logit_softcapping"))
    return gemma.with_scaled_embedding(replace(model, head=head))


FAMILY = decoder.Family(DEFAULTS, build)
