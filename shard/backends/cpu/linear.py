"""Matrix products: on weights prepacked for oneDNN where torch's private operators work, else plain."""

import torch
from loguru import logger
from torch import Tensor
from torch.nn import functional


class Linear:
    """A projection of [rows, inputs], alone or added to another tensor."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight = weight
        self.bias = bias

    def apply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self.apply(x).add_(other)


class PackedLinear(Linear):
    """Spares oneDNN from rearranging the weight on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, 32), bias)
        self._unary = torch.ops.mkldnn._linear_pointwise.default
        self._binary = torch.ops.mkldnn._linear_pointwise.binary

    def apply(self, x: Tensor) -> Tensor:
        return self._unary(x, self.weight, self.bias, "none", [], "")

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self._binary(x, other, self.weight, self.bias, "add")


def fastest_linear(dtype: torch.dtype) -> type[Linear]:
    """Private operators may vanish or change their meaning, so they must first reproduce the public ones."""
    weight, bias, x, other = (
        torch.arange(rows * columns).sin().view(rows, columns).to(dtype)
        for rows, columns in ((24, 16), (1, 24), (3, 16), (3, 24))
    )

    def results(kind: type[Linear]) -> Tensor:
        linear = kind(weight, bias[0])
        return torch.cat([linear.apply(x), linear.plus(x, other)])

    try:
        tolerance = 1e-4 if dtype == torch.float32 else 5e-2
        if torch.allclose(results(PackedLinear), results(Linear), rtol=tolerance, atol=tolerance):
            return PackedLinear
        reason = "its results differ"
    except (AttributeError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
    logger.info(f"Decoding will be slower, since oneDNN cannot prepack {dtype} weights here: {reason}")
    return Linear
