"""Gemma 1: GELU, a scaled embedding, and norm weights that are stored less 1."""

from dataclasses import replace

from shard.families import decoder
from shard.families.settings import Settings
from shard.model.architecture import Architecture, Embedding
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = decoder.DEFAULTS | {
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


def with_scaled_embedding(model: Architecture) -> Architecture:
    return replace(model, embedding=Embedding(scale=model.hidden_size**0.5))


def build(settings: Settings) -> Architecture:
    # The first releases say "gelu" and were trained with its tanh form.
    legacy = settings.get("hidden_act") == "gelu"
    activation = "gelu_tanh" if legacy else decoder.read_activation(settings, "hidden_act")
    other = settings.get("hidden_activation")  # transformers 4 obeys this key, and 5 the one above
    if other and decoder.ACTIVATIONS.get(str(other)) != activation:
        settings.refuse("hidden_activation", other)
    parts = decoder.Parts(settings, norm_offset=1.0)
    return with_scaled_embedding(parts.model(parts.biased_attention(), parts.mlp(GatedMlp, activation)))


FAMILY = decoder.Family(DEFAULTS, build)
