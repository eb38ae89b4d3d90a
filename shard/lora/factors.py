"""An adapter's matrices. Reading them needs torch."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from shard.checkpoint.reader import load_pickle, select
from shard.lora.adapter import LoraAdapter, refusal
from shard.types import SetupError


class Factors(NamedTuple):
    """A projection of `x` gains b @ a @ x. Both are in float32, and the adapter's scale is in `b`."""

    a: Tensor  # [rank, inputs]; one object for the roles that the checkpoint stores fused
    b: Tensor  # [outputs, rank]


def load_tensors(path: Path) -> dict[str, Tensor]:
    return load_file(path) if path.suffix == ".safetensors" else load_pickle(path)


def read_factors(adapter: LoraAdapter) -> list[dict[str, Factors]]:
    """For each layer, the factors of the roles that the adapter changes. A refusal names the adapter."""
    try:
        return factors_of(adapter)
    except SetupError as error:
        raise refusal(adapter.name, adapter.weights.parent, error) from error


def factors_of(adapter: LoraAdapter) -> list[dict[str, Factors]]:
    stored, layers = load_tensors(adapter.weights), []
    for updates in adapter.layers:
        names = {name for update in updates.values() for name in (update.a_name, update.b_name)}
        exact = {name: stored[name].detach().to(torch.float32, copy=True) for name in sorted(names)}
        for name, tensor in exact.items():
            if not tensor.isfinite().all():
                raise SetupError(
                    f"The adapter's {name} holds NaN or infinity", "use a checkpoint from before that."
                )
        layers.append(
            {
                role: Factors(exact[u.a_name], select(exact[u.b_name], u.rows) * u.scale)
                for role, u in updates.items()
            }
        )
    return layers
