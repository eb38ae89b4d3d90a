"""The seam between the engine and whatever computes logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shard.backends import logits
from shard.backends.columns import Columns

SCORED_ROWS = 64  # of prompt logits in one forward, which bounds their memory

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
    appends: bool = False  # whether it is a ForwardBackend, whose spans may start anywhere in a slot
    max_drafts: int = 0  # the most drafted tokens that a step verifies beside a sequence's own
    adapters: tuple[str, ...] = ()  # the names of the LoRA adapters that a span can choose


class Span(NamedTuple):
    """Tokens to write into a slot from position `start` on."""

    slot: int
    start: int
    tokens: Sequence[int]


class ForwardSpan(NamedTuple):
    """A Span for `forward`. Span itself keeps three fields, since back ends unpack it."""

    slot: int
    start: int  # at most the number of tokens that the slot holds
    tokens: Sequence[int]
    wanted: int = 1  # trailing rows of logits: 0 in mid-prompt, k + 1 to verify k drafts
    is_step: bool = False  # a generated token and its drafts, not a piece of a prompt
    adapter: int = 0  # 0 is the base model, and n is capabilities.adapters[n - 1]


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


class ForwardBackend(Backend, Protocol):
    """A back end that can continue a slot from any position, and says so in `capabilities.appends`.

    Prefix reuse, chunked prefill and speculation need this. A slot keeps its tokens until they are
    overwritten or `release` is called, whatever is done to the other slots.
    """

    def forward(self, spans: Sequence[ForwardSpan]) -> logits.Logits:
        """Write the spans, each of any length, and forget what their slots held beyond them.

        The spans of one call are all steps or all pieces of prompts. A piece that wants more than one
        row, for prompt logprobs, comes alone and has at most SCORED_ROWS tokens.
        """

    def copy(self, source: int, target: int, length: int) -> None:
        """Make `target` hold the first `length` tokens of `source`, and nothing more."""


class MethodsOverForward:
    """Gives a class that has `forward` the three calls of Backend that compute."""

    def forward(self, spans: Sequence[ForwardSpan]) -> logits.Logits:
        raise NotImplementedError

    def prefill(self, spans: Sequence[Span]) -> Rows:
        if any(span.start for span in spans):
            raise ValueError("a prompt fills its slot from position 0")
        return _dense(self.forward([ForwardSpan(*span) for span in spans]))

    def score(self, span: Span) -> Iterator[Logits]:
        if span.start or not span.tokens:
            raise ValueError("a prompt fills its slot from position 0")
        for start in range(0, len(span.tokens), SCORED_ROWS):
            piece = span.tokens[start : start + SCORED_ROWS]
            yield _dense(self.forward([ForwardSpan(span.slot, start, piece, len(piece))]))

    def decode(self, spans: Sequence[Span]) -> Rows:
        if any(len(span.tokens) != 1 for span in spans):
            raise ValueError("a decode writes one token into each slot")
        return _dense(self.forward([ForwardSpan(*span, is_step=True) for span in spans]))


def _dense(rows: logits.Logits) -> Logits:
    return rows if isinstance(rows, np.ndarray) else np.stack([rows[row] for row in range(len(rows))])


def check_spans(spans: Sequence[Span] | Sequence[ForwardSpan], capabilities: Capabilities) -> None:
    """Refuse what a device would get silently wrong: a repeated slot, or a write out of range."""
    if len({span.slot for span in spans}) != len(spans):
        raise ValueError(f"a slot is named twice in {[span.slot for span in spans]}")
    for span in spans:
        slot, start, tokens = span[:3]
        if not 0 <= slot < capabilities.slots:
            raise ValueError(f"slot {slot} is not one of the {capabilities.slots} slots")
        limit = capabilities.slot_length if start else capabilities.max_prompt_tokens
        if not 0 <= start < start + len(tokens) <= limit:
            raise ValueError(f"{len(tokens)} tokens from position {start} do not fit in {limit} positions")
