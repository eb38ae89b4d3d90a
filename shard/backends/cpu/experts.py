"""The products of experts. A pass sorts its rows by expert, so each chosen expert is read once."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shard.backends.cpu.linear import Linear, PanelLinear


class ExpertProducts:
    """One projection of every expert."""

    def __init__(self, linears: Sequence[Linear]) -> None:
        self._linears, self._panels = linears, None
        if isinstance(linears[0], PanelLinear):
            from shard.backends.cpu.kernels.product import PanelsByRows  # it needs LLVM, as they do

            panels = [cast(PanelLinear, each).panels for each in linears]
            self._panels = PanelsByRows(panels, [each.bias for each in linears])

    def apply(self, x: Tensor, counts: NDArray[np.intp]) -> Tensor:
        """Each expert takes so many of the rows, in turn."""
        if self._panels:
            return self._panels.multiply(x, counts)
        products = []
        for linear, rows in zip(self._linears, x.split(counts.tolist()), strict=True):
            if count := len(rows):
                padding = (0, 0, 0, linear.padded_rows(count) - count)
                products.append(linear.apply(functional.pad(rows, padding))[:count])
        return torch.cat(products)
