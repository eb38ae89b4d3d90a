"""Qwen2 and Qwen2.5: biased queries, keys and values, and an optional window in the later layers."""

from dataclasses import replace

from shard.families import common
from shard.families.architecture import Architecture, Layer
from shard.families.settings import Settings

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def layers(settings: Settings) -> tuple[Layer, ...]:
    if not settings.switch("use_sliding_window"):
        return common.windows_by_layer(settings, None, lambda _: False)
    first = 0 if settings.get("max_window_layers") == 0 else settings.count("max_window_layers")
    return common.windows_by_layer(settings, settings.optional_count("sliding_window"), lambda i: i >= first)


def build(settings: Settings) -> Architecture:
    return replace(common.decoder(settings), layers=layers(settings), qkv_bias=True)


FAMILY = common.Family(DEFAULTS, build)
