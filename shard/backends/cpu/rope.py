"""Rotary position embeddings, as one complex multiplication."""

import torch
from torch import Tensor
from torch.nn import functional

from shard.checkpoint.spec import ModelSpec
from shard.families import Architecture


def architecture_of(spec: ModelSpec) -> Architecture:
    if spec.architecture is None:
        raise ValueError(f"the batched decoder has no {spec.model_type} family")
    return spec.architecture


def rotations(spec: ModelSpec, positions: int, table: int | None = 0) -> Tensor:
    """[positions, head_dim / 2], complex: what turns each pair of a head's dimensions at each position.

    `table` is a layer's index into the model's RoPEs. Pairs that do not turn are multiplied by 1.
    """
    model = architecture_of(spec)
    if table is None:
        return torch.ones(1, model.head_dim // 2, dtype=torch.complex64).expand(positions, -1)
    cos, sin = map(torch.from_numpy, model.ropes[table].cos_sin(range(positions)))
    still = (0, (model.head_dim - model.rotary_dim) // 2)
    return torch.complex(functional.pad(cos, still, value=1.0), functional.pad(sin, still))


def pair_up(projection: Tensor, head_dim: int, rotary_dim: int | None = None) -> Tensor:
    """Reorder a query or key projection's rows so that dimensions which turn together are neighbours.

    Queries and keys are reordered alike, so their dot products stay the same.
    """
    turning = rotary_dim or head_dim
    order = torch.cat([torch.arange(turning).view(2, -1).T.flatten(), torch.arange(turning, head_dim)])
    return projection.unflatten(0, (-1, head_dim)).index_select(1, order).flatten(0, 1)
