"""The sizes of a paged KV cache. The engine decides which block holds what, and a back end has the memory."""

from dataclasses import dataclass
from typing import NamedTuple

from shard.config import ShardConfig
from shard.model.architecture import Architecture

NO_BLOCK = 0  # in a table, for a block behind the window. Its memory takes the writes of padding
NO_STATE = 0  # the recurrent state before any token
FORWARD_TOKENS = 1024  # the most prompt tokens in one forward, all of which a window's blocks must hold
USUAL_SHARE = 4  # a request is taken to have --max-total-tokens over this, where its length must be guessed

# A request reads one and writes one, and those after its prompt and after its latest block are saved.
_STATES_A_SLOT = 4
_BLOCK_SIZES = {"cpu": 32, "native": 128}


class Group(NamedTuple):
    """The layers with one window. A block is a place for some tokens in each of them."""

    window: int | None  # None where a token reads all that came before it
    blocks: int  # numbered from 1


@dataclass(frozen=True)
class Pool:
    block_size: int  # tokens
    tokens: int  # that the running requests can hold together, however they divide them
    groups: tuple[Group, ...]
    is_lazy: bool = False  # whether a block takes memory only once it is written
    states: int = 0  # of the model's recurrent layers, numbered from 1
    short_length: int = 0  # if any, the keys of a longer sequence are all computed in another way

    @classmethod
    def of(cls, model: Architecture, config: ShardConfig) -> "Pool":
        size, slots, length = block_size(config), config.max_batch_size, config.max_total_tokens
        whole = -(-config.max_batch_total_tokens // size) or slots * -(-length // size)
        # A window's blocks never run out first. Beyond the running requests', they hold the ends of as many
        # finished ones as the others do.
        requests = max(slots, -(-whole * size * USUAL_SHARE // length))
        windows = dict.fromkeys(felt(state.window, config) for state in model.states().values())
        groups = (
            Group(window, min(whole, requests * most_held(window, size) + -(-FORWARD_TOKENS // size)))
            if window
            else Group(None, whole)
            for window in windows
            or [None]  # saved states are found through blocks, even if those hold nothing
        )
        # One more is for each finished text that the blocks hold. A CPU keeps no more texts than slots.
        texts = requests if config.backend == "neuron" else slots
        states = _STATES_A_SLOT * slots + texts if model.recurrent() else 0
        return cls(size, whole * size, tuple(groups), False, states, felt(model.short_length, config) or 0)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def group_of(self, window: int | None) -> int:
        """The number of a layer's group."""
        windows = [group.window for group in self.groups]
        return windows.index(window if window in windows else None)


def block_size(config: ShardConfig) -> int:
    return config.block_size or _BLOCK_SIZES["native" if config.backend == "neuron" else "cpu"]


def felt(window: int | None, config: ShardConfig) -> int | None:
    """A window counts only if a request can be long enough to feel it."""
    return window if window and window < config.max_total_tokens else None


def most_held(window: int, size: int) -> int:
    """The blocks of one request between two forwards, with the one that it is about to start."""
    return -(-window // size) + 2
