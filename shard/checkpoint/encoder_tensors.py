"""Whether the weights make up a model for a task that generates nothing. They may have tensors to spare."""

from collections.abc import Mapping

from shard.checkpoint.headers import Tensor, read_header
from shard.checkpoint.pooled import Pooled
from shard.checkpoint.source import Source
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import require_floats, require_shape, require_tensors
from shard.families.tensors import TensorMap
from shard.model.readout import Dense, LayerNorm, Verdict
from shard.model.weights import Shape
from shard.types import SetupError


def check_encoder(found: Mapping[str, Tensor], spec: ModelSpec, source: Source) -> None:
    scoring, tensors = spec.task.scoring, TensorMap(spec.outline, found)
    assert scoring is not None
    head = {} if scoring.pools else {tensors.head_name: tensors.ends["head"].stored_shape}
    for step in Pooled.read(source, spec).readout.steps if scoring.pools else ():
        if isinstance(step, Verdict):
            head[tensors.vocabulary_name] = tensors.ends["embedding"].stored_shape
        elif isinstance(step, Dense | LayerNorm) and step.file:
            _require(read_header(source.path(step.file)), step.tensors(), f"{source.name}/{step.file}")
        elif isinstance(step, Dense):
            head |= {tensors.beside(name): shape for name, shape in step.tensors().items()}
    if lacking := next((name for name in head if name not in found), None):
        raise SetupError(
            f"{source.name} has no trained {scoring.head_name}: its weights lack {lacking}",
            f"fine-tune it as {spec.task.loaders[0]}, or {scoring.other_model}",
        )
    _require(found, tensors.shapes() | head, source.name)


def _require(found: Mapping[str, Tensor], shapes: Mapping[str, Shape], where: str) -> None:
    require_tensors([name for name in shapes if name not in found], where)
    for name, shape in shapes.items():
        require_floats(name, found[name].dtype, where)
        require_shape(name, found[name].shape, shape, where)
