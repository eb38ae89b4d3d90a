"""The Llama-shaped decoder that each family's file starts from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from shard.families.rope import read_rope, rope_section
from shard.families.settings import Config, Settings
from shard.model.architecture import Architecture, Head, Layer
from shard.model.blocks.attention import Attention
from shard.model.blocks.base import Block
from shard.model.blocks.mlp import Mlp
from shard.model.ops import Activation
from shard.model.splits import Even
from shard.model.weights import Matrix, Norm, Projection

M = TypeVar("M", bound=Mlp)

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


class Parts:
    """A config's parts as plain Llama has them. A family changes some, and `model` puts them together."""

    def __init__(
        self,
        settings: Settings,
        norm_offset: float = 0.0,
        rope_sections: Sequence[Config] = (),
        partial_rotary: bool = False,
    ) -> None:
        self._settings = settings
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
        rotary_dim = _rotary_dim(settings, sections, head_dim, partial_rotary)
        self._ropes = tuple(read_rope(settings, section, rotary_dim) for section in sections)
        epsilon = 0.0 if settings.get("rms_norm_eps") == 0 else settings.number("rms_norm_eps")
        self.norm = Norm("final_norm", "norm", hidden, epsilon, norm_offset)
        self.head = Head(vocabulary_projection(settings.count("vocab_size"), hidden), self.norm)
        self.attention = Attention(
            hidden_size=hidden,
            norm=self.norm.like("attention_norm", "input_layernorm"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            query_scale=head_dim**-0.5,
            rope=0,
            rotary_dim=rotary_dim,
        )

    def biased_attention(self) -> Attention:
        """With the biases that `attention_bias` asks for."""
        is_biased = self._settings.switch("attention_bias")
        return replace(self.attention, qkv_bias=is_biased, output_bias=is_biased)

    def mlp(self, kind: type[M], activation: Activation | None = None, **features: Any) -> M:
        return kind(
            hidden_size=self.norm.size,
            norm=self.norm.like("mlp_norm", "post_attention_layernorm"),
            intermediate_size=self._settings.count("intermediate_size"),
            activation=activation or read_activation(self._settings, "hidden_act"),
            **features,
        )

    def model(self, mixers: Attention | Sequence[Attention], feed_forward: Block) -> Architecture:
        """`mixers` is one for all layers, or one for each."""
        settings = self._settings
        each = [mixers] * settings.num_layers if isinstance(mixers, Attention) else mixers
        return Architecture(
            family=settings.get("model_type"),
            vocab_size=settings.count("vocab_size"),
            hidden_size=self.norm.size,
            max_positions=settings.count("max_position_embeddings"),
            layers=tuple(Layer(mixer, feed_forward) for mixer in each),
            head=self.head,
            tied_embeddings=settings.switch("tie_word_embeddings"),
            ropes=self._ropes,
        )


def vocabulary_projection(vocab_size: int, hidden_size: int) -> Projection:
    return Projection((Matrix("head", "lm_head", Even(vocab_size)),), hidden_size)


def _rotary_dim(settings: Settings, sections: Iterable[Config], head_dim: int, may_be_partial: bool) -> int:
    rotary_dim = head_dim
    for share in (section.get("partial_rotary_factor") for section in sections):
        if may_be_partial and isinstance(share, float) and 2 / head_dim <= share < 1:
            rotary_dim = int(head_dim * share)
        elif share not in (None, 1):
            settings.refuse("partial_rotary_factor", share)
    if rotary_dim % 2 or head_dim % 2:
        settings.refuse("head_dim", head_dim)
    return rotary_dim


def read_activation(settings: Settings, key: str) -> Activation:
    name = str(settings.get(key))
    if name not in ACTIVATIONS:
        settings.refuse(key, settings.get(key))
    return ACTIVATIONS.get(name, "silu")


def windowed(
    settings: Settings, mixer: Attention, window: int | None, slides: Callable[[int], bool]
) -> list[Attention]:
    """For each layer. `layer_types` says which have the window. Where the config lacks it, `slides` does."""
    sliding, kinds = replace(mixer, window=window), settings.by_layer("layer_types")
    if kinds is None:
        return [sliding if slides(index) else mixer for index in range(settings.num_layers)]
    usable = ("full_attention", "sliding_attention") if window else ("full_attention",)
    if unusable := [kind for kind in kinds if kind not in usable]:
        settings.refuse("layer_types", unusable[0])
    return [sliding if kind == "sliding_attention" else mixer for kind in kinds]
