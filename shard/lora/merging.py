"""Merging plain LoRA without transformers, for a family that is newer than the installed release."""

from collections import defaultdict
from pathlib import Path

from safetensors.torch import load_file, save_file

from shard.checkpoint.headers import read_header
from shard.families.tensors import TensorMap
from shard.lora.adapter import open_adapter
from shard.lora.factors import Factors, read_factors
from shard.model.architecture import Architecture
from shard.model.weights import Piece
from shard.types import SetupError


def merge_plain(base: Path, model: Architecture, adapter: Path, out: Path) -> None:
    """A file of weights at a time."""
    try:
        layers = read_factors(open_adapter(adapter.name, adapter, model))
    except SetupError as error:
        raise SetupError(
            f"The installed transformers does not know {model.family}, so only plain LoRA of the layers' "
            f"projections can be merged. {error.cause}",
            "check the adapter's base model, or merge it with peft where transformers is newer.",
        ) from error
    files = sorted(base.glob("*.safetensors"))
    tensors = TensorMap(model, [name for path in files for name in read_header(path)])
    updates: dict[str, list[tuple[Piece, Factors]]] = defaultdict(list)
    for index, factors in enumerate(layers):
        for role, piece in tensors.layer(index).items():
            if role in factors:
                updates[piece.name].append((piece, factors[role]))
    for path in files:
        stored = load_file(path)
        for name in stored.keys() & updates.keys():
            exact = stored[name].float().clone()
            for piece, (a, b) in updates[name]:
                exact[piece.index] += b @ a
            stored[name] = exact.to(stored[name].dtype)
        save_file(stored, out / path.name, metadata={"format": "pt"})
