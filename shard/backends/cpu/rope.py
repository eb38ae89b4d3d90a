"""Rotary position embeddings, as one complex multiplication."""

import math

import torch
from torch import Tensor

from shard.checkpoint.spec import ModelSpec

_YARN_SETTINGS = {"rope_type", "factor", "original_max_position_embeddings", "beta_fast", "beta_slow"}


def is_supported(spec: ModelSpec, positions: int) -> bool:
    """Whether `rotations` gives what every supported version of transformers does."""
    partial = (spec.raw, spec.raw.get("rope_parameters") or {}, spec.rope_scaling or {})
    if any(settings.get("partial_rotary_factor") not in (None, 1) for settings in partial):
        return False
    if spec.rope_scaling and "original_max_position_embeddings" in spec.raw:  # only version 5 reads it there
        return False
    match spec.rope_scaling:
        case None | {"rope_type": "linear"} | {"rope_type": "llama3", "original_max_position_embeddings": _}:
            return True
        case {"rope_type": "dynamic"}:  # it only sets in past the trained length
            return positions <= (spec.max_positions or 0)
        case {"rope_type": "yarn", "factor": int() | float()} as scaling:
            trained = scaling.get("original_max_position_embeddings", spec.max_positions)
            return set(scaling) <= _YARN_SETTINGS and trained is not None and trained == spec.max_positions
    return False


def rotations(spec: ModelSpec, positions: int) -> Tensor:
    """[positions, head_dim / 2], complex: what turns each pair of a head's dimensions at each position."""
    frequencies = 1.0 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim)
    magnitude = 1.0
    scaling = spec.rope_scaling or {}
    match scaling:
        case {"rope_type": "linear", "factor": factor}:
            frequencies /= factor
        case {"rope_type": "llama3", "factor": factor}:
            turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            kept = _ramp(turns, scaling["low_freq_factor"], scaling["high_freq_factor"])
            frequencies = torch.lerp(frequencies / factor, frequencies, kept)
        case {"rope_type": "yarn", "factor": factor}:
            first = max(math.floor(_pair_turning(scaling.get("beta_fast") or 32, spec)), 0)
            last = min(math.ceil(_pair_turning(scaling.get("beta_slow") or 1, spec)), spec.head_dim - 1)
            slowed = _ramp(torch.arange(len(frequencies)), first, last)
            frequencies = torch.lerp(frequencies, frequencies / factor, slowed)
            magnitude += 0.1 * math.log(max(factor, 1))
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.complex(angles.cos(), angles.sin()) * magnitude


def pair_up(projection: Tensor, head_dim: int) -> Tensor:
    """Reorder a query or key projection's rows so that dimensions which turn together are neighbours.

    Queries and keys are reordered alike, so their dot products stay the same.
    """
    return projection.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / ((high - low) or 1e-3)).clamp(0, 1)


def _pair_turning(times: float, spec: ModelSpec) -> float:
    """Which pair makes this many full turns over the trained length."""
    return spec.head_dim / 2 * math.log((spec.max_positions or 1) / (2 * math.pi * times), spec.rope_theta)
