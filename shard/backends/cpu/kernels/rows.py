"""The operations between a layer's products that take each row alone. Rows are contiguous.

They are in float32, but for those that a product takes next, which are in `out_dtype`.
"""

import math

import torch

from shard.backends.cpu.kernels.language import Array, Floats, Kernel, Variable

_MOST_LANES = 32


def add_and_norm(
    k: Kernel, width: int, epsilon: float, residual_scale: float, norms_result: bool, out_dtype: torch.dtype
) -> None:
    """x += residual_scale * (a block's result, normed if `norms_result`), and then normed = norm(x).

    A norm's scale turns a row of unit length into its output, as in `weights.RmsNorm`.
    """
    first, rows = k.integer(), k.integer()
    stream, results, result_scale, normed, scale = (
        k.array(),
        k.array(),
        k.array(),
        k.array(out_dtype),
        k.array(),
    )
    lanes = math.gcd(width, _MOST_LANES)
    with k.shared_loop(rows) as row:
        x, result, out = (array + (first + row) * width for array in (stream, results, normed))
        if norms_result:
            _norm(k, result, result_scale, result, width, epsilon)
        with k.loop(0, width, lanes) as i:
            (x + i).store((x + i).load(lanes) + (result + i).load(lanes) * residual_scale)
        _norm(k, x, scale, out, width, epsilon)


def activate(k: Kernel, width: int, activation: str, out_dtype: torch.dtype) -> None:
    """out = activation(gate) * up, from rows that hold the gate and then the up."""
    first, rows, gate_up, out = k.integer(), k.integer(), k.array(), k.array(out_dtype)
    lanes = math.gcd(width, _MOST_LANES)
    with k.shared_loop(rows * (width // lanes)) as piece:
        row, column = first + piece // (width // lanes), piece % (width // lanes) * lanes
        gate, up = ((gate_up + row * (2 * width) + column + part).load(lanes) for part in (0, width))
        (out + row * width + column).store(gate.times_sigmoid(SIGMOID_OF[activation](gate)) * up)


def _gelu_tanh(x: Floats) -> Floats:
    """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return (x * x * x * 0.044715 + x) * (2 * math.sqrt(2 / math.pi))


SIGMOID_OF = {"silu": lambda x: x, "gelu_tanh": _gelu_tanh}


def _norm(k: Kernel, x: Array, scale: Array, out: Array, width: int, epsilon: float) -> None:
    lanes = math.gcd(width, _MOST_LANES)
    squares = Variable(k.floats([0.0] * lanes))
    with k.loop(0, width, lanes) as i:
        value = (x + i).load(lanes)
        squares.set(squares.get() + value * value)
    length = (squares.get().sum() + epsilon * width).sqrt()
    with k.loop(0, width, lanes) as i:
        (out + i).store((x + i).load(lanes) / length * (scale + i).load(lanes))
