"""Qwen2 and Qwen2.5: biased queries, keys and values, and an optional window in the later layers."""

from dataclasses import replace

from shard.families import decoder
from shard.families.settings import Settings
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention
from shard.model.blocks.mlp import GatedMlp

DEFAULTS = decoder.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def windowed(settings: Settings, mixer: Attention) -> list[Attention]:
    if not settings.switch("use_sliding_window"):
        return decoder.windowed(settings, mixer, None, lambda _: False)
    first = 0 if settings.get("max_window_layers") == 0 else settings.count("max_window_layers")
    return decoder.windowed(settings, mixer, settings.optional_count("sliding_window"), lambda i: i >= first)


def build(settings: Settings) -> Architecture:
    parts = decoder.Parts(settings)
    return parts.model(windowed(settings, replace(parts.attention, qkv_bias=True)), parts.mlp(GatedMlp))


FAMILY = decoder.Family(DEFAULTS, build)
