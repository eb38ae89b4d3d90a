"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace

from shard.families import common, llama
from shard.families.architecture import Architecture, Layer
from shard.families.settings import Settings

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def build(settings: Settings) -> Architecture:
    # Despite its name, no_rope_layers holds 1 for a layer that has RoPE.
    turns = settings.by_layer("no_rope_layers") or [
        (index + 1) % settings.count("no_rope_layer_interval") for index in range(settings.num_layers)
    ]
    slides = settings.switch("use_sliding_window")
    windowed = common.windows_by_layer(
        settings, settings.optional_count("sliding_window"), lambda index: slides and not turns[index]
    )
    layers = (Layer(layer.window, 0 if rope else None) for layer, rope in zip(windowed, turns, strict=True))
    return replace(llama.build(settings), layers=tuple(layers))


FAMILY = common.Family(DEFAULTS, build)
