"""Puts weights, states and graphs on the cores, bound to each other as their record says."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from loguru import logger

from shard.backends.neuron.failures import CoresStuck, OutOfDeviceMemory, explain, explaining
from shard.backends.neuron.native.device import Device
from shard.backends.neuron.native.layout import Port, TensorSpec
from shard.backends.neuron.native.profile import ENGINE
from shard.backends.neuron.native.record import CompiledGraph
from shard.backends.neuron.native.sdk.seam import Buffer, Run, Runtime
from shard.backends.neuron.native.shapes import OF_THE_SHORTLIST, Shape, by_need, essential
from shard.backends.neuron.native.weights import TORCH_TYPES, Shards
from shard.backends.neuron.runtime import keeping_rings
from shard.config import ShardConfig
from shard.system.files import read_bytes, size
from shard.types import SetupError

_NO_ROOM = "out of device memory"


@dataclass
class Residents:
    """What a device holds. Weights are uploaded at once, and a state when the first graph needs it."""

    runtime: Runtime
    config: ShardConfig
    folder: Path  # of the NEFFs
    graphs: Sequence[CompiledGraph]
    _buffers: dict[str, Buffer] = field(default_factory=dict)
    _runs: dict[Shape, Run] = field(default_factory=dict)
    _memory: dict[Shape, int] = field(default_factory=dict)

    def upload(self, weights: Iterable[tuple[str, Shards]]) -> None:
        for name, shards in weights:
            self._buffers[name] = self.runtime.upload(shards)
            del shards  # before the next are read

    @contextmanager
    def editing(self, name: str) -> Iterator[Shards]:
        """A weight as the cores have it. They get it back at the end of the block."""
        shards = self.runtime.download(self._buffers[name])
        yield shards
        self.runtime.write(self._buffers[name], shards)

    def load_all(self) -> Device:
        for graph in self.graphs:
            self._require(graph)
        return self._device({})

    def load_what_fits(self) -> Device:
        """A decoder's essential graphs, and then each of the others unless the device is full."""
        by_shape = {graph.shape: graph for graph in self.graphs}
        absent: dict[Shape, str] = {}
        for shape in essential(by_shape):
            self._require(by_shape[shape])
        others = [shape for shape in by_need(by_shape) if shape not in self._runs]
        for shape in [shape for shape in others if shape.kind not in OF_THE_SHORTLIST]:
            try:
                self._load(by_shape[shape])
            except OutOfDeviceMemory:
                absent[shape] = _NO_ROOM
            except SetupError as error:
                raise self._not_loaded(shape, error) from error
        if absent:
            logger.warning(
                f"Serving without the graphs {', '.join(shape.name for shape in absent)}, "
                "which do not fit in device memory. Answers are the same, and slower. For room, compile "
                "for a lower --max-batch-total-tokens, or for more --num-cores"
            )
        listing = [by_shape[shape] for shape in others if shape.kind in OF_THE_SHORTLIST]
        return self._device(absent | self._load_shortlist(listing))

    def _load_shortlist(self, graphs: Sequence[CompiledGraph]) -> dict[Shape, str]:
        """All of its graphs, or else none, with the reason."""
        before = dict(self._buffers)
        for graph in graphs:
            try:
                self._load(graph)
            except CoresStuck as error:
                raise self._not_loaded(graph.shape, error) from error
            except SetupError as error:
                reason = f"{graph.shape.name} did not load: {error.cause}"
                logger.warning(f"The plain head serves, since {reason}")
                self._buffers = before
                for each in graphs:
                    self._runs.pop(each.shape, None)
                return {each.shape: reason for each in graphs}
        return {}

    def _require(self, graph: CompiledGraph) -> None:
        try:
            self._load(graph)
        except SetupError as error:
            raise self._not_loaded(graph.shape, error) from error

    def _not_loaded(self, shape: Shape, error: SetupError) -> SetupError:
        where = f"Loading the graph {shape.name} failed, with {len(self._runs)} of {len(self.graphs)} loaded"
        return type(error)(f"{where}{_usage(self.runtime.memory_in_use())}. {error.cause}", error.fix)

    def _load(self, graph: CompiledGraph) -> None:
        neff = read_bytes(self.folder / graph.file)
        try:
            # A cache is both an input and an output, and must be one buffer.
            bound = {port: self._buffer(port) for port in dict.fromkeys(graph.inputs + graph.outputs)}
            before = self.runtime.memory_in_use()
            with keeping_rings():
                run = self.runtime.load(
                    neff,
                    inputs=[bound[port] for port in graph.inputs],
                    outputs=[bound[port] for port in graph.outputs],
                    fed=[bound[port] for port in graph.fed],
                    returned=[bound[port] for port in graph.outputs if port.role == "host"],
                )
            if not self.config.emulate:  # a first run is slow, and takes memory too
                run(idle_feeds(graph), 0)
        except CoresStuck:
            raise
        except Exception as error:
            raise explain(error, self.config, ENGINE) from error
        self._runs[graph.shape] = explaining(run, self.config, ENGINE)
        after = self.runtime.memory_in_use()
        if before is not None and after is not None:
            self._memory[graph.shape] = after - before
        logger.log("DEBUG" if self.config.emulate else "INFO", f"Loaded {graph.shape.name}{_usage(after)}")

    def _buffer(self, port: Port) -> Buffer:
        if port.role == "host":
            return self._zeros(port.spec)
        if port.role == "weight":
            return self._buffers[port.name]
        if port.name not in self._buffers:
            ports = (each for graph in self.graphs for each in graph.inputs + graph.outputs)
            specs = [each.spec for each in ports if each[:2] == port[:2]]
            self._buffers[port.name] = self._zeros(max(specs, key=lambda spec: spec.sizes))
        return self.runtime.first_rows(self._buffers[port.name], port.spec.sizes[0])

    def _zeros(self, spec: TensorSpec) -> Buffer:
        # numpy's zeros take no memory until they are written, and a layer's cache can be large.
        zeros = torch.from_numpy(np.zeros(spec.nbytes, np.uint8)).view(TORCH_TYPES[spec.dtype])
        return self.runtime.upload([zeros.view(spec.sizes)] * self.config.num_cores)

    def _device(self, absent: dict[Shape, str]) -> Device:
        fed = {graph.shape: graph.fed for graph in self.graphs if graph.shape in self._runs}
        device = Device(fed, self._runs)
        device.absent, device.memory, device.runtime = absent, self._memory, self.runtime
        return device


def idle_feeds(graph: CompiledGraph) -> list[torch.Tensor]:
    """They write only to the cache's spare block. A scale of 0 would make NaN of an infinity."""
    return [
        torch.full(spec.sizes, int(name == "scales"), dtype=TORCH_TYPES[spec.dtype])
        for name, _, spec in graph.fed
    ]


def _usage(used: int | None) -> str:
    return "" if used is None else f"; the fullest core holds {size(used)}"
