"""The encoder as a graph for one NeuronCore: from summed embeddings to the logits of a start and an end."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from shard.answering.model import REVISION, EncoderModel
from shard.answering.shapes import EncoderRecord, plan_shapes
from shard.backends.neuron.compile_workers import write_neffs
from shard.backends.neuron.failures import explained
from shard.backends.neuron.native import attention, ops, sdk
from shard.backends.neuron.native.compiling import open_sdk
from shard.backends.neuron.native.graph import Graph, Traced, trace
from shard.backends.neuron.native.layout import HLO_TYPES, TensorSpec
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.profile import ENGINE
from shard.backends.neuron.native.record import CompiledGraph, neff_file
from shard.backends.neuron.native.shapes import Shape
from shard.config import ShardConfig
from shard.files import sha256

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    # What torch-neuronx itself turns torch's exact GELU into when it traces a BERT.
    "gelu": lambda value: value.apply("CustomCall", custom_call_target="AwsNeuronGelu"),
    "gelu_tanh": ops.gelu_tanh,
    "relu": lambda value: ops.maximum(value, value.matching(0.0)),
}


def compile_encoder(
    config: ShardConfig, folder: Path, workers: int, progress: Callable[[int, int], None]
) -> None:
    """Write every NEFF and their record. Needs neither a device nor the weights."""
    traced = trace_graphs(config)
    jobs = {neff_file(shape): partial(sdk.compile_module, graph.module) for shape, graph in traced.items()}
    write_neffs(jobs, folder, workers, progress)
    graphs = [
        CompiledGraph(shape=shape, sha256=sha256(folder / neff_file(shape)), inputs=inputs, outputs=outputs)
        for shape, (_, inputs, outputs) in traced.items()
    ]
    EncoderRecord(encoder_revision=REVISION, graphs=graphs).write(folder)


def trace_graphs(config: ShardConfig) -> dict[Shape, Traced]:
    model, dtype = EncoderModel.read(config.model_dir), HLO_TYPES[config.dtype]
    open_sdk(config)
    with explained(config, ENGINE):
        return {
            shape: trace("encoder", partial(_write, model=model, dtype=dtype, shape=shape))
            for shape in plan_shapes(config)
        }


def _write(graph: Graph, model: EncoderModel, dtype: str, shape: Shape) -> None:
    """States are [width, rows, hidden size], which is the order that attention takes."""
    width, rows, size = shape.width, shape.rows, model.hidden_size
    embeddings = graph.fed("embeddings", dtype, width, rows, size)
    lengths = graph.fed("lengths", "s32", rows)
    weights: dict[str, Value] = {}
    for name, sizes in model.modules().items():
        kind = dtype if len(sizes) == 2 else "f32"  # norms are computed in float32
        for part, spec in (("weight", TensorSpec(kind, sizes)), ("bias", TensorSpec(kind, sizes[:1]))):
            weights[f"{name}.{part}"] = graph.weight(f"{name}.{part}", spec)

    def project(name: str, inputs: Value) -> Value:
        outputs = ops.dot(inputs.reshape(width * rows, -1), weights[f"{name}.weight"], (1, 1))
        return (outputs + weights[f"{name}.bias"].broadcast(outputs.sizes, [1])).reshape(width, rows, -1)

    def norm(name: str, inputs: Value) -> Value:
        """A layer norm is the RMS norm of values less their mean."""
        wide = inputs.cast("f32")
        centred = wide - (wide.sum(2) / float(size)).broadcast(wide.sizes, [0, 1])
        normed = ops.rms_norm(centred, weights[f"{name}.weight"], model.norm_epsilon)
        return (normed + weights[f"{name}.bias"].broadcast(wide.sizes, [2])).cast(dtype)

    pairs = (rows, width, width)
    visible = lengths.broadcast(pairs, [0]) > ops.iota(graph.scribe, pairs, 2)
    states = norm("norm", embeddings)
    for at in range(model.num_layers):
        queries, keys, values = (
            project(f"{at}.{role}", states).reshape(width, rows, model.num_heads, -1) for role in "qkv"
        )
        source = attention.Source(keys, values, visible)
        mixed = attention.attend(queries / queries.sizes[3] ** 0.5, [source], None)
        states = norm(f"{at}.attention_norm", project(f"{at}.o", mixed) + states)
        inner = _ACTIVATIONS[model.activation](project(f"{at}.up", states))
        states = norm(f"{at}.mlp_norm", project(f"{at}.down", inner) + states)
    logits = project("head", states).cast("f32")
    for column, name in enumerate(("starts", "ends")):
        graph.output(name, "host", logits.narrow(2, column, 1).reshape(width, rows))
