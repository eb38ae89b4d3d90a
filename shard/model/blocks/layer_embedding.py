"""Gemma's embeddings for each layer: the stream gates a narrow vector that depends only on the token."""

from dataclasses import dataclass, field
from functools import cached_property

from shard.model.blocks.base import Block
from shard.model.ops import Activation, Ops, V
from shard.model.splits import Whole
from shard.model.weights import OUTSIDE, Matrix, Norm, Projection, Rows, Weight


@dataclass(frozen=True, kw_only=True)
class LayerEmbedding(Block):
    """It is so narrow that every core computes all of it, which spares a sum over the cores."""

    FOLDS_NORM = False

    context_norm: Norm
    activation: Activation
    context_rows: Rows = field(compare=False)  # this layer's, of a matrix that all layers have a part in

    @cached_property
    def matrices(self) -> tuple[Projection, ...]:
        hidden, narrow = self.hidden_size, Whole(self.context_norm.size)
        context = Matrix("context", f"{OUTSIDE}per_layer_model_projection", narrow, self.context_rows)
        return (
            Projection((context,), hidden),
            Projection((Matrix("embedding_gate", "per_layer_input_gate", narrow),), hidden),
            Projection((Matrix("embedding_out", "per_layer_projection", Whole(hidden)),), narrow.features),
        )

    def own_weights(self) -> tuple[Weight, ...]:
        return self.context_norm, *self.matrices

    def apply(self, ops: Ops[V], x: V) -> V:
        (first, own), (context, gate, output) = ops.embeddings(), self.matrices
        normed = ops.norm(ops.project(first, context)[0] * self.hidden_size**-0.5, self.context_norm)
        gates = ops.activate(ops.project(x, gate)[0], self.activation)
        return ops.project(gates * ((normed + own) * 0.5**0.5), output)[0]
