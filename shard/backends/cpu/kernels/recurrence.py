"""A recurrence, a token at a time. A state is read from memory once, however many tokens pass through it.

A head's matrix lies as tiles, [tile, key dimension, some value dimensions], which are independent.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shard.backends.cpu.kernels.language import Kernel, Variable
from shard.backends.cpu.kernels.runtime import ROW_COUNT, Call, compiled, run, table_of
from shard.model.states import Recurrence

_MOST_LANES = 32


def recur(
    recurrence: Recurrence, moves: Tensor, states: Tensor, operands: Sequence[Tensor], outputs: Tensor
) -> None:
    """`moves` has each row's source and target. `operands` are as `Ops.recur` takes them, and contiguous."""
    queries, keys, values, decays, *strengths = operands
    kernel = compiled(_advance, recurrence, bool(strengths))
    table = table_of([[Call(kernel, (moves, states, outputs, queries, keys, values, decays, *strengths))]])
    table[:, ROW_COUNT] = len(moves)
    run(table)


def _advance(k: Kernel, recurrence: Recurrence, corrects: bool) -> None:
    first, rows, moves = k.integer(), k.integer(), k.array(torch.int64)
    states, outputs, queries, keys, values, decays, strengths = (k.array() for _ in range(7))
    heads, size, features = recurrence.heads(), recurrence.keys.size, recurrence.values.features
    lanes = math.gcd(recurrence.values.size, _MOST_LANES)
    with k.shared_loop(k.constant(features // lanes)) as tile, k.loop(first, first + rows) as row:
        head = tile // (recurrence.values.size // lanes)
        source, target = (
            states + (moves + row * 2 + at).integer() * recurrence.features() + tile * (size * lanes)
            for at in (0, 1)
        )
        query, key = (
            each + row * recurrence.keys.features + head // (heads // recurrence.keys.kv_heads) * size
            for each in (queries, keys)
        )
        left, gain = (
            (decays + row * heads + head).load().exp(),
            (values + row * features + tile * lanes).load(lanes),
        )
        if corrects:
            recalled = Variable(k.floats([0.0] * lanes))
            with k.loop(0, size) as i:
                recalled.set(recalled.get() + (source + i * lanes).load(lanes) * (key + i).load())
            gain = (gain - recalled.get() * left) * (strengths + row * heads + head).load()
        output = Variable(k.floats([0.0] * lanes))
        with k.loop(0, size) as i:
            new = (source + i * lanes).load(lanes) * left + gain * (key + i).load()
            (target + i * lanes).store(new)
            output.set(output.get() + new * (query + i).load())
        (outputs + row * features + tile * lanes).store(output.get())
