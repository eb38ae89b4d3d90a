"""Convolutions and recurrences over the saved states. An instance of `Resumed` serves one forward pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shard.backends.taps import earlier_rows
from shard.model.states import PerSequence, Recurrence


class Stretch(NamedTuple):
    """Neighbouring rows of one sequence, with the states that they go on from and leave."""

    length: int
    source: int
    target: int


class LayerStates:
    """A layer's part of each state. Memory is reserved at once, and is resident once written."""

    def __init__(self, count: int, state: PerSequence) -> None:
        convolution, recurrence = state
        self.inputs = torch.empty(count + 1, convolution.kept, convolution.weight.split.features)
        self.matrices = torch.empty(count + 1, recurrence.features() if recurrence else 0)
        self.inputs[0], self.matrices[0] = 0, 0


class Resumed:
    """`rows` counts the padding too, whose results are of no use."""

    def __init__(self, stretches: Sequence[Stretch], rows: int, kept: int, has_kernels: bool) -> None:
        self._stretches, self._has_kernels = stretches, has_kernels
        counts, sources, targets = np.array(stretches).T
        self._sources, self._targets = torch.from_numpy(sources), torch.from_numpy(targets)
        earlier, last = earlier_rows(counts, kept, len(counts) * kept)
        self._earlier = torch.from_numpy(np.pad(earlier, ((0, rows - len(earlier)), (0, 0))).T.copy())
        self._last = torch.from_numpy(last)
        # After a stretch's first row, each goes on from the target.
        moves = np.stack([targets.repeat(counts)] * 2, 1)
        moves[counts.cumsum() - counts, 0] = sources
        self._moves = torch.from_numpy(moves)

    def convolve(self, states: LayerStates, x: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
        table = torch.cat([states.inputs[self._sources].flatten(0, 1), x])
        states.inputs[self._targets] = table[self._last]
        mixed = x * taps[-1] if bias is None else torch.addcmul(bias, x, taps[-1])
        for rows, tap in zip(self._earlier, taps, strict=False):
            mixed.addcmul_(table.index_select(0, rows), tap)
        return mixed

    def recur(
        self,
        states: LayerStates,
        heads: Sequence[Tensor],
        decays: Tensor,
        strengths: Tensor | None,
        recurrence: Recurrence,
    ) -> Tensor:
        operands = [
            each.contiguous() for each in (*heads, decays, *([] if strengths is None else [strengths]))
        ]
        outputs = torch.zeros_like(operands[2])
        if self._has_kernels:
            from shard.backends.cpu.kernels.recurrence import recur  # only now, since this loads LLVM

            recur(recurrence, self._moves, states.matrices, operands, outputs)
            return outputs
        row, count = 0, recurrence.heads()
        for length, source, target in self._stretches:
            rows = slice(row, row := row + length)
            own = [each[rows] for each in operands]
            if not math.isfinite(sum(float(each.sum()) for each in own)):
                # A mask does not keep a NaN from the tokens before it, which a later request may reuse.
                sound = int(torch.cat(own, 1).isfinite().all(1).cumprod(0).sum())
                own, outputs[rows], rows = (
                    [each[:sound] for each in own],
                    torch.nan,
                    slice(rows.start, rows.start + sound),
                )
            state = torch.full_like(states.matrices[source], torch.nan)
            if len(own[0]):
                outputs[rows], after = _at_once(
                    states.matrices[source].view(count, recurrence.keys.size, -1), *own
                )
                state = after.flatten() if len(own[0]) == length else state
            states.matrices[target] = state
        return outputs


def _at_once(
    state: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    decays: Tensor,
    strengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs of some tokens and the state after them, by products of matrices in place of a loop."""
    heads, size, _ = state.shape
    queries, keys = (each.unflatten(1, (-1, size)).transpose(0, 1) for each in (queries, keys))
    queries, keys = (each.repeat_interleave(heads // len(each), 0) for each in (queries, keys))
    gains, summed = values.unflatten(1, (heads, -1)).transpose(0, 1), decays.T.double().cumsum(1)
    # What is left of the state at each token, and of each token's gain at each later one.
    left, between = (
        summed.exp().float()[..., None],
        (summed[..., None] - summed[:, None]).tril().exp().tril().float(),
    )
    if strengths is not None:
        strengths = strengths.T[..., None]
        overlaps, misses = strengths * (keys @ keys.mT) * between, strengths * (gains - left * (keys @ state))
        gains = torch.linalg.solve_triangular(overlaps, misses, upper=False, unitriangular=True)
    outputs = left * (queries @ state) + ((queries @ keys.mT) * between) @ gains
    return outputs.transpose(0, 1).flatten(1), left[:, -1:] * state + (
        keys * between[:, -1, :, None]
    ).mT @ gains
