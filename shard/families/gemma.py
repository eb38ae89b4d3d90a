"""Gemma 1: GELU, a scaled embedding, and norm weights that are stored less 1."""

from dataclasses import replace

from shard.families import common
from shard.families.architecture import Architecture
from shard.families.settings import Settings

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 256000,
    "hidden_size": 3072,
    "intermediate_size": 24576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}


def with_gemma_scales(settings: Settings, base: Architecture) -> Architecture:
    """What every generation of Gemma shares."""
    biased = settings.switch("attention_bias")
    return replace(
        base, norm_offset=1.0, embedding_scale=base.hidden_size**0.5, qkv_bias=biased, output_bias=biased
    )


def build(settings: Settings) -> Architecture:
    # The first releases say "gelu" and were trained with its tanh form.
    legacy = settings.get("hidden_act") == "gelu"
    activation = "gelu_tanh" if legacy else common.read_activation(settings, "hidden_act")
    other = settings.get("hidden_activation")  # transformers 4 obeys this key, and 5 the one above
    if other and common.ACTIVATIONS.get(str(other)) != activation:
        settings.refuse("hidden_activation", other)
    return with_gemma_scales(settings, common.decoder(settings, activation))


FAMILY = common.Family(DEFAULTS, build)
