"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

from dataclasses import replace

from shard.families import decoder, mixtures
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.clamped_mlp import ClampedMlp
from shard.model.weights import Stacks

DEFAULTS = decoder.DEFAULTS | {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_theta": 1.5e5,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


def build(settings: Settings) -> Architecture:
    settings.require("hidden_act", "silu", "swish")
    parts, window = decoder.Parts(settings), settings.optional_count("sliding_window")
    mixers = decoder.windowed(
        settings, replace(parts.biased_attention(), has_sinks=True), window, lambda i: i % 2 == 0
    )
    router = mixtures.router(settings, "num_experts", module="mlp.router", router_bias=True)
    mlp = parts.mlp(
        ClampedMlp,
        "sigmoid",
        mlp_bias=True,
        limit=settings.number("swiglu_limit"),
        slope=settings.number("swiglu_alpha"),
        stacks=Stacks(router.experts, "mlp.experts.gate_up_proj", "mlp.experts.down_proj", True, True),
    )
    return parts.model(mixers, mixtures.mixture(mlp, router))


FAMILY = decoder.Family(DEFAULTS, build)
