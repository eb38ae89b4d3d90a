"""Everything that an engine needs to know about a model. `forward` says what is computed from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from shard.model.blocks.attention import Attention
from shard.model.blocks.base import Block, PerToken
from shard.model.weights import Norm, Projection
from shard.types import SetupError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray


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


@dataclass(frozen=True)
class Embedding:
    """A token's row times `scale`. An encoder adds rows for its position and type, and norms the sum."""

    module: str = "embed_tokens"
    scale: float = 1.0
    positions: int = 0  # the rows of their table, which lies beside the tokens'
    token_types: int = 0  # likewise
    padding_id: int | None = None  # for RoBERTa, whose positions count on from it
    norm: Norm | None = None


class Layer(NamedTuple):
    mixer: Attention  # the only block through which tokens affect each other
    feed_forward: Block | None

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.mixer, self.feed_forward) if self.feed_forward else (self.mixer,)


@dataclass(frozen=True)
class Head:
    """cap(projection(norm(x)) * scale): a logit for each word of the vocabulary, or the scores of a task."""

    projection: Projection
    norm: Norm | None = None
    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class Architecture:
    family: str  # the text model's model_type
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[Layer, ...]
    head: Head
    embedding: Embedding = Embedding()
    tied_embeddings: bool = False
    ropes: tuple[Rope, ...] = ()
    residual_scale: float = 1.0  # of each block's output
    layers_module: str = "layers"  # what precedes a layer's number in the names of its tensors
    unimplemented: tuple[str, ...] = ()  # config entries that this record fails to express

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def num_heads(self) -> int:
        """The most that a layer has, beyond which more cores have no heads to take."""
        return max((layer.mixer.num_heads for layer in self.layers), default=0)

    @property
    def is_encoder(self) -> bool:
        return not all(layer.mixer.is_causal for layer in self.layers)

    def with_mixers(self, change: Callable[[int, Attention], Attention]) -> "Architecture":
        """`change` takes a layer's number and its mixer."""
        layers = (Layer(change(at, mixer), rest) for at, (mixer, rest) in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def has(self, kind: type[Block]) -> bool:
        return any(isinstance(block, kind) for layer in self.layers for block in layer.blocks)

    def states(self) -> dict[int, PerToken]:
        """What the cache holds, for each layer that has a part in it."""
        return {at: state for at, layer in enumerate(self.layers) if (state := layer.mixer.state())}

    @property
    def max_length(self) -> int | None:
        """The longest sequence whose cached keys stay valid, or None if any length will do."""
        return min((rope.max_length for rope in self.ropes if rope.max_length), default=None)

    def check_computable(self) -> None:
        """For the author of a decoder's family: raises on what the engines would compute wrongly."""
        norms = [self.head.norm]
        for layer in set(self.layers):
            weights = [weight for block in layer.blocks for weight in block.weights()]
            norms += (own := [weight for weight in weights if isinstance(weight, Norm)])
            matrices = (
                each for block in layer.blocks for one in block.projections() for each in one.matrices
            )
            roles = [norm.role for norm in own] + [matrix.role for matrix in matrices]
            if len(set(roles)) < len(roles):
                raise ValueError(f"a layer of {self.family} has two weights with one role: {sorted(roles)}")
        has_rms_norms = all(norm and not norm.is_centred for norm in norms)
        if (
            not has_rms_norms
            or self.head.projection.is_biased
            or self.embedding.norm
            or self.embedding.positions
        ):
            raise ValueError(
                "our decoders have only RMS norms, one before a head with no bias, and plain embeddings"
            )

    def check_length(self, max_total_tokens: int) -> None:
        for rope in self.ropes:
            if rope.max_length and max_total_tokens > rope.max_length:
                raise SetupError(
                    f"Requests of {max_total_tokens} tokens are too long for rope_type {rope.kind!r}, which "
                    f"changes the keys of all earlier tokens once a sequence passes {rope.max_length}",
                    f"pass --max-total-tokens {rope.max_length} or less.",
                )
