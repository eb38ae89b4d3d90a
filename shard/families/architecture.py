"""Everything that a decoder needs to know about a model.

    x = embedding[token] * embedding_scale
    for each layer:
        q, k, v = projections of norm(x); q and k are normed by head if `qk_norms`, then turned by RoPE
        scores = cap(q . k * query_scale, score_cap)
        x += residual_scale * post(output(attention(scores, v)))
        x += residual_scale * post(down(activation(gate(norm(x))) * up(norm(x))))
    logits = cap(head(norm(x)) * logit_scale, logit_cap)

Every norm is x / sqrt(mean(x^2) + norm_epsilon) * (weight + norm_offset). `post` is such a norm if
`sandwich_norms`, and otherwise nothing. cap(x, c) is c * tanh(x / c), or x where c is None.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from shard.types import SetupError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Rope:
    """Turns dimensions i and i + rotary_dim / 2 of a head by the angle position * frequencies[i]."""

    kind: str  # the config's rope_type
    theta: float
    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # multiplies cosines and sines, and so only the dimensions that turn
    # Once a sequence is longer than this, transformers turns even its earlier tokens by other angles.
    max_length: int | None = None

    def cos_sin(self, positions: "ArrayLike") -> "tuple[NDArray[np.float32], NDArray[np.float32]]":
        """Each is [*positions' shape, rotary_dim / 2]. Angles are rounded to float32, as in training."""
        import numpy as np  # doctor reads this package, and starts sooner without numpy

        angles = np.asarray(positions, np.float32)[..., None] * np.array(self.frequencies, np.float32)
        magnitude = np.float32(self.magnitude)
        return np.cos(angles) * magnitude, np.sin(angles) * magnitude


class Layer(NamedTuple):
    window: int | None = None  # a token sees this many positions, its own included; None is all
    rope: int | None = 0  # an index into Architecture.ropes; None where the layer has no RoPE


@dataclass(frozen=True)
class Architecture:
    family: str  # the text model's model_type
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    layers: tuple[Layer, ...]
    ropes: tuple[Rope, ...]
    rotary_dim: int  # the leading dimensions of a head that RoPE turns
    query_scale: float
    norm_epsilon: float
    tied_embeddings: bool
    activation: Activation = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norms: bool = False
    sandwich_norms: bool = False
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    score_cap: float | None = None
    logit_cap: float | None = None
    # A router's softmax picks `experts_per_token` MLPs, whose weights are then scaled to sum to 1.
    experts: int = 0
    experts_per_token: int = 0
    stored_fused: bool = False  # the checkpoint holds qkv_proj and gate_up_proj
    unimplemented: tuple[str, ...] = ()  # config entries that this record fails to express

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def max_length(self) -> int | None:
        """The longest sequence whose cached keys stay valid, or None if any length will do."""
        return min((rope.max_length for rope in self.ropes if rope.max_length), default=None)

    def check_length(self, max_total_tokens: int) -> None:
        for rope in self.ropes:
            if rope.max_length and max_total_tokens > rope.max_length:
                raise SetupError(
                    f"Slots of {max_total_tokens} tokens are too long for rope_type {rope.kind!r}, which "
                    f"changes the keys of all earlier tokens once a sequence passes {rope.max_length}",
                    f"pass --max-total-tokens {rope.max_length} or less.",
                )
