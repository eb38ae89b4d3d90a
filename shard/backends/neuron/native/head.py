"""The graph that turns chosen hidden states, which a trunk left on the device, into logits."""

from shard.backends.neuron.native import ops
from shard.backends.neuron.native.graph import Graph
from shard.backends.neuron.native.graph_ops import GraphOps
from shard.backends.neuron.native.layout import Layout, TensorSpec
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.shapes import Shape
from shard.model.architecture import Head
from shard.model.forward import logits


def write_head(graph: Graph, layout: Layout, shape: Shape) -> None:
    """Each core returns [rows, its share of the vocabulary], so the host need not transpose."""
    graph.output("logits", "host", head_logits(graph, layout, shape).reshape(shape.rows, -1))


def head_logits(graph: Graph, layout: Layout, shape: Shape) -> Value:
    """[rows, 1, the core's share of the vocabulary]."""
    model, rows = layout.model, shape.rows
    picks = graph.fed("picks", "s32", rows)
    states = graph.parameter("states", "state", TensorSpec(layout.dtype, (shape.extent, model.hidden_size)))
    weights = {name: graph.weight(name, spec) for name, spec in layout.head_weights.items()}
    return logits(model.head, _HeadOps(weights), states.take(0, picks).reshape(rows, 1, -1))


class _HeadOps(GraphOps):
    def scores(self, x: Value, head: Head) -> Value:
        rows = x.sizes[0]
        product = ops.dot(self._weights["head"], x.permute(2, 1, 0).reshape(-1, rows), (0, 0))
        product = product.reshape(-1, 1, rows).permute(2, 1, 0)
        return product if head.scale == 1 else product * head.scale
