"""The graphs that are on the cores, and the tensors through which the host feeds them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from shard.backends.neuron.native.layout import Port
from shard.backends.neuron.native.sdk.seam import Run, Runtime
from shard.backends.neuron.native.shapes import Kind, Shape
from shard.backends.neuron.native.weights import TORCH_TYPES

Feed = np.ndarray | Sequence[float] | float  # one number fills its input, and zeros follow a short array
Feeds = Mapping[str, Feed]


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
        self.absent: dict[Shape, str] = {}  # those that it should have, each with why it has not
        self.memory: dict[Shape, int] = {}  # the bytes that loading each took on a core
        self.runtime: Runtime | None = None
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
        """As a `Run`. A graph takes the feeds that it has an input for."""
        for name, view in self._views[shape]:
            feed = feeds[name]
            if isinstance(feed, np.ndarray):
                view[: feed.size], view[feed.size :] = feed.reshape(-1), 0
            else:
                view[:] = feed
        return self._runs[shape](self._tensors[shape], cores_read)
