"""The tensors in a folder's weight files, by name. Unlike most of this package, it needs torch."""

from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor

from shard.checkpoint import headers
from shard.checkpoint.quantised.catalogue import unpack, with_quantisation
from shard.checkpoint.quantised.expansion import expand
from shard.checkpoint.quantised.shelf import Shelf
from shard.checkpoint.tensors import require_floats, require_shape, require_tensors
from shard.model.weights import Shape
from shard.system.files import read_json, read_optional_json
from shard.system.progress import report
from shard.types import SetupError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class TensorFiles:
    """A quantised weight goes by the name and shape that it had before, and is expanded to `dtype`."""

    def __init__(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        self._folder, self._dtype = folder, dtype
        self._stored: dict[str, headers.Tensor] = {}
        self._places: dict[str, headers.Place] = {}
        self._seen: set[str] = set()
        for path in _weight_files(folder):
            try:
                self._stored |= headers.read_header(path)
                self._places |= headers.read_places(path)
            except SetupError as error:
                raise _unreadable(path, error.cause) from error
        config = with_quantisation(
            read_optional_json(folder / "config.json"), lambda name: read_optional_json(folder / name)
        )
        shelf = Shelf(self._stored, lambda name: self._places[name].read(), str(folder))
        plain, self._packed = unpack(config, shelf)
        self.shapes = {name: self._stored[name].shape for name in plain}
        self.shapes |= {name: weight.shape for name, weight in self._packed.items()}
        # Those that are read in more than 16 bits.
        self.wide_matrices = [
            name
            for name in plain
            if len(self.shapes[name]) >= 2 and self._stored[name].dtype not in ("BF16", "F16")
        ]
        self.wide_matrices += self._packed if dtype.itemsize > 2 else ()

    @property
    def names(self) -> Collection[str]:
        return self.shapes.keys()

    def read(self, name: str, shape: Shape, leading: slice = slice(None)) -> Tensor:
        """A stretch of the first axis of a tensor that must have this shape."""
        require_tensors([] if name in self.shapes else [name], self._folder)
        require_shape(name, self.shapes[name], shape, self._file_of(name))
        if name not in self._packed:
            require_floats(name, self._stored[name].dtype, self._file_of(name))
        return self._stretch(name, leading)

    def by_file(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Each weight file's name and all its tensors."""
        for path in _weight_files(self._folder):
            names = (name for name in self.names if self._file_of(name) == path)
            yield path.name, {name: self._stretch(name).contiguous() for name in names}

    def _file_of(self, name: str) -> Path:
        return self._places[self._packed[name].parts[0] if name in self._packed else name].path

    def _stretch(self, name: str, leading: slice = slice(None)) -> Tensor:
        self._seen.add(name)
        report(len(self._seen), len(self.shapes), "tensors", "expanding" if self._packed else "")
        if weight := self._packed.get(name):
            return expand(weight, self._mapped, leading, self._dtype, f"{name} in {self._file_of(name)}")
        return self._mapped(name) if leading == slice(None) else self._mapped(name)[leading]

    def _mapped(self, name: str) -> Tensor:
        """It lies over its own mapping of the file, so that its pages leave memory with it.

        safetensors would parse the header for each, which takes minutes in all for thousands of experts.
        """
        (path, start, length), stored = self._places[name], self._stored[name]
        if stored.dtype not in _DTYPES:
            require_floats(name, stored.dtype, path)
        dtype = _DTYPES[stored.dtype]
        if length == 0:
            return torch.empty(stored.shape, dtype=dtype)
        try:
            octets = torch.from_file(str(path), shared=False, size=start + length, dtype=torch.uint8)[start:]
        except RuntimeError as error:
            raise _unreadable(path, str(error)) from error
        return (octets.clone() if start % dtype.itemsize else octets).view(dtype).view(stored.shape)


def _unreadable(path: Path, cause: str) -> SetupError:
    return SetupError(f"Cannot read the weights in {path}: {cause}", "download them again.")


def _weight_files(folder: Path) -> list[Path]:
    """The single file comes before an index, as in transformers."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
