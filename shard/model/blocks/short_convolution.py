"""LFM2's mixer: out(after * convolution(before * inner))."""

from dataclasses import dataclass
from functools import cached_property

from shard.model.blocks.base import Block
from shard.model.ops import Ops, V
from shard.model.splits import Even
from shard.model.states import Convolution, PerSequence
from shard.model.weights import Matrix, Projection, Vector, Weight


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Block):
    taps: int
    mixer_bias: bool = False

    @cached_property
    def inputs(self) -> Projection:
        matrices = (
            Matrix(role, "conv.in_proj", Even(self.hidden_size)) for role in ("before", "after", "inner")
        )
        return Projection(tuple(matrices), self.hidden_size, self.mixer_bias)

    @cached_property
    def output(self) -> Projection:
        matrix = Matrix("o", "conv.out_proj", Even(self.hidden_size))
        return Projection((matrix,), self.hidden_size, self.mixer_bias, is_output=True)

    @cached_property
    def convolution(self) -> Convolution:
        split = Even(self.hidden_size)
        bias = Vector("taps_bias", "conv.conv.bias", split) if self.mixer_bias else None
        return Convolution(Vector("taps", "conv.conv.weight", split, self.taps), bias)

    def own_weights(self) -> tuple[Weight, ...]:
        return self.inputs, self.output, *self.convolution.vectors

    def state(self) -> PerSequence:
        return PerSequence(self.convolution)

    def apply(self, ops: Ops[V], x: V) -> V:
        before, after, inner = ops.project(x, self.inputs)
        (mixed,) = ops.convolve([before * inner], self.convolution, None)
        return ops.project(mixed * ops.widen(after), self.output)[0]
