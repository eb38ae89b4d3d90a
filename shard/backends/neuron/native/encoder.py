"""An encoder on one NeuronCore: its graph, from summed embeddings to scores, and the host's side of it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from shard.backends.base import Capabilities, Rows, Window
from shard.backends.embeddings import Embeddings
from shard.backends.neuron.native import attention, ops
from shard.backends.neuron.native.device import Device, as_fed
from shard.backends.neuron.native.graph import Graph, GraphOps
from shard.backends.neuron.native.layout import Layout, TensorSpec
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.shapes import Shape, assign
from shard.backends.neuron.native.weights import TORCH_TYPES, Shards, without_infinities
from shard.checkpoint.reader import Weights
from shard.model.architecture import Head
from shard.model.blocks.attention import Attention
from shard.model.forward import forward, logits
from shard.model.ops import Ops
from shard.model.weights import Norm, Projection, Weight
from shard.tasks import TASKS


def write_encoder(graph: Graph, layout: Layout, shape: Shape) -> None:
    model, width, rows = layout.model, shape.width, shape.rows
    embeddings = graph.fed("embeddings", layout.dtype, width, rows, model.hidden_size)
    lengths = graph.fed("lengths", "s32", rows)
    weights = {_key(layer, role): graph.weight(name, spec) for name, spec, layer, role in _weights(layout)}
    pairs = (rows, width, width)
    encoder = _EncoderOps(weights, lengths.broadcast(pairs, [0]) > ops.iota(graph.scribe, pairs, 2))
    scores = logits(model.head, encoder, forward(model, encoder, embeddings))
    scoring = TASKS[layout.config.task].scoring
    for column, name in enumerate(scoring.outputs if scoring else ()):
        graph.output(name, "host", scores.narrow(2, column, 1).reshape(width, rows))


def encoder_weights(layout: Layout, stored: Weights) -> Iterator[tuple[str, Shards]]:
    for name, spec, layer, role in _weights(layout):
        yield name, [stored.read(layer, role).to(TORCH_TYPES[spec.dtype], copy=True)]


def _weights(layout: Layout) -> Iterator[tuple[str, TensorSpec, int | None, str]]:
    """Each one's name in the graph, its form there, its layer and its role."""
    model = layout.model
    listed: list[tuple[int | None, Weight | None]] = [(None, model.embedding.norm)]
    for index, layer in enumerate(model.layers):
        listed += [(index, projection) for block in layer.blocks for projection in block.projections()]
        listed += [(index, norm) for norm in layout.norms(index)]
    for place, weight in (*listed, (None, model.head.projection)):
        for role, piece in weight.pieces().items() if weight else ():
            module, is_bias, _ = _key(place, role).partition("_bias")
            spec = TensorSpec("f32" if isinstance(weight, Norm) else layout.dtype, piece.shape)
            yield f"{module}.{'bias' if is_bias else 'weight'}", spec, place, role


def _key(layer: int | None, role: str) -> str:
    return role if layer is None else f"{layer}.{role}"


class _EncoderOps(GraphOps, Ops[Value]):
    """A value is [width, rows, features], which is the order that attention takes."""

    def __init__(self, weights: dict[str, Value], visible: Value) -> None:
        super().__init__(weights)
        self._visible = visible

    def project(self, x: Value, projection: Projection) -> Sequence[Value]:
        width, rows = x.sizes[:2]
        tokens, roles = x.reshape(width * rows, -1), [matrix.role for matrix in projection.matrices]
        products = (ops.dot(tokens, self._weights[self._prefix + role], (1, 1)) for role in roles)
        return [biased.reshape(width, rows, -1) for biased in map(self._biased, products, roles)]

    def attend(self, heads: Sequence[Value], block: Attention) -> Value:
        queries, keys, values = (x.reshape(*x.sizes[:2], -1, block.head_dim) for x in heads)
        scaled = queries / (1 / block.query_scale)
        return attention.attend([attention.Dense.of(scaled, keys, values, self._visible, block.score_cap)])

    def scores(self, x: Value, head: Head) -> Value:
        return self.project(x, head.projection)[0].cast("f32")


class NativeEncoder:
    def __init__(self, layout: Layout, device: Device, embeddings: Embeddings) -> None:
        self.capabilities = Capabilities.of(layout.config, layout.model.vocab_size)
        self.shapes = device.shapes
        self._layout, self.device, self._embeddings = layout, device, embeddings

    def warmup(self, window: Window) -> list[Rows]:
        return [self.run(shape, [window])[0] for shape in self.shapes]

    def encode(self, windows: Sequence[Window]) -> list[Rows]:
        results: dict[int, Rows] = {}
        for shape, numbers in assign([window.shape[1] for window in windows], self.shapes):
            for number, scores in zip(numbers, self.run(shape, [windows[at] for at in numbers]), strict=True):
                # On a NeuronCore, one window's NaN reaches the others of its call.
                is_own = len(numbers) == 1 or np.isfinite(scores).all()
                results[number] = scores if is_own else self.encode([windows[number]])[0]
        return [results[number] for number in range(len(windows))]

    def run(self, shape: Shape, windows: Sequence[Window]) -> list[Rows]:
        dtype = TORCH_TYPES[self._layout.dtype]
        embeddings = torch.zeros(shape.width, shape.rows, self._layout.model.hidden_size, dtype=dtype)
        lengths = np.ones(shape.rows, np.int32)  # a spare row sees one token, so that its softmax is sound
        for row, window in enumerate(windows):
            lengths[row] = count = window.shape[1]
            embeddings[:count, row] = self._embeddings.of(window)
        feeds = {"embeddings": as_fed(without_infinities(embeddings)), "lengths": lengths}
        outputs = self.device.run(shape, feeds, -1)
        scores = torch.stack(outputs, 2).numpy()  # a copy, which the next call leaves alone
        return [scores[: lengths[row], row] for row in range(len(windows))]
