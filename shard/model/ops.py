"""The operations that the forward pass is written in. Torch runs them, and the native engine traces them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from shard.model.weights import Norm, Projection

if TYPE_CHECKING:
    from shard.model.architecture import Head
    from shard.model.blocks.attention import Attention
    from shard.model.blocks.experts import Experts

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


class Value(Protocol):
    """Some features for each token. The other operand is a number, or a value of the same features.

    Never write `+=` or `*=`, which would overwrite a value in torch and not in a graph.
    """

    def __add__(self, other: Any, /) -> Any: ...

    def __mul__(self, other: Any, /) -> Any: ...


V = TypeVar("V", bound=Value)


class Ops(Protocol[V]):
    """How tokens and features are laid out is an engine's affair, and only `attend` knows whose tokens
    they are. Between a block's projections, each core has only its share of the features.
    """

    def enter(self, layer: int | None) -> None:
        """The weights and the state from here on are this layer's, or those outside the layers."""

    def norm(self, x: V, norm: Norm) -> V: ...

    def project(self, x: V, projection: Projection) -> Sequence[V]:
        """The product with each matrix, with its bias and each token's adapter. An output's is summed over
        the cores.
        """

    def activate(self, x: V, activation: Activation) -> V: ...

    def add(self, stream: V, output: V, scale: float) -> V:
        """stream + scale * output, which an engine may fuse with the product that gives `output`."""

    def rotate(self, queries: V, keys: V, block: "Attention") -> tuple[V, V]:
        """RoPE. It may overwrite what it is given."""

    def attend(self, queries: V, keys: V, values: V, block: "Attention") -> V:
        """Over the tokens that each may see, earlier calls' too. The block's state takes in the new ones."""

    def experts(self, x: V, block: "Experts") -> V:
        """A graph computes every expert, since it needs fixed shapes, where torch gathers the chosen ones."""


class HeadOps(Protocol[V]):
    """For a head. On Neuron it is a graph of its own, since only some tokens need it."""

    def norm(self, x: V, norm: Norm) -> V: ...

    def scores(self, x: V, head: "Head") -> V:
        """The product with the head's matrix, times its scale."""

    def soft_cap(self, x: V, cap: float) -> V:
        """cap * tanh(x / cap)"""
