"""All that the launcher knows of an engine, from a model's config alone and without torch.

Each engine has a `profile.py` whose `PROFILE` satisfies Profile.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig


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
    cache: int  # of keys and values, and of recurrent states
    scratch: int = 0  # the logits and attention scores of the largest call
    host: int = 0  # of weights that the host holds at once while it loads them
    trunks: int = 0  # a count: the graphs that hold all the layers, each with code of its own on the device
    compiling: int = 0  # of weights that the host holds while it builds the graphs
    states: int = 0  # the part of the cache that recurrent states take, whatever the length of a request


class Chats(NamedTuple):
    """A steady load."""

    requests: int  # that run at once
    context: int  # the tokens that each has, on average
    turn: int  # the tokens that a turn adds to its prompt, and as many that it gets as its answer


class Profile(Protocol):
    def check(self, spec: ModelSpec, config: ShardConfig) -> None:
        """Raise SetupError, with the cause and the fix, for what the engine cannot serve."""

    def capabilities(self, spec: ModelSpec, config: ShardConfig) -> Features:
        """Must answer for any model and config, also for those that `check` refuses."""

    def graphs(self, spec: ModelSpec, config: ShardConfig) -> GraphPlan:
        """Buckets that the config gives, as an artifact's, stand in place of those that it would derive."""

    def memory(self, spec: ModelSpec, config: ShardConfig) -> MemoryNeeds | None:
        """None where the model's size is unknown."""

    def token_seconds(self, spec: ModelSpec, config: ShardConfig, chats: Chats) -> float | None:
        """Between two tokens of a request, by the cost model. None where that knows too little."""
