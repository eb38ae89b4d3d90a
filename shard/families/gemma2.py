"""Gemma 2: norms on both sides of each block, soft caps, and a window in every other layer."""

from collections.abc import Sequence
from dataclasses import replace

from shard.families import gemma
from shard.families.architecture import Architecture
from shard.families.common import Family, decoder, read_activation, windows_by_layer
from shard.families.settings import Config, Settings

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
    base = decoder(settings, read_activation(settings, "hidden_activation"), rope_sections)
    window = settings.optional_count("sliding_window")
    return replace(
        gemma.with_gemma_scales(settings, base),
        layers=windows_by_layer(settings, window, lambda index: (index + 1) % period != 0),
        sandwich_norms=True,
        query_scale=settings.number("query_pre_attn_scalar") ** -0.5,
        score_cap=settings.optional_number("attn_logit_softcapping"),
        logit_cap=settings.optional_number("final_logit_softcapping"),
    )


FAMILY = Family(DEFAULTS, build)
