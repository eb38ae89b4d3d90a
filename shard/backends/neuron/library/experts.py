"""Lets several cores share each of Mixtral's experts, whatever its width.

The library joins the experts' weights and then pads them at the end, so that a core can get columns of its
neighbour's expert. Each expert is therefore padded on its own first. Zero columns add nothing to its output.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import functional


def pad_experts(model: Any, experts: int, width: int, cores: int) -> None:
    """Have each layer of the library's model widen its experts as it reads them, if they need it."""
    if missing := -width % max(cores // experts, 1):
        for layer in model.chkpt_model.model.layers:
            layer.materialize = partial(_read_and_pad, layer.materialize, layer.block_sparse_moe, missing)


def _read_and_pad(read: Callable[[], None], block: Any, missing: int) -> None:
    read()
    for expert in block.experts:
        for weight in (expert.w1.weight, expert.w3.weight):  # [width, hidden]
            weight.data = functional.pad(weight.data, (0, 0, 0, missing))
        expert.w2.weight.data = functional.pad(expert.w2.weight.data, (0, missing))
