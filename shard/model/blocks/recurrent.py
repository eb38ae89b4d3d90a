"""What Mamba-2 and the gated delta rule share: a convolution, and a state for each head that decays."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

from shard.model.blocks.base import Block
from shard.model.ops import Activation, Ops, V
from shard.model.splits import Chain, Heads
from shard.model.states import Convolution, PerSequence, Recurrence
from shard.model.weights import Matrix, Norm, Projection, Vector, Weight


@dataclass(frozen=True, kw_only=True)
class Recurrent(Block):
    module: str
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    mixer_activation: Activation  # after the convolution
    mixer_bias: bool = False
    taps_bias: bool = False
    output_epsilon: float

    @property
    @abstractmethod
    def inputs(self) -> Projection: ...

    @property
    @abstractmethod
    def output_norm(self) -> Norm: ...

    @property
    @abstractmethod
    def convolved(self) -> Chain:
        """The queries, keys and values, in the order of the checkpoint."""

    @cached_property
    def recurrence(self) -> Recurrence:
        keys = Heads(self.key_heads, self.key_dim)
        return Recurrence(keys, Heads(self.key_heads, self.value_dim, self.value_heads))

    @cached_property
    def by_head(self) -> Heads:
        return replace(self.recurrence.values, size=1)

    @cached_property
    def convolution(self) -> Convolution:
        name, split = f"{self.module}.conv1d", self.convolved
        bias = Vector("taps_bias", f"{name}.bias", split) if self.taps_bias else None
        return Convolution(Vector("taps", f"{name}.weight", split, self.taps), bias)

    @cached_property
    def step_bias(self) -> Vector:
        return Vector("step_offset", f"{self.module}.dt_bias", self.by_head)

    @cached_property
    def rates(self) -> Vector:
        """A head's decay is its step times this."""
        return Vector("rates", f"{self.module}.A_log", self.by_head, is_log_of_negative=True)

    @cached_property
    def output(self) -> Projection:
        matrix = Matrix("o", f"{self.module}.out_proj", self.recurrence.values)
        return Projection((matrix,), self.hidden_size, self.mixer_bias, is_output=True)

    def own_weights(self) -> tuple[Weight, ...]:
        vectors = (*self.convolution.vectors, self.step_bias, self.rates)
        return self.inputs, self.output, self.output_norm, *vectors

    def state(self) -> PerSequence:
        return PerSequence(self.convolution, self.recurrence)

    def steps(self, ops: Ops[V], projected: V) -> V:
        """How much time each token is to each head."""
        return ops.activate(ops.plus(ops.widen(projected), self.step_bias), "softplus")
