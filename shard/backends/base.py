"""The seam between the engine and whatever computes logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shard.backends.columns import Columns

# One row or [rows, vocabulary], unpadded, each row contiguous. The caller owns it and may overwrite it.
Logits = NDArray[np.float32]
Rows = Logits | Columns


@dataclass(frozen=True)
class Capabilities:
    slots: int
    max_prompt_tokens: int
    slot_length: int  # positions 0 .. slot_length - 1 can be written
    vocab_size: int
    dtype: str
    device: str
    prompt_logits: bool  # whether `score` works


class Span(NamedTuple):
    """Tokens to write into a slot from position `start` on."""

    slot: int
    start: int
    tokens: Sequence[int]


class Backend(Protocol):
    """Calls block, and all come from one thread.

    A call overwrites its spans' slots from `start` and preserves every other unreleased slot.
    Slots may come in any order, and rows of logits follow that order.
    """

    capabilities: Capabilities

    def warmup(self) -> None:
        """Pay every first-call cost, and leave all slots free."""

    def prefill(self, spans: Sequence[Span]) -> Rows:
        """Write whole prompts (`start` is 0) and return the logits after each one's last token."""

    def score(self, span: Span) -> Iterator[Logits]:
        """Prefill one prompt, yielding the logits after each of its tokens, some rows at a time."""

    def decode(self, spans: Sequence[Span]) -> Rows:
        """Write one token into each slot, at or before its end, and return the logits after it."""

    def release(self, slot: int) -> None:
        """Forget a slot. Releasing a free slot does nothing."""


def check_spans(spans: Sequence[Span], capabilities: Capabilities) -> None:
    """Refuse what a device would get silently wrong: a repeated slot, or a write out of range."""
    if len({span.slot for span in spans}) != len(spans):
        raise ValueError(f"a slot is named twice in {[span.slot for span in spans]}")
    for slot, start, tokens in spans:
        if not 0 <= slot < capabilities.slots:
            raise ValueError(f"slot {slot} is not one of the {capabilities.slots} slots")
        limit = capabilities.slot_length if start else capabilities.max_prompt_tokens
        if not 0 <= start < start + len(tokens) <= limit:
            raise ValueError(f"{len(tokens)} tokens from position {start} do not fit in {limit} positions")
