"""A graph that is being written, and the ordered inputs and outputs that loading will bind."""

from collections.abc import Callable
from typing import NamedTuple

from shard.backends.neuron.native import ops, sdk
from shard.backends.neuron.native.layout import TensorSpec
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.record import Port, Role


class Graph:
    def __init__(self, scribe: sdk.Scribe) -> None:
        self.scribe = scribe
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
        node = self.scribe.emit("Parameter", *spec, parameter_number=len(self.inputs))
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

    def root(self) -> sdk.Node:
        members = [port.spec for port in self.outputs]
        return self.scribe.emit_tuple("Tuple", members, *(value.node for value in self._results))


class Traced(NamedTuple):
    module: sdk.Module
    inputs: list[Port]
    outputs: list[Port]


def trace(name: str, write: Callable[[Graph], None]) -> Traced:
    graphs: list[Graph] = []

    def write_all(scribe: sdk.Scribe) -> sdk.Node:
        graphs.append(Graph(scribe))
        write(graphs[0])
        return graphs[0].root()

    module = sdk.trace(name, write_all)
    return Traced(module, graphs[0].inputs, graphs[0].outputs)
