"""The product of rows with weights that stay in the dtype that they were stored in, summed in float32.

Weights lie in panels, [panel, input, two vectors of outputs], so that a thread reads them as streams.
A tile of rows meets a panel with all its sums in registers. Each sum is taken in the order of the inputs,
so a row's result does not depend on the other rows or on the number of threads.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shard.backends.cpu.kernels.language import Array, Floats, Int, Kernel, Variable
from shard.backends.cpu.kernels.runtime import (
    FIRST_ROW,
    LINE_BYTES,
    ROW_COUNT,
    Arena,
    Call,
    can_compile,
    compiled,
    run,
    table_of,
)

_LEAD = 1024  # weights by which fetching runs ahead of reading, in all streams together
# Panels that so few rows take at once. One would give too few sums to hide an addition's delay, and memory
# serves several streams faster than one.
_STREAMS = {1: 3, 2: 2}
arena = Arena()

Accumulate = Callable[[Floats, Floats, Floats], Floats]  # from a sum, a vector of weights and one input


def _plus_product(total: Floats, weights: Floats, x: Floats) -> Floats:
    return total + weights * x


class Panels:
    """A copy of a matrix of [outputs, inputs]. `lanes` is the number of floats in one vector register."""

    row_dtype = torch.float32

    def __init__(self, weight: Tensor, lanes: int, accumulate: Accumulate = _plus_product) -> None:
        self._outputs, self._inputs = outputs, inputs = weight.shape
        self.lanes, self._kernel = lanes, compiled(product, weight.dtype, lanes, accumulate)
        whole, rest = divmod(outputs, 2 * lanes)
        memory = arena.take((whole + bool(rest)) * 2 * lanes * inputs, weight.dtype)
        # Indexed as [panel, which of the two vectors, lane, input]. In bfloat16 the vectors alternate.
        if weight.dtype == torch.bfloat16:
            self._panels = memory.view(-1, inputs, lanes, 2).permute(0, 3, 2, 1)
        else:
            self._panels = memory.view(-1, inputs, 2, lanes).permute(0, 2, 3, 1)
        self._panels[:whole] = weight[: outputs - rest].reshape(whole, 2, lanes, inputs)
        if rest:
            last = functional.pad(weight[-rest:], (0, 0, 0, 2 * lanes - rest))
            self._panels[whole] = last.reshape(2, lanes, inputs)

    def rows(self, indices: Tensor) -> Tensor:
        lanes = self.lanes
        return self._panels[indices // (2 * lanes), indices // lanes % 2, indices % lanes]

    def call(self, x: Tensor, y: Tensor, addend: Tensor | None = None) -> Call:
        """y = x @ weight.T + addend, where the addend is a bias or has y's shape, and may be y itself."""
        addend_rows = y if addend is None else addend.expand(y.shape)
        for each, width in ((x, self._inputs), (y, self._outputs), (addend_rows, self._outputs)):
            if (
                each.dtype != torch.float32
                or each.shape != (len(y), width)
                or (width > 1 and each.stride(1) != 1)
            ):
                raise ValueError(
                    f"a product needs {len(y)} unbroken float32 rows of {width}, not {each.shape}"
                )
        operands = (x, x.stride(0), y, y.stride(0), addend, addend_rows.stride(0), addend is not None)
        return Call(self._kernel, (self._panels, self._inputs, self._outputs, *operands))

    def multiply(self, x: Tensor, addend: Tensor | None = None, y: Tensor | None = None) -> Tensor:
        y = torch.empty(len(x), self._outputs) if y is None else y
        table = table_of([[self.call(x, y, addend)]])
        table[:, ROW_COUNT] = len(x)
        run(table)
        return y


class PairPanels(Panels):
    """For AVX512-BF16, whose dot product takes the rows in bfloat16 too, two inputs at a time.

    Two neighbouring inputs have the size of a float32, so they are laid out and loaded as one.
    """

    row_dtype = torch.bfloat16

    def __init__(self, weight: Tensor) -> None:
        if not can_compile("avx512bf16"):
            raise RuntimeError("LLVM finds no AVX512-BF16")
        self._width = weight.shape[1]
        super().__init__(_in_pairs(weight), 16, Floats.plus_pairs)

    def rows(self, indices: Tensor) -> Tensor:
        return super().rows(indices).contiguous().view(torch.bfloat16)[:, : self._width]

    def call(self, x: Tensor, y: Tensor, addend: Tensor | None = None) -> Call:
        """`x` is in bfloat16 and of an even width."""
        return super().call(x.view(torch.float32), y, addend)

    def multiply(self, x: Tensor, addend: Tensor | None = None, y: Tensor | None = None) -> Tensor:
        return super().multiply(_in_pairs(x), addend, y)


class PanelsByRows:
    """Matrices of one shape, of which each multiplies a stretch of the rows, in one run of the threads."""

    _X, _Y = ROW_COUNT + 4, ROW_COUNT + 6  # where a table has these arguments of `product`

    def __init__(self, matrices: Sequence[Panels], biases: Sequence[Tensor | None]) -> None:
        self._first = first = matrices[0]
        x, y = torch.empty(2, first._inputs), torch.empty(2, first._outputs)
        self._calls = [Panels.call(each, x, y, bias) for each, bias in zip(matrices, biases, strict=True)]
        self._table = table_of([self._calls])

    def multiply(self, x: Tensor, counts: NDArray[np.intp]) -> Tensor:
        x = _in_pairs(x) if isinstance(self._first, PairPanels) else x.contiguous()
        y, used = torch.empty(len(x), self._first._outputs), counts.nonzero()[0]
        table = self._table[used]
        table[:, FIRST_ROW], table[:, ROW_COUNT] = (counts.cumsum() - counts)[used], counts[used]
        table[:, self._X], table[:, self._Y] = x.data_ptr(), y.data_ptr()
        run(table)
        return y


def _in_pairs(matrix: Tensor) -> Tensor:
    rounded = matrix.bfloat16().contiguous()
    return (functional.pad(rounded, (0, 1)) if matrix.shape[1] % 2 else rounded).view(torch.float32)


def product(k: Kernel, dtype: torch.dtype, lanes: int, accumulate: Accumulate) -> None:
    first, rows = k.integer(), k.integer()
    weights, inputs, outputs = k.array(dtype), k.integer(), k.integer()
    x, x_stride, y, y_stride = k.array(), k.integer(), k.array(), k.integer()
    addend, addend_stride, has_addend = k.array(), k.integer(), k.integer()
    width = 2 * lanes
    # AVX2 has 16 vector registers, and each row's address needs a register too.
    tallest = 6 if lanes == 8 else 8
    tiles = (rows + (tallest - 1)) // tallest
    pace = (tiles + (width - 1)) // tiles.at_least(1)
    sums = k.scratch(tallest * width)
    streams = k.constant(1)
    for count, many in _STREAMS.items():
        streams = streams.where(rows.compare("!=", count), many)
    start, end = k.share((outputs + (width - 1)) // width)
    turns = (end - start + streams - 1) // streams

    with k.loop(start, start + turns) as number, k.loop(0, tiles) as tile:
        # So that memory and arithmetic overlap, the tiles share the fetching of what comes next, each at
        # `pace` weights an input. A lone tile keeps just ahead of its own reading.
        lead = inputs * (pace * (tile - 1) + width) + k.constant(_LEAD) // streams
        top = first + rows * tile // tiles
        height = first + rows * (tile + 1) // tiles - top
        for count in range(1, tallest + 1):
            with k.when(height.compare("==", count)):
                starts = [x + (top + row) * x_stride for row in range(count)]
                numbers = ((number + turns * n).at_most(end - 1) for n in range(_STREAMS.get(count, 1)))
                panels = [weights + each * inputs * width for each in numbers]
                for index, total in enumerate(
                    _tile(k, starts, panels, inputs, lanes, lead, pace, accumulate)
                ):
                    (sums + index * lanes).store(total)

        with k.loop(0, streams) as stream, k.when((number + turns * stream).compare("<", end)):
            column = (number + turns * stream) * width

            def write(offset: Int, span: int) -> None:
                with k.loop(0, height) as row:
                    total = Variable((sums + (stream * height + row) * width + offset).load(span))
                    with k.when(has_addend.compare("!=", 0)):
                        added = addend + (top + row) * addend_stride + column + offset
                        total.set(total.get() + added.load(span))
                    (y + (top + row) * y_stride + column + offset).store(total.get())

            left = outputs - column
            with k.when(left.compare(">=", width)):
                write(k.constant(0), width)
            with k.when(left.compare("<", width)), k.loop(0, left) as offset:
                write(offset, 1)


def _tile(
    k: Kernel,
    rows: list[Array],
    panels: list[Array],
    inputs: Int,
    lanes: int,
    lead: Int,
    pace: Int,
    accumulate: Accumulate,
) -> list[Floats]:
    """Two vectors of sums for each panel and row."""
    sums = [[[Variable(k.floats([0.0] * lanes)) for _ in range(2)] for _ in rows] for _ in panels]
    dtype = panels[0].dtype
    line = LINE_BYTES // dtype.itemsize

    def take(index: Int, count: int) -> None:
        for panel, ahead in itertools.product(panels, range(0, count * 2 * lanes, line)):
            (panel + lead + index * pace + ahead).prefetch()
        for offset, (panel, by_row) in itertools.product(range(count), zip(panels, sums, strict=True)):
            here = panel + index * (2 * lanes) + offset * 2 * lanes
            if dtype == torch.bfloat16:
                vectors = here.load_alternate(lanes)
            else:
                vectors = [here.load(lanes), (here + lanes).load(lanes)]
            for row, totals in zip(rows, by_row, strict=True):
                value = (row + index + offset).load()
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(accumulate(total.get(), vector, value))

    turn = max(1, line // (2 * lanes))  # a line of weights; with more, LLVM runs out of registers
    even = inputs // turn * turn
    with k.loop(0, even, turn) as index:
        take(index, turn)
    if turn > 1:
        with k.loop(even, inputs) as index:
            take(index, 1)
    return [total.get() for by_row in sums for totals in by_row for total in totals]
