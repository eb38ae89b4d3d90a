"""Ministral 3 and Devstral 2: Mistral whose queries grow with their position."""

from dataclasses import replace

from shard.families import decoder, mistral
from shard.families.rope import TRAINED, rope_section
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.mlp import GatedMlp

_RATE = "llama_4_scaling_beta"
DEFAULTS = mistral.DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        TRAINED: 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        _RATE: 0.1,
    },
}


def build(settings: Settings) -> Architecture:
    section = rope_section(settings)
    growth = Settings(section, {TRAINED: settings.count("max_position_embeddings")})
    rope = {key: value for key, value in section.items() if key not in (_RATE, "max_position_embeddings")}
    parts = decoder.Parts(settings, rope=rope)
    mixer = replace(
        parts.attention,
        window=settings.optional_count("sliding_window"),
        growth_rate=growth.number_or_zero(_RATE),
        growth_period=growth.count(TRAINED),
    )
    return parts.model(mixer, parts.mlp(GatedMlp))


FAMILY = decoder.Family(DEFAULTS, build)
