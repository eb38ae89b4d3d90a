"""Runs a 16-bit model in float32, without ever holding all of its weights in that type."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_NARROW = (torch.bfloat16, torch.float16)


class InFloat32(TorchFunctionMode):
    """Within the block, each operation gets float32 in place of a 16-bit tensor or type."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") == "__get__":  # such as `weight.shape`, which is not worth a copy
            return func(*args)
        return func(*_widened(args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if isinstance(value, torch.Tensor) and value.dtype in _NARROW:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value
