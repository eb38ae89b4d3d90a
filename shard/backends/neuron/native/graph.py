"""A graph that is being written, and the ordered inputs and outputs that loading will bind."""

from collections.abc import Callable
from typing import NamedTuple

from shard.backends.neuron.native import ops
from shard.backends.neuron.native.layout import Port, Role, TensorSpec
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.sdk.hlo import Fields, Scribe
from shard.model.ops import Activation
from shard.model.weights import Norm, Vector


def _softmax(x: Value) -> Value:
    rows = x.reshape(1, *x.sizes)
    weights = ops.exp(rows - rows.max(2).broadcast(rows.sizes, [0, 1]))
    return (weights / weights.sum(2).broadcast(rows.sizes, [0, 1])).reshape(*x.sizes)


_ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "silu": lambda x: x * x.apply("Logistic"),
    # What torch-neuronx itself turns torch's exact GELU into when it traces a BERT.
    "gelu": lambda x: x.apply("CustomCall", custom_call_target="AwsNeuronGelu"),
    "gelu_tanh": lambda x: x.apply("CustomCall", custom_call_target="AwsNeuronGeluApprxTanh"),
    "relu": lambda x: ops.maximum(x, 0.0),
    "sigmoid": lambda x: x.apply("Logistic"),
    "softplus": ops.softplus,
    "softmax": _softmax,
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
        if len(x.sizes) == 2:
            sizes = (1, -1) if x.sizes[1] == norm.size else (x.sizes[0], -1)
            return self.norm(x.reshape(*sizes, norm.size), norm).reshape(*x.sizes)
        gain = self._weights[self._prefix + norm.role]
        if not norm.is_centred:
            return ops.rms_norm(x, gain, norm.epsilon)
        wide = x.cast("f32")  # a layer norm is the RMS norm of values less their mean
        centred = wide - (wide.sum(2) / float(norm.size)).broadcast(wide.sizes, [0, 1])
        return self._biased(ops.rms_norm(centred, gain, norm.epsilon), norm.role).cast(x.dtype)

    def activate(self, x: Value, activation: Activation) -> Value:
        return _ACTIVATIONS[activation](x)

    def add(self, stream: Value, output: Value, scale: float) -> Value:
        output = output.cast(stream.dtype)
        return (output if scale == 1 else output * scale) + stream

    def soft_cap(self, x: Value, cap: float) -> Value:
        return ops.soft_cap(x, cap).cast(x.dtype)

    def widen(self, x: Value) -> Value:
        return x.cast("f32")

    def plus(self, x: Value, vector: Vector) -> Value:
        return x + self._spread(vector, x)

    def times(self, x: Value, vector: Vector) -> Value:
        return (x.cast("f32") * self._spread(vector, x.cast("f32"))).cast(x.dtype)

    def clamp(self, x: Value, least: float | None, most: float | None) -> Value:
        x = x if least is None else ops.maximum(x, least)
        return x if most is None else ops.minimum(x, most)

    def repeat(self, x: Value, like: Value, size: int = 1) -> Value:
        return ops.repeat(x, like.sizes[1], size)

    def resize(self, x: Value, size: int, new_size: int, offset: int = 0) -> Value:
        groups = x.reshape(x.sizes[0], -1, size)
        if new_size < size:
            return groups.narrow(2, 0, new_size).reshape(x.sizes[0], -1)
        before, after = (
            [ops.full(x.scribe, 0.0, x.dtype, (*groups.sizes[:2], count))] if count else []
            for count in (offset, new_size - size - offset)
        )
        return ops.concatenate([*before, groups, *after], 2).reshape(x.sizes[0], -1)

    def total(self, x: Value, size: int) -> Value:
        return ops.repeat(x.reshape(x.sizes[0], -1, size).sum(2), x.sizes[1])

    def top(self, x: Value, count: int, size: int) -> Value:
        _, best = ops.top_k(x.reshape(1, -1, size), count)
        sizes = (1, best.sizes[1], size, count)  # the sum runs over the last of four axes, as attention's do
        is_best = best.broadcast(sizes, [0, 1, 3]).compare("EQ", ops.iota(x.scribe, sizes, 2, "u32"))
        return is_best.cast(x.dtype).sum(3).reshape(*x.sizes)

    def _spread(self, vector: Vector, like: Value) -> Value:
        numbers = self._weights[self._prefix + vector.role].cast(like.dtype)
        return ops.repeat(numbers.broadcast((like.sizes[0], *numbers.sizes), [1]), like.sizes[1])

    def _biased(self, x: Value, role: str) -> Value:
        bias = self._weights.get(f"{self._prefix}{role}_bias")
        return x + bias.cast(x.dtype).broadcast(x.sizes, [len(x.sizes) - 1]) if bias else x
