"""Matrix products: by our own kernel or torch's private operators where those work, else plain."""

import functools
import math
from typing import TYPE_CHECKING

import torch
from loguru import logger
from torch import Tensor
from torch.nn import functional

from shard.config import DType
from shard.system.processor import has_instructions, has_only_dot_products

if TYPE_CHECKING:
    from shard.backends.cpu.kernels.product import Panels

_LANES = {"AVX2": 8, "AVX512": 16}


class Linear:
    """A projection of [rows, inputs], alone or added to another tensor.

    `weight` is given away, in any dtype. `input_scale`, in float32, multiplies each row first.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        weight: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        if input_scale is not None:  # in float32, a few rows at a time, and rounded once
            for source, target in zip(weight.split(256), self.weight.split(256), strict=True):
                target.copy_(source * input_scale)

    def apply(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self.apply(x).add_(other)

    def add_to(self, x: Tensor, y: Tensor) -> None:
        y.add_(self.apply(x))

    @staticmethod
    def padded_rows(rows: int) -> int:
        """oneDNN compiles a kernel for each shape. Rounding up lets a few serve every batch."""
        step = 1 if rows <= 2 else 4 if rows <= 32 else 16
        return rows + -rows % step


class PackedLinear(Linear):
    """Spares oneDNN from rearranging the weight on every call."""

    def __init__(
        self,
        dtype: torch.dtype,
        weight: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__(dtype, weight, bias, input_scale)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 32)
        self._unary = torch.ops.mkldnn._linear_pointwise.default
        self._binary = torch.ops.mkldnn._linear_pointwise.binary

    def apply(self, x: Tensor) -> Tensor:
        return self._unary(x, self.weight, self.bias, "none", [], "")

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self._binary(x, other, self.weight, self.bias, "add")


class WideningLinear(Linear):
    """FBGEMM's product of float32 rows with float16 weights, which it widens as it reads them.

    A power of two lifts the largest weight to the top of float16's range. Weights that came in either
    16-bit type are then kept to within 2^-39 of the largest, far below what a float32 sum rounds away.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        weight: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        weight = weight.to(dtype)
        least, most = weight.aminmax()
        largest = float(torch.maximum(-least, most))
        # Packing would turn an infinity into an ordinary weight, and hide that the checkpoint is damaged.
        self._unit = 2.0 ** (math.frexp(largest)[1] - 15) if math.isfinite(largest) else math.nan
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.div_(self._unit))
        # Going through `torch.ops` would inspect the packed weight in Python, for 25 to 55 us a call.
        operator = torch._C._dispatch_find_schema_or_throw("quantized::linear_dynamic_fp16", "")
        self._product = functools.partial(torch._C._dispatch_call_boxed, operator)
        self._input_scale = None if input_scale is None else input_scale * self._unit
        self.bias = None if bias is None else bias.to(dtype)

    def apply(self, x: Tensor) -> Tensor:
        y = self._product(x * (self._unit if self._input_scale is None else self._input_scale), self._packed)
        return y if self.bias is None else y.add_(self.bias)

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        if self._input_scale is not None or self.bias is not None:
            return super().plus(x, other)
        return torch.add(other, self._product(x, self._packed), alpha=self._unit)

    @staticmethod
    def padded_rows(rows: int) -> int:
        return rows


class PanelLinear(Linear):
    """Our own product of float32 rows with weights that stay as they come, with no padding or rounding."""

    def __init__(
        self,
        dtype: torch.dtype,
        weight: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        self.panels = self._arranged(weight)
        self.input_scale = input_scale
        self.bias = None if bias is None else bias.to(dtype)

    @staticmethod
    def _arranged(weight: Tensor) -> "Panels":
        lanes = _LANES.get(torch.backends.cpu.get_cpu_capability())
        if lanes is None:
            raise RuntimeError("it is written for AVX2 and AVX-512")
        from shard.backends.cpu.kernels.product import Panels  # only now, since this loads LLVM

        return Panels(weight, lanes)

    def apply(self, x: Tensor) -> Tensor:
        return self.panels.multiply(x if self.input_scale is None else x * self.input_scale, self.bias)

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        if self.input_scale is not None or self.bias is not None:
            return super().plus(x, other)
        return self.panels.multiply(x, other)

    def add_to(self, x: Tensor, y: Tensor) -> None:
        if self.input_scale is not None or self.bias is not None:
            super().add_to(x, y)
        else:
            self.panels.multiply(x, y, y)

    def __getitem__(self, indices: Tensor) -> Tensor:
        """Rows of the weight, so that a tied head can serve as the embedding."""
        return self.panels.rows(indices)

    @staticmethod
    def padded_rows(rows: int) -> int:
        return rows


class PairLinear(PanelLinear):
    """The same by bfloat16 dot products, for which it rounds the weights and each row."""

    @staticmethod
    def _arranged(weight: Tensor) -> "Panels":
        from shard.backends.cpu.kernels.product import PairPanels

        return PairPanels(weight)


def fastest_linear(
    name: DType, stored_in_16_bits: bool, decodes: bool = True
) -> tuple[type[Linear], torch.dtype]:
    """The kind of product that serves a dtype fastest here, and the dtype of the rows that it takes."""
    dtype = getattr(torch, name)
    packed, widening = (PackedLinear, dtype), [(PanelLinear, torch.float32), (WideningLinear, torch.float32)]
    candidates: list[tuple[type[Linear], torch.dtype]]
    if name == "float32":
        candidates = [*widening, packed] if stored_in_16_bits and decodes else [packed]
    else:
        candidates = [packed, *widening] if has_instructions(name) else [*widening, packed]
    # AMX multiplies many rows several times as fast as dot products do, and only oneDNN uses it.
    if name == "bfloat16" and decodes and has_only_dot_products():
        candidates.insert(0, (PairLinear, torch.float32))
    for kind, row_dtype in candidates:
        if (fault := _fault(kind, row_dtype)) is None:
            return kind, row_dtype
        logger.info(f"Decoding may be slower, since {kind.__name__} cannot serve {name} here: {fault}")
    return Linear, dtype


def _fault(kind: type[Linear], dtype: torch.dtype) -> str | None:
    """Private operators may vanish or change, and LLVM may be absent, so each must reproduce `Linear`."""
    weight, bias, x, other = (
        torch.arange(rows * columns).sin().view(rows, columns).bfloat16().to(dtype)
        for rows, columns in ((24, 16), (1, 24), (3, 16), (3, 24))
    )

    def results(kind: type[Linear]) -> Tensor:
        linears = [kind(dtype, weight.to(torch.bfloat16, copy=True), each) for each in (None, bias[0])]
        return torch.cat([y for linear in linears for y in (linear.apply(x), linear.plus(x, other))])

    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    try:
        agrees = torch.allclose(results(kind), results(Linear), rtol=tolerance, atol=tolerance)
    except (AttributeError, ImportError, OSError, RuntimeError, TypeError) as error:
        return str(error).partition("\n")[0]
    return None if agrees else "its results differ"
