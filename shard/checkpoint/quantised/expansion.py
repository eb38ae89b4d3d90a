"""Computes a quantised weight, a few rows at a time. Unlike the rest of this package, it needs torch.

Each number is worked out in float32, and rounded once if it is wanted in 16 bits.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from shard.checkpoint.quantised.packed import (
    WHOLE,
    WORD_BITS,
    Coded,
    Grid,
    Packed,
    Scaled,
    cells_in,
    words_for,
)
from shard.checkpoint.quantised.shelf import RESTORE
from shard.types import SetupError

Load = Callable[[str], Tensor]

_NUMBERS_AT_ONCE = 1 << 20  # so the temporaries take a few megabytes, whatever the matrix
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127


def expand(weight: Packed, load: Load, leading: slice, dtype: torch.dtype, name: str) -> Tensor:
    """A stretch of the first axis. `name` is for messages."""
    form, load = weight.form, cache(load)
    *stack, rows, columns = form.shape
    chosen = range(weight.shape[0])[leading]
    assert chosen.step == 1
    is_of_columns = weight.is_turned and not stack
    matrices, wanted = (
        (chosen, range(rows)) if stack else (range(1), range(rows) if is_of_columns else chosen)
    )
    result = torch.empty(len(matrices), len(wanted), columns, dtype=dtype)
    step = WORD_BITS * max(1, _NUMBERS_AT_ONCE // (WORD_BITS * columns))
    groups = _groups(form, load, name) if isinstance(form, Scaled) else None
    for target, matrix in zip(result, matrices, strict=True):
        for at in range(0, len(wanted), step):
            some, piece = wanted[at : at + step], target[at : at + step]
            if isinstance(form, Scaled):
                piece.copy_(_scaled(form, load, matrix, some, groups))
            else:
                piece.copy_(_decoded(form, load, some.start * columns, some.stop * columns).view(-1, columns))
            if not all(end.isfinite() for end in piece.aminmax()):
                raise SetupError(
                    f"{name} holds NaN or infinity once it is expanded to {dtype}",
                    RESTORE,
                )
    result = result.mT if weight.is_turned else result
    return result if stack else result[0, leading if is_of_columns else slice(None)]


def _groups(form: Scaled, load: Load, name: str) -> Tensor | None:
    """Each column's cell. None where they come in turn."""
    if form.groups is None:
        return None
    groups, columns, size = load(form.groups).long(), form.shape[-1], form.scales[0].cell[1]
    is_unset = bool((groups == -1).all())  # as compressed-tensors leaves them
    if is_unset or torch.equal(groups, torch.arange(columns) // (size or columns)):
        return None
    if groups.min() < 0 or groups.max() >= cells_in(columns, size):
        raise SetupError(f"{form.groups} names a group that {name} does not have", RESTORE)
    return groups


def _scaled(form: Scaled, load: Load, matrix: int, rows: range, groups: Tensor | None) -> Tensor:
    columns = form.shape[-1]

    def spread(grid: Grid) -> Tensor:
        """In a shape that broadcasts over the rows."""
        height, width = grid.cell[0] or form.shape[-2], grid.cell[1]
        first = rows.start // height
        numbers = _numbers(grid, load, matrix, range(first, cells_in(rows.stop, height)))
        if width == WHOLE:
            numbers = numbers[:, :1]
        elif groups is not None:
            numbers = numbers.index_select(1, groups)
        else:
            numbers = numbers[:, : cells_in(columns, width), None].expand(-1, -1, min(width, columns))
            numbers = numbers.flatten(1)[:, :columns]
        if len(numbers) in (1, len(rows)):
            return numbers
        return numbers.index_select(0, torch.arange(rows.start, rows.stop) // height - first)

    values = _numbers(form.values, load, matrix, rows)[:, :columns]
    if form.zeros:
        values.sub_(spread(form.zeros))
    scale = spread(form.scales[0])
    for other in form.scales[1:]:
        scale = scale * spread(other)
    if form.divisor:
        scale = scale / spread(form.divisor)
    values.mul_(scale)
    return values if form.factor == 1 else values.mul_(form.factor)


def _numbers(grid: Grid, load: Load, matrix: int, rows: range) -> Tensor:
    """These rows of the grid as a new tensor in float32. It may end in columns of padding."""
    stack = load(grid.name).view(-1, *grid.stored)
    stored = stack[matrix if len(stack) > 1 else 0]
    stored = stored.T if grid.is_transposed else stored
    if grid.packs_rows:
        skipped = rows.start % WORD_BITS  # so many numbers fill whole words, whatever their bits
        words = stored[words_for(rows.start - skipped, grid.bits) : words_for(rows.stop, grid.bits)]
        stored = _integers(words.T, grid)[:, skipped : skipped + len(rows)].T
    elif grid.bits:
        stored = _integers(stored[rows.start : rows.stop], grid)
    else:
        stored = stored[rows.start : rows.stop]
    if grid.code == "e2m1":
        return _looked_up(_e2m1_pairs(), stored)
    if grid.code == "e8m0":
        return stored.float().sub_(_E8M0_BIAS).exp2_()
    if stored.is_floating_point() and stored.itemsize == 1:  # torch converts these a number at a time
        return _looked_up(_every_value(stored.dtype), stored.view(torch.uint8))
    numbers = stored.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return numbers.add_(grid.offset) if grid.offset else numbers


def _integers(words: Tensor, grid: Grid) -> Tensor:
    """[rows, words] as [rows, numbers]."""
    bits, mask = grid.bits, (1 << grid.bits) - 1
    words = words.clone(memory_format=torch.contiguous_format)
    if grid.lowered == "by word":
        words += sum(1 << shift for shift in range(0, WORD_BITS, bits))
    octets = words.view(torch.uint8)
    if 8 % bits == 0:
        numbers = torch.stack([(octets >> shift) & mask for shift in range(0, 8, bits)], -1).flatten(1)
    else:  # a number may begin in one byte and end in the next
        starts = torch.arange(0, octets.shape[1] * 8 - bits + 1, bits)
        pairs = octets.int() | functional.pad(octets[:, 1:], (0, 1)).int() << 8
        numbers = (pairs.index_select(1, starts // 8) >> (starts % 8).int()) & mask
    if grid.order:
        in_words = numbers.unflatten(1, (-1, len(grid.order)))
        numbers = torch.stack([in_words[..., place] for place in grid.order], -1).flatten(1)
    return (numbers + 1) & mask if grid.lowered == "singly" else numbers


def _decoded(form: Coded, load: Load, start: int, stop: int) -> Tensor:
    """This stretch of the flat run, in float32."""
    first, last = start // form.block, cells_in(stop, form.block)
    table, in_a_byte = load(form.table).float(), 8 // form.bits
    table = torch.cartesian_prod(table, table) if in_a_byte == 2 else table[:, None]
    octets = load(form.indices).view(-1).view(torch.uint8)[start // in_a_byte : cells_in(stop, in_a_byte)]
    values = _looked_up(table, octets[None])[0, start % in_a_byte :][: stop - start]
    if isinstance(form.scales, Coded):
        scales = _decoded(form.scales, load, first, last)
    else:
        scales = load(form.scales)[first:last].float()
    spread = scales[:, None].expand(-1, form.block).flatten()[start % form.block :][: stop - start]
    return values.mul_(spread).add_(form.offset)


def _looked_up(table: Tensor, octets: Tensor) -> Tensor:
    """`table` has the one or two numbers that each byte stands for."""
    entries = table.view(torch.int64 if table.shape[1] == 2 else torch.int32).flatten()
    return entries.index_select(0, octets.int().flatten()).view(len(octets), -1).view(torch.float32)


@cache
def _e2m1_pairs() -> Tensor:
    """The low half of a byte comes first."""
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
    return torch.cartesian_prod(values, values).flip(1)


@cache
def _every_value(dtype: torch.dtype) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()[:, None]
