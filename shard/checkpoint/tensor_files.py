"""The tensors in a folder's weight files, by name. Unlike most of this package, it needs torch."""

from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from shard.checkpoint.tensors import require_shape, require_tensors
from shard.model.weights import Shape
from shard.system.files import read_json
from shard.types import SetupError


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, Shape] = {}
        self.in_16_bits = True  # whether every matrix is
        for path in _weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
                    self.shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in keys}
                    matrices = (part for part in map(file.get_slice, keys) if len(part.get_shape()) >= 2)
                    self.in_16_bits &= all(part.get_dtype() in ("BF16", "F16") for part in matrices)
            except (OSError, SafetensorError) as error:
                raise SetupError(
                    f"Cannot read the weights in {path}: {error}", "download them again."
                ) from error
            self._files.update(dict.fromkeys(keys, path))

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def read(self, name: str, shape: Shape, leading: slice = slice(None)) -> Tensor:
        """A stretch of the first axis of a tensor that must have this shape.

        It lies over its own mapping of the file, so that its pages leave memory with it.
        """
        require_tensors([] if name in self._files else [name], self._folder)
        path = self._files[name]
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(name)
        require_shape(name, tensor.shape, shape, path)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise SetupError(
                f"{name} in {path} holds {tensor.dtype}", "use a checkpoint that is not quantised."
            )
        return tensor[leading]


def _weight_files(folder: Path) -> list[Path]:
    """The single file comes before an index, as in transformers."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
