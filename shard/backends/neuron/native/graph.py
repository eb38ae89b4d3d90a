"""A graph that is being written, and the ordered inputs and outputs that loading will bind."""

from collections.abc import Callable
from typing import NamedTuple

from shard.backends.neuron.native import ops
from shard.backends.neuron.native.layout import Port, Role, TensorSpec
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.sdk.hlo import Fields, Scribe
from shard.model.ops import Activation
from shard.model.weights import Norm

_ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "silu": lambda x: x * x.apply("Logistic"),
    # What torch-neuronx itself turns torch's exact GELU into when it traces a BERT.
    "gelu": lambda x: x.apply("CustomCall", custom_call_target="AwsNeuronGelu"),
    "gelu_tanh": lambda x: x.apply("CustomCall", custom_call_target="AwsNeuronGeluApprxTanh"),
    "relu": lambda x: ops.maximum(x, 0.0),
}


class Graph:
    def __init__(self) -> None:
        self.scribe = Scribe()
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self._parameters: dict[str, Value] = {}
        self._results: list[Value] = []

    def fed(self, name: str, dtype: str, *sizes: int) -> Value:
        """An input that the host writes before each call."""
        return self.parameter(name, "host", TensorSpec(dtype, sizes))

    def weight(self, name: str, spec: TensorSpec) -> Value:
        return ops.resident(self.parameter(name, "weight", spec))

    def cache(self, name: str, spec: TensorSpec) -> Value:
        """A large state. A graph that changes it gives it back through `update`."""
        return ops.resident(self.parameter(name, "state", spec))

    def parameter(self, name: str, role: Role, spec: TensorSpec) -> Value:
        node = self.scribe.parameter(*spec)
        self.inputs.append(Port(name, role, spec))
        self._parameters[name] = Value(self.scribe, node, *spec)
        return self._parameters[name]

    def output(self, name: str, role: Role, value: Value) -> None:
        self.outputs.append(Port(name, role, TensorSpec(value.dtype, value.sizes)))
        self._results.append(value)

    def update(self, name: str, value: Value) -> None:
        """Write a cache in place."""
        self.scribe.alias(value.node, self._parameters[name].node)
        self.output(name, "state", value)

    def instructions(self) -> list[Fields]:
        """For counting, in place of `finish`."""
        return self.scribe.rooted([value.node for value in self._results])

    def finish(self, name: str) -> "Traced":
        module = self.scribe.finish(name, [value.node for value in self._results])
        return Traced(module, self.inputs, self.outputs)


class Traced(NamedTuple):
    module: bytes  # an HloModuleProto
    inputs: list[Port]
    outputs: list[Port]


def trace(name: str, write: Callable[[Graph], None]) -> Traced:
    graph = Graph()
    write(graph)
    return graph.finish(name)


class GraphOps:
    """The operations of the forward pass that every graph writes alike.

    `weights` are the graph's, by "<layer>.<role>", or by role alone outside the layers.
    """

    def __init__(self, weights: dict[str, Value]) -> None:
        self._weights, self._prefix = weights, ""

    def enter(self, layer: int | None) -> None:
        self._prefix = "" if layer is None else f"{layer}."

    def norm(self, x: Value, norm: Norm) -> Value:
        if len(x.sizes) == 2:  # of heads
            x = x.reshape(x.sizes[0], -1, norm.size)
        gain = self._weights[self._prefix + norm.role]
        if not norm.is_centred:
            return ops.rms_norm(x, gain, norm.epsilon)
        wide = x.cast("f32")  # a layer norm is the RMS norm of values less their mean
        centred = wide - (wide.sum(2) / float(norm.size)).broadcast(wide.sizes, [0, 1])
        return self._biased(ops.rms_norm(centred, gain, norm.epsilon), norm.role).cast(x.dtype)

    def activate(self, x: Value, activation: Activation) -> Value:
        return _ACTIVATIONS[activation](x)

    def add(self, stream: Value, output: Value, scale: float) -> Value:
        return (output if scale == 1 else output * scale) + stream

    def soft_cap(self, x: Value, cap: float) -> Value:
        return ops.soft_cap(x, cap).cast(x.dtype)

    def _biased(self, x: Value, role: str) -> Value:
        bias = self._weights.get(f"{self._prefix}{role}_bias")
        return x + bias.broadcast(x.sizes, [len(x.sizes) - 1]) if bias else x
