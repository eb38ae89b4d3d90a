"""The Llama-shaped decoder that each family's file starts from."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shard.families.architecture import Activation, Architecture, Layer
from shard.families.rope import read_rope, rope_section
from shard.families.settings import Config, Settings

# Those of transformers' LlamaConfig. Each family lists where its own differ.
DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class Family(NamedTuple):
    defaults: Mapping[str, object]  # for the keys that a config.json may leave out
    build: Callable[[Settings], Architecture]


def decoder(
    settings: Settings,
    activation: Activation | None = None,
    rope_sections: Sequence[Config] = (),
    partial_rotary: bool = False,
) -> Architecture:
    """Full attention and the first RoPE table in every layer, with no biases and no extra norms or scales."""
    hidden, heads = settings.count("hidden_size", most=2**17), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head_dim = settings.count("head_dim", max(hidden // heads, 1), most=2**17)
    if heads % kv_heads:
        settings.refuse("num_key_value_heads", kv_heads)
    if settings.get("is_causal") is False:
        settings.refuse("is_causal", False)
    for key in ("use_bidirectional_attention", "per_layer_config"):
        if settings.get(key):
            settings.refuse(key, settings.get(key))
    sections = rope_sections or [rope_section(settings)]
    rotary_dim = head_dim
    for share in (section.get("partial_rotary_factor") for section in sections):
        if partial_rotary and isinstance(share, float) and 2 / head_dim <= share < 1:
            rotary_dim = int(head_dim * share)
        elif share not in (None, 1):
            settings.refuse("partial_rotary_factor", share)
    if rotary_dim % 2 or head_dim % 2:
        settings.refuse("head_dim", head_dim)
    return Architecture(
        family=settings.get("model_type"),
        vocab_size=settings.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=settings.count("intermediate_size"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=settings.count("max_position_embeddings"),
        layers=(Layer(),) * settings.num_layers,
        ropes=tuple(read_rope(settings, section, rotary_dim) for section in sections),
        rotary_dim=rotary_dim,
        query_scale=head_dim**-0.5,
        norm_epsilon=0.0 if settings.get("rms_norm_eps") == 0 else settings.number("rms_norm_eps"),
        tied_embeddings=settings.switch("tie_word_embeddings"),
        activation=activation or read_activation(settings, "hidden_act"),
    )


def read_activation(settings: Settings, key: str) -> Activation:
    name = str(settings.get(key))
    if name not in ACTIVATIONS:
        settings.refuse(key, settings.get(key))
    return ACTIVATIONS.get(name, "silu")


def uniform_window(settings: Settings) -> tuple[Layer, ...]:
    return (Layer(settings.optional_count("sliding_window")),) * settings.num_layers


def windows_by_layer(
    settings: Settings, window: int | None, slides: Callable[[int], bool]
) -> tuple[Layer, ...]:
    """`layer_types` says which layers have the window. Where the config lacks it, `slides` does."""
    kinds = settings.by_layer("layer_types")
    if kinds is None:
        return tuple(Layer(window if slides(index) else None) for index in range(settings.num_layers))
    usable = ("full_attention", "sliding_attention") if window else ("full_attention",)
    if unusable := [kind for kind in kinds if kind not in usable]:
        settings.refuse("layer_types", unusable[0])
    return tuple(Layer(window if kind == "sliding_attention" else None) for kind in kinds)
