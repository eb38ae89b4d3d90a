"""The operations that the forward pass is written in. Torch runs them, and the native engine traces them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from shard.model.states import Convolution, Recurrence
from shard.model.weights import Norm, Projection, Vector

if TYPE_CHECKING:
    from shard.model.architecture import Head
    from shard.model.blocks.attention import Attention
    from shard.model.blocks.experts import Experts

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "softplus", "softmax"]

_ONLY_IN_DECODERS = "no encoder of ours has this operation"


class Value(Protocol):
    """Some features for each token. The other operand is a number, or a value of the same features
    and precision.

    Never write `+=` or `*=`, which would overwrite a value in torch and not in a graph.
    """

    def __add__(self, other: Any, /) -> Any: ...

    def __mul__(self, other: Any, /) -> Any: ...

    def __truediv__(self, other: Any, /) -> Any: ...


V = TypeVar("V", bound=Value)


class Ops(Protocol[V]):
    """How tokens and features are laid out is an engine's affair, and only `attend`, `convolve` and `recur`
    know whose tokens they are. Between a block's projections, each core has only its share of the features.
    """

    def enter(self, layer: int | None) -> None:
        """The weights and the state from here on are this layer's, or those outside the layers."""

    def norm(self, x: V, norm: Norm) -> V: ...

    def project(self, x: V, projection: Projection) -> Sequence[V]:
        """The product with each matrix, with its bias and each token's adapter. An output's is summed over
        the cores, unless it is partial.
        """

    def sum_over_cores(self, x: V) -> V:
        """Of partial projections."""
        raise ValueError(_ONLY_IN_DECODERS)

    def activate(self, x: V, activation: Activation) -> V: ...

    def add(self, stream: V, output: V, scale: float) -> V:
        """stream + scale * output, which an engine may fuse with the product that gives `output`."""

    def widen(self, x: V) -> V:
        """In float32."""

    def plus(self, x: V, vector: Vector) -> V: ...

    def times(self, x: V, vector: Vector) -> V:
        """Where `x` has more features, each number of the vector is for as many neighbours."""

    def clamp(self, x: V, least: float | None, most: float | None) -> V: ...

    def soft_cap(self, x: V, cap: float) -> V:
        """As in HeadOps. It may overwrite what it is given."""

    def repeat(self, x: V, like: V, size: int = 1) -> V:
        """Each `size` features, as often as it takes to have those of `like`."""

    def resize(self, x: V, size: int, new_size: int, offset: int = 0) -> V:
        """Each `size` features, after `offset` zeros, are cut or filled with zeros to `new_size`."""

    def total(self, x: V, size: int) -> V:
        """Each feature becomes the sum of the `size` features that it is among."""

    def top(self, x: V, count: int, size: int) -> V:
        """1 for the `count` largest of each `size` features, and 0 for the others."""

    def embeddings(self) -> tuple[V, V]:
        """What the pass began with, and the tokens' embeddings for this layer."""
        raise ValueError(_ONLY_IN_DECODERS)

    def grow(self, queries: V, block: "Attention") -> V:
        """Times the block's `growths`."""
        raise ValueError(_ONLY_IN_DECODERS)

    def rotate(self, heads: Sequence[V], block: "Attention") -> Sequence[V]:
        """RoPE, of the queries and any keys. It may overwrite what it is given."""
        raise ValueError(_ONLY_IN_DECODERS)

    def attend(self, heads: Sequence[V], block: "Attention") -> V:
        """Over the tokens that each may see, earlier calls' too. The block's state takes in the new ones.

        `heads` are the queries, and the keys and values unless the block shares another's.
        """

    def convolve(
        self, parts: Sequence[V], convolution: Convolution, activation: Activation | None
    ) -> Sequence[V]:
        """The features of all parts are the convolution's. The results are in float32."""
        raise ValueError(_ONLY_IN_DECODERS)

    def recur(self, heads: Sequence[V], decays: V, strengths: V | None, recurrence: Recurrence) -> V:
        """`heads` are the queries, keys and values, and `strengths` ask for the delta rule. All float32."""
        raise ValueError(_ONLY_IN_DECODERS)

    def experts(self, x: V, shares: V, block: "Experts") -> V:
        """The outputs of the experts that have a share, by those shares. The result is partial."""
        raise ValueError(_ONLY_IN_DECODERS)


class HeadOps(Protocol[V]):
    """For a head. On Neuron it is a graph of its own, since only some tokens need it."""

    def norm(self, x: V, norm: Norm) -> V: ...

    def scores(self, x: V, head: "Head") -> V:
        """The product with the head's matrix, times its scale."""

    def soft_cap(self, x: V, cap: float) -> V:
        """cap * tanh(x / cap)"""
