"""Arcee's AFM: Llama with a squared ReLU in place of the gate."""

from shard.families import decoder
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.squared_relu import SquaredRelu

DEFAULTS = decoder.DEFAULTS | {
    "hidden_size": 2560,
    "intermediate_size": 18432,
    "hidden_act": "relu2",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def build(settings: Settings) -> Architecture:
    if settings.get("hidden_act") != "relu2":
        settings.refuse("hidden_act", settings.get("hidden_act"))
    parts = decoder.Parts(settings)
    mlp = parts.mlp(SquaredRelu, "relu", mlp_bias=settings.switch("mlp_bias"))
    return parts.model(parts.biased_attention(), mlp)


FAMILY = decoder.Family(DEFAULTS, build)
