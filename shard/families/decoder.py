"""The Llama-shaped decoder that each family's file starts from."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

from shard.families.rope import read_rope, rope_kind, rope_section
from shard.families.settings import Config, Settings, is_positive
from shard.model.architecture import Architecture, Head, Layer, Rope
from shard.model.blocks.attention import Attention
from shard.model.blocks.base import Block
from shard.model.blocks.mlp import Mlp
from shard.model.ops import Activation
from shard.model.splits import Even
from shard.model.weights import Matrix, Norm, Projection

A = TypeVar("A", bound=Attention)
M = TypeVar("M", bound=Mlp)

_MOST_TAPS = 64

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
        rope: Config | None = None,
        partial_rotary: bool = False,
        has_rope: bool = True,
        epsilon_key: str = "rms_norm_eps",
        own_keys: Collection[str] = (),
    ) -> None:
        """`rope` stands for the config's section. `own_keys` are those that the family itself implements."""
        self._settings, self._may_be_partial = settings, partial_rotary
        self.ropes: list[Rope] = []
        hidden, heads = settings.count("hidden_size", most=2**17), settings.count("num_attention_heads")
        kv_heads = settings.count("num_key_value_heads", heads)
        head_dim = settings.count("head_dim", max(hidden // heads, 1), most=2**17)
        if heads % kv_heads:
            settings.refuse("num_key_value_heads", kv_heads)
        if settings.get("is_causal") is False:
            settings.refuse("is_causal", False)
        for key in ("use_bidirectional_attention", "per_layer_config"):
            if settings.get(key) and key not in own_keys:
                settings.refuse(key, settings.get(key))

        self.norm = Norm("final_norm", "norm", hidden, settings.number_or_zero(epsilon_key), norm_offset)
        self.head = Head(vocabulary_projection(settings.count("vocab_size"), hidden), self.norm)
        self.attention = Attention(
            hidden_size=hidden,
            norm=self.norm.like("attention_norm", "input_layernorm"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            query_scale=head_dim**-0.5,
        )
        if has_rope:
            self.attention = self.with_rope(self.attention, rope or rope_section(settings))

    def with_rope(self, mixer: A, section: Config) -> A:
        rotary_dim = _rotary_dim(self._settings, section, mixer.head_dim, self._may_be_partial)
        if (rope := read_rope(self._settings, section, rotary_dim)) not in self.ropes:
            self.ropes.append(rope)
        return replace(mixer, rope=self.ropes.index(rope), rotary_dim=rotary_dim)

    def normed(self, mixer: A, name: str = "norm") -> A:
        """With a norm on each head of the queries and the keys."""
        norms = (self.norm.like(f"{role}_norm", f"self_attn.{role}_{name}", mixer.head_dim) for role in "qk")
        return replace(mixer, head_norms=tuple(norms))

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

    def model(self, mixers: Block | Sequence[Block], feed_forwards: Block | Sequence[Block]) -> Architecture:
        """Each is one block for all layers, or one for each."""
        count = self._settings.num_layers
        first, second = (
            [each] * count if isinstance(each, Block) else each for each in (mixers, feed_forwards)
        )
        return self.stacked(list(map(Layer, first, second)))

    def stacked(self, layers: Sequence[Layer]) -> Architecture:
        settings = self._settings
        if len(lengths := {rope.short_length for rope in self.ropes if rope.long_frequencies}) > 1:
            settings.refuse("original_max_position_embeddings", list(lengths))
        return Architecture(
            family=settings.get("model_type"),
            vocab_size=settings.count("vocab_size"),
            hidden_size=self.norm.size,
            max_positions=settings.count("max_position_embeddings"),
            layers=tuple(layers),
            head=self.head,
            tied_embeddings=settings.switch("tie_word_embeddings"),
            ropes=tuple(self.ropes),
        )


def vocabulary_projection(vocab_size: int, hidden_size: int) -> Projection:
    return Projection((Matrix("head", "lm_head", Even(vocab_size)),), hidden_size)


def extended(mixer: Attention, kind: type[A], **features: Any) -> A:
    """The same attention as a block of a kind that has more fields."""
    return kind(**{field.name: getattr(mixer, field.name) for field in fields(mixer)} | features)


def _rotary_dim(settings: Settings, section: Config, head_dim: int, may_be_partial: bool) -> int:
    rotary_dim, share = head_dim, section.get("partial_rotary_factor")
    is_part = isinstance(share, float) and 2 / head_dim <= share < 1
    if rope_kind(section) == "proportional":  # it spans the head, and leaves some pairs still
        if not (share is None or (is_positive(share) and share <= 1)):
            raise Settings(section, {}).malformed("partial_rotary_factor", "a number above 0 and up to 1")
    elif may_be_partial and is_part:
        rotary_dim = int(head_dim * section["partial_rotary_factor"])
    elif share not in (None, 1):
        settings.refuse("partial_rotary_factor", share)
    if head_dim < 2:
        raise Settings({"head_dim": head_dim}, {}).malformed("head_dim", "at least 2")
    if rotary_dim % 2 or head_dim % 2:
        settings.refuse("head_dim", head_dim)
    return rotary_dim


def read_activation(settings: Settings, key: str) -> Activation:
    name = str(settings.get(key))
    if name not in ACTIVATIONS:
        settings.refuse(key, settings.get(key))
    return ACTIVATIONS.get(name, "silu")


def read_taps(settings: Settings, key: str) -> int:
    if (taps := settings.count(key, most=_MOST_TAPS)) == 1:
        settings.refuse(key, taps)
    return taps


def windowed(settings: Settings, mixer: A, window: int | None, slides: Callable[[int], bool]) -> list[A]:
    """For each layer. `layer_types` says which have the window. Where the config lacks it, `slides` does."""
    sliding = replace(mixer, window=window)
    kinds = {"full_attention": mixer} | ({"sliding_attention": sliding} if window else {})
    return settings.chosen("layer_types", kinds, lambda index: sliding if slides(index) else mixer)
