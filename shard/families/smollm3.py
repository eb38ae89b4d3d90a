"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace

from shard.families import decoder, llama
from shard.families.settings import Settings
from shard.model.architecture import Architecture

DEFAULTS = decoder.DEFAULTS | {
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
    turns = settings.switches("no_rope_layers") or [
        (index + 1) % settings.count("no_rope_layer_interval") != 0 for index in range(settings.num_layers)
    ]
    model, slides = llama.build(settings), settings.switch("use_sliding_window")
    window = settings.optional_count("sliding_window")
    mixers = decoder.windowed(settings, model.attentions[0], window, lambda i: slides and not turns[i])
    return model.with_mixers(lambda i, _: replace(mixers[i], rope=0 if turns[i] else None))


FAMILY = decoder.Family(DEFAULTS, build)
