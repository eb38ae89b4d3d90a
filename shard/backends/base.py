"""The seam between the engine and whatever computes logits."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from shard.backends.pool import NO_STATE, Pool
from shard.config import ShardConfig

SCORED_ROWS = 64  # of prompt logits in one forward, which bounds their memory
BLOCK = 256  # ids; a token is drawn by choosing a block, and then an id in it

# One row or [rows, vocabulary], unpadded, each row contiguous. The caller owns it and may overwrite it.
Rows = NDArray[np.float32]
# For an encoder, [2 or 3, tokens]: the ids, the token types and, unless all are, 1 for those that are pooled.
Window = NDArray[np.int32]
Writes = Iterable[Callable[[], None]]  # for the device's thread, in order. Forwards may come between them


class Logits(Protocol):
    """Rows of float32 logits: the `wanted` rows of each span, in the order of the spans.

    A [rows, vocabulary] array is one, and so is `Columns`. An engine may also leave the rows on its device
    and fetch one only when it is indexed. So the rows are read on the device's thread, and only until the
    next `forward` of the same kind: one without steps leaves the logits of one with steps, and the reverse.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> Rows: ...


@dataclass(frozen=True)
class Capabilities:
    slots: int
    max_prompt_tokens: int
    slot_length: int  # positions 0 .. slot_length - 1 can be written
    vocab_size: int
    dtype: str
    device: str
    prompt_logits: bool  # whether it gives the logits after every token of a prompt
    appends: bool = False  # whether it is a ForwardBackend, whose spans may start anywhere in a slot
    max_drafts: int = 0  # the most drafted tokens that a step verifies beside a sequence's own
    adapters: tuple[str, ...] = ()  # the names of the LoRA adapters that it starts with, in the first places
    adapter_room: int = 0  # the places that adapters can be put in later, those included
    # If it appends, its cache may be paged. Then prefixes are reused, and a step carries pieces of prompts.
    pool: Pool | None = None

    @classmethod
    def of(cls, config: ShardConfig, vocab_size: int, prompt_logits: bool = True) -> "Capabilities":
        """Of a back end that has the config's shape."""
        shape = config.max_batch_size, config.max_input_tokens, config.max_total_tokens
        device = config.backend + "-emulated" * config.emulate
        return cls(*shape, vocab_size, config.dtype, device, prompt_logits)


class Span(NamedTuple):
    """Tokens to write into a slot from position `start` on."""

    slot: int
    start: int
    tokens: Sequence[int]


class ForwardSpan(NamedTuple):
    """A Span for `forward`."""

    slot: int  # with a pool, it names only what a request has apart from its blocks
    start: int  # at most the number of tokens that the slot holds
    tokens: Sequence[int]
    wanted: int = 1  # trailing rows of logits: 0 in mid-prompt, k + 1 to verify k drafts
    is_step: bool = False  # a generated token and its drafts, not a piece of a prompt
    adapter: int = 0  # 0 is the base model, and the adapters' places count from 1
    # For each group of the pool: the block of each `block_size` positions, up to the span's end.
    tables: Sequence[Sequence[int]] = ()
    # If the pool has states: that of the tokens before `start`, which stays, and the one for after the span.
    states: tuple[int, int] = (NO_STATE, NO_STATE)
    is_long: bool = False  # whether its sequence has more than the pool's `short_length` tokens


class ForwardBackend(Protocol):
    """What the engine calls. Calls block, and all come from one thread.

    A slot, or with a pool a block, keeps its tokens until they are overwritten, whatever is done to the
    others. Chunked prefill and speculation need `capabilities.appends`.
    """

    capabilities: Capabilities

    def warmup(self) -> None:
        """Pay every first-call cost, and leave all slots free."""

    def forward(self, spans: Sequence[ForwardSpan]) -> Logits:
        """Write the spans, each of any length, and forget what their slots held beyond them.

        The spans of one call are all steps or all pieces of prompts. With a pool, pieces may follow steps,
        and no span reads a block that another writes. A piece that wants more than one row, for prompt
        logprobs, comes alone and has at most SCORED_ROWS tokens.
        """

    def release(self, slot: int) -> None:
        """Forget a slot. Releasing a free slot does nothing."""


@runtime_checkable
class Spoiling(Protocol):
    """A back end that keeps a NaN out of its cache, by not writing the tokens that cause it."""

    spoiled: Collection[int]  # the slots whose spans the last forward did not write in full


@runtime_checkable
class Expecting(Protocol):
    """A back end that can lay a step out before its tokens are known."""

    def expect(self, spans: Sequence[ForwardSpan]) -> None:
        """The next step, apart from its tokens, if nothing changes. Another thread calls, during a step."""


@runtime_checkable
class Adapting(Protocol):
    """A back end whose adapters can change. Another thread calls, for a place that no span names."""

    def read_adapter(self, place: int, folder: str) -> Writes:
        """It changes nothing until the writes are made. Whatever can be refused raises SetupError here."""

    def vacate(self, place: int) -> Writes:
        """Give back what the place's adapter takes."""


class Backend(Protocol):
    """A back end that takes only whole prompts, and one token a step. `WholePrompts` gives it `forward`.

    A call overwrites its spans' slots from `start` and preserves every other unreleased slot.
    Slots may come in any order, and rows of logits follow that order.
    """

    capabilities: Capabilities

    def warmup(self) -> None: ...

    def prefill(self, spans: Sequence[Span]) -> Logits:
        """Write whole prompts (`start` is 0) and return the logits after each one's last token."""

    def score(self, span: Span) -> Iterator[Rows]:
        """Prefill one prompt, yielding the logits after each of its tokens, some rows at a time."""

    def decode(self, spans: Sequence[Span]) -> Logits:
        """Write one token into each slot, at or before its end, and return the logits after it."""

    def release(self, slot: int) -> None: ...


class Encoder(Protocol):
    """The back end of a task that generates nothing. Its slots are the windows of one call."""

    capabilities: Capabilities

    def warmup(self, window: Window) -> list[Rows]:
        """Pay every first-call cost, and return the scores that each way of computing gave the window."""

    def encode(self, windows: Sequence[Window]) -> list[Rows]:
        """For each, [tokens, the head's outputs] or, pooled, [1, width]. None depends on the others."""
