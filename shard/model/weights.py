"""The weights that blocks declare: what each is called, its shape, and where a checkpoint keeps it.

Engines and adapters know a weight by its role, which is unique in its layer. A bias is "<role>_bias".
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from shard.model.splits import Split, Whole

Shape = tuple[int, ...]


class Rows(NamedTuple):
    """Of each `period` rows of a tensor, those at `picks`, in that order."""

    period: int
    picks: range | tuple[int, ...]


class Piece(NamedTuple):
    """Where a weight lies in a stored tensor. The fields after the shape apply from the last to the first."""

    name: str
    stored_shape: Shape
    rows: Rows | None = None
    is_transposed: bool = False  # whether the matrix is stored as [inputs, outputs]
    expert: int | None = None  # its place along the first axis, where all experts are stored as one

    @property
    def shape(self) -> Shape:
        own = self.stored_shape[self.expert is not None :]
        count, *rest = own[::-1] if self.is_transposed else own
        return (count // self.rows.period * len(self.rows.picks) if self.rows else count, *rest)


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x^2) + epsilon) * (weight + offset), over each `size` features of a token."""

    role: str
    module: str  # its name in the checkpoint, within its layer
    size: int
    epsilon: float
    offset: float = 0.0
    is_centred: bool = False  # a layer norm: the mean is taken off first, and a bias is added last

    def like(self, role: str, module: str, size: int | None = None) -> "Norm":
        return replace(self, role=role, module=module, size=size or self.size)

    def pieces(self) -> dict[str, Piece]:
        bias = {f"{self.role}_bias": Piece(f"{self.module}.bias", (self.size,))} if self.is_centred else {}
        return {self.role: Piece(f"{self.module}.weight", (self.size,))} | bias


class Matrix(NamedTuple):
    role: str
    module: str  # matrices of a projection that name the same one are stored as one tensor, in their order
    split: Split  # of its features: the side that is not the model's hidden size


@dataclass(frozen=True)
class Projection:
    """Matrices that take a block's input to its features, or the one that takes those to its output."""

    matrices: tuple[Matrix, ...]
    hidden_size: int
    is_biased: bool = False
    is_output: bool = False
    experts: int = 0  # if any, each matrix is there once for each, as "<role>.<expert>"

    @cached_property
    def name(self) -> str:
        return "_".join(matrix.role for matrix in self.matrices)

    @property
    def is_small(self) -> bool:
        """Such as a router, which every core holds whole and which is never quantised."""
        return isinstance(self.matrices[0].split, Whole)

    @property
    def is_adaptable(self) -> bool:
        return not (self.experts or self.is_small)

    def outputs(self, matrix: Matrix) -> int:
        return self.hidden_size if self.is_output else matrix.split.features

    def pieces(self) -> dict[str, Piece]:
        """Matrices are [outputs, inputs], as transformers stores them."""
        pieces = {}
        for at, matrix in enumerate(self.matrices):
            rows = [self.outputs(each) * (each.module == matrix.module) for each in self.matrices]
            index = (
                Rows(sum(rows), range(sum(rows[:at]), sum(rows[: at + 1]))) if rows[at] < sum(rows) else None
            )

            inputs = matrix.split.features if self.is_output else self.hidden_size
            pieces[matrix.role] = Piece(f"{matrix.module}.weight", (sum(rows), inputs), index)
            if self.is_biased:
                pieces[f"{matrix.role}_bias"] = Piece(f"{matrix.module}.bias", (sum(rows),), index)
        return pieces


Weight = Norm | Projection
