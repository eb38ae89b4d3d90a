"""Merging a plain adapter, and what peft needs for another where transformers has renamed the modules."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file

from shard.checkpoint.reader import select
from shard.checkpoint.tensor_files import TensorFiles
from shard.families.tensors import TensorMap
from shard.lora.adapter import IMAGE_MODULES, WRAPPER, LoraAdapter
from shard.lora.factors import Factors, factors_of
from shard.model.architecture import Architecture
from shard.model.weights import Piece

_NESTED, _HEAD = "language_model.model.", "lm_head"
_DECODER = re.compile(
    r"((?:model\.|language_model\.|backbone\.)*)(?:layers|embed_tokens|embeddings|norm|per_layer_)"
)


def merge_plain(
    base: Path, model: Architecture, adapter: LoraAdapter, out: Path, expanded: torch.dtype
) -> None:
    """Without transformers, and a file of weights at a time. Quantised ones are written in `expanded`."""
    layers, files = factors_of(adapter), TensorFiles(base, expanded)
    tensors = TensorMap(model, files.names)
    updates: dict[str, list[tuple[Piece, Factors]]] = defaultdict(list)
    for index, factors in enumerate(layers):
        for role, piece in tensors.layer(index).items():
            if role in factors:
                updates[piece.name].append((piece, factors[role]))
    needed = tensors.shapes()
    for file, stored in files.by_file():
        # AutoGPTQ gives every projection a bias, for which the unquantised model would have no place.
        for name in stored.keys() - needed.keys():
            if name.startswith(tensors.before_layers) and name.endswith(".bias") and not stored[name].any():
                del stored[name]
        for name in stored.keys() & updates.keys():
            exact = stored[name].float().clone()
            for piece, (a, b) in updates[name]:
                rows = select(torch.arange(len(exact)), piece.rows)
                exact[rows] = stored[name][rows] + b @ a  # two roles may be the very same rows
            stored[name] = exact.to(stored[name].dtype)
        save_file(stored, out / file, metadata={"format": "pt"})


def fit_names(
    settings: LoraConfig, weights: dict[str, torch.Tensor], model: torch.nn.Module, embedding: str
) -> dict[str, torch.Tensor]:
    """The text model's tensors under the model's names. `settings` is changed to choose the same modules.

    transformers 4.52 renamed those of multimodal models, and an adapter may be for the text model alone.
    """
    stored = {
        key.removeprefix(WRAPPER): each for key, each in weights.items() if not IMAGE_MODULES.search(key)
    }
    ours = embedding[: embedding.rfind(".") + 1]
    head_alone = _NESTED if any(key.startswith(f"language_model.{_HEAD}") for key in stored) else "model."
    theirs = next((found[1] for key in stored if (found := _DECODER.match(key))), head_alone)
    if theirs == ours == "model." and len(stored) == len(weights):
        return weights
    modules = {
        name: _renamed(name, ours, theirs)
        for name, _ in model.named_modules()
        if name == _head(ours) or (_DECODER.match(name) and name.startswith(ours))
    }
    adapted = {key.partition(".lora_")[0] for key in stored}
    is_listed = settings.target_modules not in (None, "all-linear")
    targets = {
        name: old
        for name, old in modules.items()
        if (check_target_module_exists(settings, old) if is_listed else old in adapted)
    }
    settings.target_modules = set(targets)
    settings.exclude_modules = settings.layers_to_transform = settings.layers_pattern = None
    for setting in ("rank_pattern", "alpha_pattern"):
        values = getattr(settings, setting) or {}
        keys = {name: get_pattern_key(list(values), old) for name, old in targets.items()}
        setattr(settings, setting, {name: values[key] for name, key in keys.items() if key in values})
    saved = tuple(settings.modules_to_save or ())
    settings.modules_to_save = [name for name, old in modules.items() if old.endswith(saved)] or None
    if isinstance(rows := getattr(settings, "trainable_token_indices", None), dict):
        settings.trainable_token_indices = {
            name: rows[end] for name, old in modules.items() for end in rows if old.endswith(end)
        }
    return {WRAPPER + _renamed(key, theirs, ours): tensor for key, tensor in stored.items()}


def _head(decoder: str) -> str:
    return f"language_model.{_HEAD}" if decoder == _NESTED else _HEAD


def _renamed(name: str, old: str, new: str) -> str:
    """`old` and `new` are the decoder's prefix."""
    if name.startswith(_head(old)):
        return _head(new) + name.removeprefix(_head(old))
    return new + name.removeprefix(old) if name.startswith(old) else name
