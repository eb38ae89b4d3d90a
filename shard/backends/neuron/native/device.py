"""Compiled graphs on the cores, bound to shared weights and states as their record says."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shard.backends.neuron.failures import explaining
from shard.backends.neuron.native import sdk
from shard.backends.neuron.native.layout import TensorSpec
from shard.backends.neuron.native.profile import ENGINE
from shard.backends.neuron.native.record import CompiledGraph, Port
from shard.backends.neuron.native.shapes import Kind, Shape
from shard.backends.neuron.native.weights import TORCH_TYPES, Shards
from shard.config import ShardConfig
from shard.system.files import read_bytes

Feed = np.ndarray | Sequence[float] | float  # one number fills its input
Feeds = Mapping[str, Feed]
Run = Callable[[Sequence[Tensor], int], list[Tensor]]  # as `sdk.Program.run`

_IDLE_FEEDS = {"kept": 1, "scales": 1, "edited_tokens": -1}


def as_fed(tensor: Tensor) -> np.ndarray:
    """Small operations are several times quicker in numpy. It has no bfloat16, so those go as their bits."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class Device:
    """`fed` has each graph's inputs that the host writes."""

    def __init__(self, fed: Mapping[Shape, Sequence[Port]], runs: Mapping[Shape, Run]) -> None:
        self.shapes = list(runs)
        self.by_kind: dict[Kind, list[Shape]] = {}  # the smallest first
        for shape in sorted(runs):
            self.by_kind.setdefault(shape.kind, []).append(shape)
        self._runs = runs
        # Each input is copied into a tensor that is made once, through a flat view of it.
        self._tensors = {
            shape: [torch.zeros(spec.sizes, dtype=TORCH_TYPES[spec.dtype]) for _, _, spec in ports]
            for shape, ports in fed.items()
        }
        self._views = {
            shape: [
                (port.name, as_fed(tensor.view(-1))) for port, tensor in zip(fed[shape], tensors, strict=True)
            ]
            for shape, tensors in self._tensors.items()
        }

    def run(self, shape: Shape, feeds: Feeds, cores_read: int = 0) -> list[Tensor]:
        """As `sdk.Program.run`. A graph takes the feeds that it has an input for."""
        for name, view in self._views[shape]:
            feed = feeds[name]
            view[:] = feed.reshape(-1) if isinstance(feed, np.ndarray) else feed
        return self._runs[shape](self._tensors[shape], cores_read)

    def run_idle(self, shape: Shape) -> None:
        """Run a graph that is no trunk so that it changes nothing that a slot holds."""
        self.run(shape, {name: _IDLE_FEEDS.get(name, 0) for name, _ in self._views[shape]})


def load_device(
    config: ShardConfig, graphs: Sequence[CompiledGraph], folder: Path, weights: Iterable[tuple[str, Shards]]
) -> Device:
    sdk.start_runtime()
    memory = _Memory(config.num_cores, graphs, weights)
    return Device(
        {graph.shape: [port for port in graph.inputs if port.role == "host"] for graph in graphs},
        {graph.shape: explaining(memory.load(graph, folder).run, config, ENGINE) for graph in graphs},
    )


class _Memory:
    """The weights and states that the graphs share."""

    def __init__(
        self, cores: int, graphs: Sequence[CompiledGraph], weights: Iterable[tuple[str, Shards]]
    ) -> None:
        self._cores = cores
        self._buffers: dict[str, sdk.Buffer] = {}
        for name, shards in weights:
            self._buffers[name] = sdk.upload(shards)
            del shards  # before the next are read
        states = [port for graph in graphs for port in graph.inputs + graph.outputs if port.role == "state"]
        largest = {port.name: port.spec for port in sorted(states, key=lambda port: port.spec.sizes)}
        self._buffers |= {name: self._zeros(spec) for name, spec in largest.items()}

    def load(self, graph: CompiledGraph, folder: Path) -> sdk.Program:
        # A cache is both an input and an output, and must be one buffer.
        bound = {port: self._buffer(port) for port in dict.fromkeys(graph.inputs + graph.outputs)}
        return sdk.Program(
            read_bytes(folder / graph.file),
            self._cores,
            inputs=[bound[port] for port in graph.inputs],
            outputs=[bound[port] for port in graph.outputs],
            fed=[bound[port] for port in graph.inputs if port.role == "host"],
            returned=[bound[port] for port in graph.outputs if port.role == "host"],
        )

    def _buffer(self, port: Port) -> sdk.Buffer:
        if port.role == "host":
            return self._zeros(port.spec)
        whole = self._buffers[port.name]
        return sdk.first_rows(whole, port.spec.sizes[0]) if port.role == "state" else whole

    def _zeros(self, spec: TensorSpec) -> sdk.Buffer:
        # numpy's zeros take no memory until they are written, and a layer's cache can be large.
        zeros = torch.from_numpy(np.zeros(spec.nbytes, np.uint8)).view(TORCH_TYPES[spec.dtype])
        return sdk.upload([zeros.view(spec.sizes)] * self._cores)
