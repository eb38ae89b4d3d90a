"""The weights that blocks declare: what each is called, its shape, and where a checkpoint keeps it.

Engines and adapters know a weight by its role, which is unique in its layer. A bias is "<role>_bias".
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from shard.model.splits import Split, Whole

Shape = tuple[int, ...]

OUTSIDE = "/"  # begins the name of a tensor that a layer uses and that lies beside the layers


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

    def flipped(self) -> "Piece":
        """The same weight in a tensor whose last two axes are swapped."""
        *leading, rows, columns = self.stored_shape
        return self._replace(stored_shape=(*leading, columns, rows), is_transposed=not self.is_transposed)


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x^2) + epsilon) * (weight + offset), over each `size` features of a token."""

    role: str
    module: str  # its name in the checkpoint, within its layer. With "" it has no weight, only the offset
    size: int
    epsilon: float
    offset: float = 0.0
    is_centred: bool = False  # a layer norm: the mean is taken off first, and a bias is added last
    split: Split | None = None  # if each feature has its own weight. Then `size` may reach over several cores
    suffix: str = ".weight"

    @property
    def features(self) -> int:
        """Of its weight."""
        return self.split.features if self.split else self.size

    def like(self, role: str, module: str, size: int | None = None) -> "Norm":
        return replace(self, role=role, module=module, size=size or self.size)

    def weightless(self, role: str, size: int | None = None) -> "Norm":
        return replace(self.like(role, "", size), offset=1.0)

    def pieces(self, names: Collection[str] = ()) -> dict[str, Piece]:
        bias = {f"{self.role}_bias": Piece(f"{self.module}.bias", (self.size,))} if self.is_centred else {}
        return {self.role: Piece(self.module + self.suffix, (self.features,))} | bias if self.module else {}


@dataclass(frozen=True)
class Vector:
    """A number for each feature, or with `taps` that many. Engines hold them in float32."""

    role: str
    tensor: str
    split: Split
    taps: int = 0  # of a convolution, the last of which is for the token itself
    is_log_of_negative: bool = False  # what is stored

    def pieces(self, names: Collection[str] = ()) -> dict[str, Piece]:
        features = self.split.features
        return {self.role: Piece(self.tensor, (features, 1, self.taps) if self.taps else (features,))}


class Matrix(NamedTuple):
    role: str
    module: str  # matrices of a projection that name the same one are stored as one tensor, in their order
    split: Split  # of its features: the side that is not the hidden size
    rows: Rows | None = None  # where it lies in that tensor, if not so


class Stacks(NamedTuple):
    """A checkpoint has modules for each expert, or these two tensors, whose first axis is the experts."""

    experts: int
    inputs: str
    output: str
    is_transposed: bool = False
    is_interleaved: bool = False  # whether the matrices that share a tensor take its outputs by turns


@dataclass(frozen=True)
class Projection:
    """Matrices that take a block's input to its features, or the one that takes those to its output."""

    matrices: tuple[Matrix, ...]
    hidden_size: int  # of the side that every core has whole
    is_biased: bool = False
    is_output: bool = False
    is_partial: bool = False  # each core gives a term of the result, and the block sums them later
    is_router: bool = False  # it gives float32, since rounding would change which experts are chosen
    stacks: Stacks | None = None  # if any, each matrix is there once for each expert, as "<role>.<expert>"

    @cached_property
    def name(self) -> str:
        return "_".join(matrix.role for matrix in self.matrices)

    @property
    def experts(self) -> int:
        return self.stacks.experts if self.stacks else 0

    @property
    def is_small(self) -> bool:
        """Such as a router, which every core holds whole and which is never quantised."""
        return isinstance(self.matrices[0].split, Whole)

    @property
    def is_adaptable(self) -> bool:
        return not (self.stacks or self.is_router)

    def outputs(self, matrix: Matrix) -> int:
        return self.hidden_size if self.is_output else matrix.split.features

    def pieces(self, names: Collection[str] = ()) -> dict[str, Piece]:
        """Matrices are [outputs, inputs], as transformers stores them."""
        if not (stacks := self.stacks):
            return self._stored(self.matrices, ".weight", ".bias")
        numbers, first = range(stacks.experts), f".{self.matrices[0].module.format(0)}."
        if any(first in name for name in names):
            apart = self._stored(self.matrices, ".weight", ".bias").items()
            return {
                f"{role}.{n}": Piece(one.name.format(n), *one[1:]) for role, one in apart for n in numbers
            }
        tensor, count = stacks.output if self.is_output else stacks.inputs, len(self.matrices)
        matrices = tuple(
            Matrix(
                each.role,
                tensor,
                each.split,
                Rows(count, range(at, at + 1)) if stacks.is_interleaved else None,
            )
            for at, each in enumerate(self.matrices)
        )
        pieces: dict[str, Piece] = {}
        for role, one in self._stored(matrices, "", "_bias").items():
            one = one.flipped() if stacks.is_transposed and len(one.stored_shape) == 2 else one
            stack = one.name, (stacks.experts, *one.stored_shape), one.rows, one.is_transposed
            pieces |= {f"{role}.{n}": Piece(*stack, n) for n in numbers}
        return pieces

    def _stored(self, matrices: tuple[Matrix, ...], weight: str, bias: str) -> dict[str, Piece]:
        pieces = {}
        for at, (role, module, split, rows) in enumerate(matrices):
            if rows:
                total = self.outputs(matrices[at]) // len(rows.picks) * rows.period
            else:
                counts = [self.outputs(each) * (each.module == module and not each.rows) for each in matrices]
                total, start = sum(counts), sum(counts[:at])
                rows = Rows(total, range(start, start + counts[at])) if counts[at] < total else None
            inputs = split.features if self.is_output else self.hidden_size
            pieces[role] = Piece(module + weight, (total, inputs), rows)
            if self.is_biased:
                pieces[f"{role}_bias"] = Piece(module + bias, (total,), rows)
        return pieces


Weight = Norm | Vector | Projection
