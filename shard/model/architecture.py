"""Everything that an engine needs to know about a model. `forward` says what is computed from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from shard.model.blocks.attention import Attention
from shard.model.blocks.base import Block
from shard.model.states import PerSequence, PerToken
from shard.model.weights import Norm, Projection, Weight
from shard.types import SetupError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

B = TypeVar("B", bound=Block)


@dataclass(frozen=True)
class Rope:
    """Turns dimensions i and i + rotary_dim / 2 of a head by the angle position * frequencies[i]."""

    kind: str  # the config's rope_type
    theta: float
    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # multiplies cosines and sines, and so only the dimensions that turn
    # Once a sequence is longer than this, transformers turns even its earlier tokens by other angles.
    short_length: int | None = None
    long_frequencies: tuple[float, ...] = ()  # those angles, unless they change with every further token

    def cos_sin(
        self, positions: "ArrayLike", is_long: bool = False
    ) -> "tuple[NDArray[np.float32], NDArray[np.float32]]":
        """Each is [*positions' shape, rotary_dim / 2]. Angles are rounded to float32, as in training."""
        import numpy as np  # doctor reads this package, and starts sooner without numpy

        frequencies = self.long_frequencies if is_long and self.long_frequencies else self.frequencies
        angles = np.asarray(positions, np.float32)[..., None] * np.array(frequencies, np.float32)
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
    by_layer: "LayerTable | None" = None

    @property
    def types_read(self) -> int:
        """How many a window's token types may be, or 0 if they are ignored, as RoBERTa's are."""
        return self.token_types if self.padding_id is None else 0


class LayerTable(NamedTuple):
    """A second table, whose rows have `width` features for each layer. They are multiplied by its root."""

    rows: int
    width: int
    module: str = "embed_tokens_per_layer"


class Layer(NamedTuple):
    mixer: Block | None  # the only block through which tokens affect each other
    feed_forward: Block | None
    extra: Block | None = None

    @property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(filter(None, self))

    def weights(self) -> list[Weight]:
        return [weight for block in self.blocks for weight in block.weights()]


@dataclass(frozen=True)
class Head:
    """cap(projection(norm(x)) * scale): a logit for each word of the vocabulary, or the scores of a task.

    A task that pools has a projection with no matrices, and takes norm(x).
    """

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
    spellings: tuple[tuple[str, str], ...] = ()  # parts of those names, each with what may be stored instead
    skipped: tuple[str, ...] = ()  # tensors that play no part, by how their names go on after `layers_module`
    unimplemented: tuple[str, ...] = ()  # config entries that this record fails to express
    is_encoder: bool = (
        False  # it reads each text in one pass and keeps no cache, be its attention causal or not
    )

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def attentions(self) -> dict[int, Attention]:
        """By layer."""
        return {at: mixer for at, (mixer, *_) in enumerate(self.layers) if isinstance(mixer, Attention)}

    @property
    def num_heads(self) -> int:
        """The most that a layer has, beyond which more cores have no heads to take."""
        recurrent = (state.recurrence.heads() for state in self.recurrent().values() if state.recurrence)
        return max([*(mixer.num_heads for mixer in self.attentions.values()), *recurrent], default=0)

    def with_mixers(self, change: Callable[[int, Attention], Attention]) -> "Architecture":
        """`change` takes the number of a layer with attention, and that block."""
        layers = list(self.layers)
        for at, mixer in self.attentions.items():
            layers[at] = layers[at]._replace(mixer=change(at, mixer))
        return replace(self, layers=tuple(layers))

    def blocks(self, kind: type[B]) -> list[B]:
        """The different ones of a kind, also those within others."""
        every = (
            part for layer in dict.fromkeys(self.layers) for block in layer.blocks for part in block.parts()
        )
        return list(dict.fromkeys(part for part in every if isinstance(part, kind)))

    def states(self) -> dict[int, PerToken]:
        """What the cache holds for each token, by layer."""
        return {at: state for at, mixer in self.attentions.items() if (state := mixer.state())}

    def recurrent(self) -> dict[int, PerSequence]:
        """What it holds for each sequence, by layer."""
        states = {at: mixer.state() for at, (mixer, *_) in enumerate(self.layers) if mixer}
        return {at: state for at, state in states.items() if isinstance(state, PerSequence)}

    def keys_of(self, layer: int) -> int:
        """The layer whose keys and values a layer's attention reads."""
        window = self.attentions[layer].window
        return max(at for at, state in self.states().items() if at <= layer and state.window == window)

    @property
    def short_length(self) -> int | None:
        """Past so many tokens a sequence is *long*, and all its keys are turned by other angles."""
        return min((rope.short_length or 0 for rope in self.ropes if rope.long_frequencies), default=None)

    @property
    def max_length(self) -> int | None:
        """The longest sequence whose cached keys stay valid, or None if any length will do."""
        limits = (rope.short_length for rope in self.ropes if not rope.long_frequencies)
        return min(filter(None, limits), default=None)

    def check_computable(self) -> None:
        """For the author of a decoder's family: raises on what the engines would compute wrongly."""
        norms = [self.head.norm, *filter(None, [self.embedding.norm])]
        for layer in set(self.layers):
            weights = layer.weights()
            norms += (weight for weight in weights if isinstance(weight, Norm))
            parts = (
                each for one in weights for each in (one.matrices if isinstance(one, Projection) else [one])
            )
            roles = [part.role for part in parts]
            if len(set(roles)) < len(roles):
                raise ValueError(f"a layer of {self.family} has two weights with one role: {sorted(roles)}")
        has_rms_norms = all(norm and not norm.is_centred for norm in norms)
        if not has_rms_norms or self.head.projection.is_biased or self.embedding.positions:
            raise ValueError(
                "our decoders have only RMS norms, one before a head with no bias, and plain embeddings"
            )
        mixers, recurrent = set(self.attentions.values()), self.recurrent().values()
        kinds: dict[str, set[object]] = {
            "kind of window": {mixer.is_chunked for mixer in mixers if mixer.window},
            "growth": {(m.growth_rate, m.growth_period, m.growth_lead) for m in mixers if m.growth_rate},
            "length of convolution": {state.convolution.kept for state in recurrent},
        }
        if several := [name for name, found in kinds.items() if len(found) > 1]:
            raise ValueError(f"the layers of {self.family} need one {several[0]}")
        if recurrent and any(mixer.window for mixer in mixers):
            raise ValueError("our cache keeps no window beside a recurrent state")

    def check_length(self, max_total_tokens: int) -> None:
        if self.max_length and max_total_tokens > self.max_length:
            raise SetupError(
                f"Requests of {max_total_tokens} tokens are too long for rope_type 'dynamic', which "
                f"changes the keys of all earlier tokens once a sequence passes {self.max_length}",
                f"pass --max-total-tokens {self.max_length} or less.",
            )
