"""All that the launcher knows of an engine, from a model's config alone and without torch.

Each engine has a `profile.py` whose `PROFILE` satisfies Profile.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from shard.checkpoint.spec import ModelSpec
from shard.config import DTYPE_BYTES, ShardConfig


@dataclass(frozen=True)
class Features:
    """What the engine will be able to do with one model and config."""

    appends: bool  # whether it continues a slot, which prefix reuse and chunked prefill need
    prompt_logits: bool
    max_drafts: int = 0
    max_slot_length: int | None = None  # None where the engine sets no limit beyond the model's


@dataclass(frozen=True)
class GraphPlan:
    """The graphs to compile. Together with the config's shape, equal plans need the same NEFFs."""

    prompt_buckets: tuple[int, ...] = ()
    decode_buckets: tuple[int, ...] = ()
    # The engine's own numbers that shape its graphs, such as the revision of its weight layout.
    parameters: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class MemoryNeeds:
    """Bytes, summed over all cores."""

    weights: int  # on the device
    slot: int  # the KV cache of one slot
    scratch: int = 0  # the logits and attention scores of the largest call
    host: int = 0  # of weights that the host holds at once while it loads them
    trunks: int = 0  # a count: the graphs that hold all the layers, each with code of its own on the device
    compiling: int = 0  # of weights that the host holds while it builds the graphs


class Profile(Protocol):
    def check(self, spec: ModelSpec, config: ShardConfig) -> None:
        """Raise SetupError, with the cause and the fix, for what the engine cannot serve."""

    def capabilities(self, spec: ModelSpec, config: ShardConfig) -> Features:
        """Must answer for any model and config, also for those that `check` refuses."""

    def graphs(self, spec: ModelSpec, config: ShardConfig) -> GraphPlan:
        """Buckets that the config gives, as an artifact's, stand in place of those that it would derive."""

    def memory(self, spec: ModelSpec, config: ShardConfig) -> MemoryNeeds | None:
        """None where the model's size is unknown."""


def slot_bytes(config: ShardConfig, features: int) -> int:
    """The keys and values of one slot, where a token's keys have so many features over all layers."""
    return 2 * features * DTYPE_BYTES[config.dtype] * config.max_total_tokens
