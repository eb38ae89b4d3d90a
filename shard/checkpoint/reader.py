"""The one reader of a model's weights, a tensor at a time. Unlike the rest here, it needs torch."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shard.checkpoint.tensors import require_shape, require_tensors
from shard.families.tensors import TensorMap
from shard.model.architecture import Architecture
from shard.model.weights import Norm
from shard.system.files import read_bytes, read_json
from shard.types import SetupError


class Weights:
    """A weight goes by its role and its layer, which is None for those outside the layers."""

    def __init__(self, folder: str | Path, model: Architecture) -> None:
        self._folder = Path(folder)
        self._files: dict[str, Path] = {}
        self.in_16_bits = True  # whether every matrix is
        for path in _weight_files(self._folder):
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
                    matrices = (part for part in map(file.get_slice, keys) if len(part.get_shape()) == 2)
                    self.in_16_bits &= all(part.get_dtype() in ("BF16", "F16") for part in matrices)
            except (OSError, SafetensorError) as error:
                raise SetupError(
                    f"Cannot read the weights in {path}: {error}", "download them again."
                ) from error
            self._files.update(dict.fromkeys(keys, path))
        tensors = TensorMap(model, self._files)
        self._ends, self._layer = tensors.ends, lru_cache(1)(tensors.layer)

    @property
    def stores_one_table(self) -> bool:
        """Whether the head is the very tensor that the embedding is."""
        return self._ends["head"] == self._ends["embedding"]

    def read(self, layer: int | None, role: str, rows: slice = slice(None)) -> Tensor:
        """As it is stored, over its own mapping of the file, so that its pages leave memory with it."""
        name, shape, index = (self._ends if layer is None else self._layer(layer))[role]
        require_tensors([] if name in self._files else [name], self._folder)
        path = self._files[name]
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(name)
        require_shape(name, tensor.shape, shape, path)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise SetupError(
                f"{name} in {path} holds {tensor.dtype}", "use a checkpoint that is not quantised."
            )
        return tensor[index][rows]

    def gain(self, layer: int | None, norm: Norm) -> Tensor:
        """What the norm multiplies by, as a new tensor in float32."""
        return self.read(layer, norm.role).float() + norm.offset


def _weight_files(folder: Path) -> list[Path]:
    """The single file comes before an index, as in transformers."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


def load_pickle(path: Path) -> Any:
    """Reads weights that torch pickled, without running any code that they hold."""
    is_zip = read_bytes(path, 2) == b"PK"
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:
        if not is_zip and "zipfile" in str(error):
            raise SetupError(
                f"{path} has the format from before torch 1.6, which torch {torch.__version__} "
                "does not load weights-only",
                "use a revision that has safetensors, or install torch 2.7, which loads it.",
            ) from error
        raise SetupError(
            f"{path} is truncated or damaged, or holds more than weights "
            f"({' '.join(str(error).split())[:200] or type(error).__name__})",
            "download or copy it again.",
        ) from error
