"""A PEFT folder, checked against the model that it is to be served beside."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shard.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from shard.checkpoint.headers import Tensor, read_header
from shard.families.tensors import TensorMap
from shard.lora.settings import MERGE_INSTEAD, LoraSettings
from shard.model.architecture import Architecture, Layer
from shard.model.weights import Piece, Rows
from shard.system.files import read_json, some
from shard.types import SetupError

WRAPPER = "base_model.model."  # what peft puts before a module's name
_FLOATS = ("F64", "F32", "F16", "BF16")
# Text never passes through these, nor through those for sound.
IMAGE_MODULES = re.compile(r"\b(visual|vision_\w+|audio_tower|embed_(vision|audio)|multi_modal_projector)\.")
_FACTOR = re.compile(r"\.lora_[AB]\.")
_OWN_BASE = "serve it beside the model that it was trained on, with the files that peft saved."


class Update(NamedTuple):
    """A projection of `x` gains scale * B[rows] @ A @ x. Roles that are stored fused share A and B."""

    a_name: str
    b_name: str
    rows: Rows | None
    rank: int
    scale: float


@dataclass(frozen=True)
class LoraAdapter:
    name: str
    weights: Path
    layers: tuple[dict[str, Update], ...]  # for each layer, the roles that it changes
    parameter_count: int

    @property
    def rank(self) -> int:
        """The largest of any projection."""
        return max(update.rank for layer in self.layers for update in layer.values())


def open_adapters(folders: Sequence[tuple[str, str]], model: Architecture) -> tuple[LoraAdapter, ...]:
    """`folders` holds (name, local folder). Refuses, by its name, one that cannot be applied exactly."""
    adapters: dict[str, LoraAdapter] = {}
    for name, folder in folders:
        if name in adapters:
            raise SetupError(f"Two adapters are named {name!r}", "give each its own name in --lora-adapters.")
        try:
            adapters[name] = open_adapter(name, Path(folder), model)
        except SetupError as error:
            raise refusal(name, folder, error) from error
    return tuple(adapters.values())


def open_for_room(folder: str, model: Architecture, most_rank: int) -> LoraAdapter:
    """For a shard that is serving. Whoever asked for the adapter knows its name, so no refusal has it."""
    adapter = open_adapter("", Path(folder), model)
    if adapter.rank > most_rank:
        raise SetupError(
            f"Its rank is {adapter.rank}, and the server has room for rank {most_rank}",
            f"serve the model, and export any artifact of it, with --max-lora-rank {adapter.rank}.",
        )
    return adapter


def parameters_a_rank(model: Architecture) -> int:
    """Of an adapter that changes all that it may."""
    projections = (each for layer in model.layers for block in layer.blocks for each in block.projections())
    return sum(
        each.hidden_size + matrix.split.features
        for each in projections
        if each.is_adaptable
        for matrix in each.matrices
    )


def refusal(name: str, folder: str | Path, error: SetupError) -> SetupError:
    return SetupError(f"The adapter {name!r} in {folder} cannot be served. {error.cause}", error.fix)


def open_adapter(name: str, folder: Path, model: Architecture) -> LoraAdapter:
    settings = LoraSettings(read_json(folder / ADAPTER_CONFIG))
    weights = next((folder / file for file in ADAPTER_WEIGHTS if os.path.lexists(folder / file)), None)
    if weights is None:
        raise SetupError(f"It has no {ADAPTER_WEIGHTS[0]}", "copy the adapter's weights into the folder.")
    stored = {key: tensor for key, tensor in read_header(weights).items() if not IMAGE_MODULES.search(key)}
    if not any(tensor.size for tensor in stored.values()):
        raise SetupError(
            f"{weights.name} holds no tensors with data for the text model",
            "save the adapter again, gathering its weights first if it was trained sharded.",
        )
    tensors = TensorMap(model, {_FACTOR.sub(".", key.removeprefix(WRAPPER)) for key in stored})
    layers = tuple(
        dict(_updates(layer, tensors.layer(at), settings, stored)) for at, layer in enumerate(model.layers)
    )
    used = {key for layer in layers for update in layer.values() for key in (update.a_name, update.b_name)}
    if unused := sorted(key.removeprefix(WRAPPER) for key in stored.keys() - used):
        if routed := [key for key in unused if re.search(r"\.experts\.\d+\.", key)]:
            raise SetupError(f"It changes routed experts, with {some(routed)}", MERGE_INSTEAD)
        if any(re.search(r"_proj\.lora_[AB]\.", key) for key in unused):
            raise SetupError(f"This model has no place for its {some(unused)}", _OWN_BASE)
        raise SetupError(f"It changes more than the layers' projections, with {some(unused)}", MERGE_INSTEAD)
    return LoraAdapter(name, weights, layers, sum(tensor.size for tensor in stored.values()))


def _updates(
    layer: Layer, pieces: dict[str, Piece], settings: LoraSettings, stored: dict[str, Tensor]
) -> Iterator[tuple[str, Update]]:
    projections = (each for block in layer.blocks for each in block.projections() if each.is_adaptable)
    for role in (matrix.role for projection in projections for matrix in projection.matrices):
        module = pieces[role].name.removesuffix(".weight")
        a_name, b_name = (f"{WRAPPER}{module}.lora_{factor}.weight" for factor in "AB")
        is_target, is_stored = settings.targets(module), a_name in stored or b_name in stored
        if is_stored and is_target is False:
            raise SetupError(f"It has weights for {module}, which {ADAPTER_CONFIG} leaves out", _OWN_BASE)
        if is_stored or is_target:
            rank, scale = settings.rank(module), settings.scale(module)
            if not math.isfinite(scale):
                raise SetupError(f"Its lora_alpha for {module} is {scale}", "make it a finite number.")
            outputs, inputs = pieces[role].stored_shape
            _require(stored, a_name, (rank, inputs))
            _require(stored, b_name, (outputs, rank))
            yield role, Update(a_name, b_name, pieces[role].rows, rank, scale)


def _require(stored: dict[str, Tensor], key: str, shape: tuple[int, int]) -> None:
    shown = key.removeprefix(WRAPPER)
    if key not in stored:
        raise SetupError(f"It lacks {shown}, which its {ADAPTER_CONFIG} calls for on this model", _OWN_BASE)
    if stored[key].shape != shape:
        raise SetupError(
            f"Its {shown} has the shape {list(stored[key].shape)}, and this model needs {list(shape)} at the "
            f"rank in its {ADAPTER_CONFIG}",
            _OWN_BASE,
        )
    if stored[key].dtype not in _FLOATS:
        raise SetupError(f"Its {shown} holds {stored[key].dtype}", "save the adapter without quantising it.")
