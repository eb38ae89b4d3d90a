"""How a weight is made from the tensors that stand for it."""

from dataclasses import dataclass
from typing import Literal

from shard.model.weights import Shape

Cell = tuple[int, int]  # the rows and columns of a matrix that share one number
WHOLE = 0  # in a cell: all the rows, or all the columns
PER_TENSOR: Cell = (WHOLE, WHOLE)
PER_ROW: Cell = (1, WHOLE)
WORD_BITS = 32


@dataclass(frozen=True)
class Grid:
    """A stored tensor, as one number for each cell of a matrix or of each matrix in a stack."""

    name: str
    stored: tuple[int, int]  # its shape for one matrix
    cell: Cell = (1, 1)
    code: Literal["plain", "e2m1", "e8m0"] = "plain"  # two floats in a byte, or a power of two
    is_transposed: bool = False
    offset: int = 0  # is added to each number

    # Unsigned integers that run on through 32-bit words, each from its low end.
    bits: int = 0
    packs_rows: bool = False  # whether neighbours in a word are of neighbouring rows, rather than columns
    order: tuple[int, ...] = ()  # where in a word each of its numbers is, if not in turn
    # Each was stored less 1. A 0 then wraps around, and borrows from its neighbour if whole words were used.
    lowered: Literal["", "singly", "by word"] = ""


@dataclass(frozen=True, kw_only=True)
class Scaled:
    """(values - zeros) * scales * factor / divisor, for a matrix or a stack of them."""

    shape: Shape  # as the grids have it
    values: Grid
    scales: tuple[Grid, ...]
    zeros: Grid | None = None
    divisor: Grid | None = None
    factor: float = 1.0
    groups: str | None = None  # a tensor with each column's cell, where a cell's columns are not neighbours


@dataclass(frozen=True, kw_only=True)
class Coded:
    """A flat run of indices into a table, with one scale for each block of them."""

    indices: str
    bits: int  # 8, or 4 with the high half of a byte first
    table: str
    block: int
    scales: "str | Coded"
    offset: float = 0.0
    shape: Shape


@dataclass(frozen=True)
class Packed:
    form: Scaled | Coded
    parts: tuple[str, ...]  # the stored tensors
    is_turned: bool = False  # whether the model has the last two axes the other way round

    @property
    def shape(self) -> Shape:
        shape = self.form.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_turned else shape


def cells_in(length: int, size: int) -> int:
    return 1 if size == WHOLE else -(-length // size)


def words_for(count: int, bits: int) -> int:
    return cells_in(count * bits, WORD_BITS)
