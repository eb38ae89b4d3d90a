"""Reading a safetensors checkpoint a tensor at a time."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from shard.checkpoint.tensors import require_shape, require_tensors
from shard.families import Piece
from shard.files import read_json
from shard.types import SetupError


class TensorReader:
    """Tensors go by their names with or without `model.`, which a checkpoint of the bare decoder lacks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        self.in_16_bits = True  # whether every matrix is
        for path in _weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
                    matrices = (part for part in map(file.get_slice, keys) if len(part.get_shape()) == 2)
                    self.in_16_bits &= all(part.get_dtype() in ("BF16", "F16") for part in matrices)
            except (OSError, SafetensorError) as error:
                raise SetupError(
                    f"Cannot read the weights in {path}: {error}", "download them again."
                ) from error
            self._places.update((key.removeprefix("model."), (path, key)) for key in keys)

    def __contains__(self, name: str) -> bool:
        return name.removeprefix("model.") in self._places

    @property
    def stored_names(self) -> set[str]:
        return {key for _, key in self._places.values()}

    def piece(self, piece: Piece) -> Tensor:
        return self.view(piece.name, *piece.stored_shape)[piece.index]

    def view(self, name: str, *shape: int) -> Tensor:
        """A tensor over its own mapping of the file, so that its pages leave memory when it is dropped."""
        require_tensors([] if name in self else [name], self._folder)
        path, key = self._places[name.removeprefix("model.")]
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(key)
        require_shape(key, tensor.shape, shape, path)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise SetupError(
                f"{key} in {path} holds {tensor.dtype}", "use a checkpoint that is not quantised."
            )
        return tensor


def _weight_files(folder: Path) -> list[Path]:
    """The single file comes before an index, as in transformers."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
