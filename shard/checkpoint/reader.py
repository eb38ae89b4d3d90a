"""The one reader of a model's weights, a tensor at a time. Unlike the rest here, it needs torch."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shard.checkpoint.tensor_files import TensorFiles
from shard.families.tensors import TensorMap
from shard.model.architecture import Architecture
from shard.model.blocks.router import Router
from shard.model.weights import Norm, Piece, Rows, Shape, Vector
from shard.system.files import read_bytes
from shard.types import SetupError


class Weights:
    """A weight goes by its role and its layer, which is None for those outside the layers."""

    def __init__(
        self, folder: str | Path, model: Architecture, expanded: torch.dtype = torch.float32
    ) -> None:
        self._files = TensorFiles(Path(folder), expanded)
        # Some makers keep only the routers in float32, as the CPU does anyway.
        routers = tuple(f".{router.module}.weight" for router in model.blocks(Router))
        self.in_16_bits = all(name.endswith(routers) for name in self._files.wide_matrices)
        self._tensors = tensors = TensorMap(model, self._files.names, self._files.shapes)
        self._ends, self._layer = tensors.ends, lru_cache(1)(tensors.layer)

    @property
    def stores_one_table(self) -> bool:
        """Whether the head is the very tensor that the embedding is."""
        return self._ends["head"] == self._ends["embedding"]

    def shape(self, role: str) -> Shape:
        """Of a weight outside the layers."""
        return self._ends[role].shape

    def read(self, layer: int | None, role: str, rows: slice = slice(None)) -> Tensor:
        """In the dtype that it is stored in, or in `expanded` if it is quantised."""
        piece = (self._ends if layer is None else self._layer(layer))[role]
        name, shape, taken, is_transposed, expert = piece
        if piece == Piece(name, shape):
            return self._files.read(name, shape, rows)
        if expert is None:
            tensor = self._files.read(name, shape)
        else:
            tensor = self._files.read(name, shape, slice(expert, expert + 1))[0]
        return select(tensor.T if is_transposed else tensor, taken)[rows]

    def beside(self, ending: str, shape: Shape) -> Tensor:
        """A tensor of a readout, by the end of its name."""
        return self._files.read(self._tensors.beside(ending), shape)

    def vocabulary_row(self, token: int) -> Tensor:
        """[1, hidden size]: what gives a decoder's logit for the token."""
        return self._files.read(
            self._tensors.vocabulary_name, self.shape("embedding"), slice(token, token + 1)
        )

    def gain(self, layer: int | None, norm: Norm) -> Tensor:
        """What the norm multiplies by, as a new tensor in float32."""
        return (self.read(layer, norm.role).float() if norm.module else torch.zeros(norm.size)) + norm.offset

    def vector(self, layer: int, vector: Vector) -> Tensor:
        """[features] or [taps, features], as a new tensor in float32."""
        stored = self.read(layer, vector.role).to(torch.float32, copy=True)
        if vector.taps:
            return stored[:, 0].T.contiguous()
        return -stored.exp() if vector.is_log_of_negative else stored


def select(tensor: Tensor, rows: Rows | None) -> Tensor:
    """Neighbouring rows come as a view."""
    if rows is None:
        return tensor
    picks = rows.picks
    index = slice(picks.start, picks.stop, picks.step) if isinstance(picks, range) else list(picks)
    return tensor.unflatten(0, (-1, rows.period))[:, index].flatten(0, 1)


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
