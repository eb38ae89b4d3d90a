"""Slots on the native graphs."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from shard.backends.base import Capabilities, ForwardSpan, Rows
from shard.backends.guard import Guard
from shard.backends.neuron.native.calls import Calls
from shard.backends.neuron.native.heads import sizes_to_shortlist
from shard.backends.neuron.native.shapes import Shape
from shard.backends.shortlists import Ask, Shortlists

Head = Literal["plain", "shortlist"]


class NativeBackend:
    """A ForwardBackend and a ShortlistBackend, which is Spoiling.

    Attention multiplies the values that a token cannot see by zero, and zero times NaN is NaN. So a NaN
    spoils the earlier tokens of its call too, and whatever the slot is given until it is cleared.
    """

    def __init__(self, calls: Calls, capabilities: Capabilities, head: Head | None = None) -> None:
        """Without a `head` for all steps, warm-up chooses one for each size."""
        self.capabilities = capabilities
        self.calls, self._heads = calls, calls.heads
        self.spoiled: set[int] = set()
        self._guard = Guard(capabilities)
        self._idle = [ForwardSpan(slot, 0, ()) for slot in range(capabilities.slots)]
        self._is_emulated = capabilities.device == "neuron-emulated"
        self._times_heads = head is None and not self._is_emulated  # the emulator's speed means nothing
        self._shortlisted = set() if head == "plain" else set(self._heads.sizes)

    def warmup(self) -> None:
        for slot in range(self.capabilities.slots):
            self.release(slot)
        # The emulator has no first-call costs, and long graphs take it many seconds.
        self.calls.run_each_graph(only_smallest=self._is_emulated)
        if self._times_heads:
            self.forward([ForwardSpan(0, 0, [self.capabilities.vocab_size // 2], 0)])
            self._shortlisted = sizes_to_shortlist(self._heads, self.capabilities.vocab_size)
            self.release(0)

    def forward(self, spans: Sequence[ForwardSpan]) -> Rows:
        self._prepare(spans)
        logits = np.empty((sum(span.wanted for span in spans), self.capabilities.vocab_size), np.float32)
        if self._is_one_step(spans):
            self._heads.plain(self._step(spans), logits)
            return logits
        row = 0
        for span in spans:
            self._extend(span, logits[row : row + span.wanted])
            row += span.wanted
        return logits

    def step(self, spans: Sequence[ForwardSpan], asks: Sequence[Ask | None]) -> Rows | Shortlists:
        rows, listed = sum(span.wanted for span in spans), self._heads.listed
        size = next((size for size in self._heads.sizes if size >= rows > 0), None)
        # Where most rows would be fetched anyway, the plain head is quicker.
        is_of_use = 2 * sum(1 for ask in asks if ask and ask.needed < listed) >= len(asks)
        if not (size in self._shortlisted and is_of_use and self._is_one_step(spans)):
            return self.forward(spans)
        self._prepare(spans)
        return self._heads.shortlists(self._step(spans), spans, asks)

    def copy(self, source: int, target: int, length: int) -> None:
        self._guard.copy(source, target, length)
        if source != target:
            self._clean(target)
            self.calls.copy(source, target, length)
            if source in self.spoiled:
                self.spoiled.add(target)

    def release(self, slot: int) -> None:
        self._guard.release(slot)
        self._clean(slot)

    def _is_one_step(self, spans: Sequence[ForwardSpan]) -> bool:
        widest = self.capabilities.max_drafts + 1
        return all(span.is_step and len(span.tokens) <= widest for span in spans)

    def _prepare(self, spans: Sequence[ForwardSpan]) -> None:
        self._guard.forward(spans)
        for span in spans if self.spoiled else ():
            if not span.start:
                self._clean(span.slot)

    def _clean(self, slot: int) -> None:
        if slot in self.spoiled:
            self.calls.clear(slot)
            self.spoiled.remove(slot)

    def _step(self, spans: Sequence[ForwardSpan]) -> list[int]:
        """One call for all slots. Returns the numbers of the hidden states whose logits are wanted."""
        width = max(len(span.tokens) for span in spans)
        end = max(span.start + len(span.tokens) for span in spans)
        shape = self.calls.fitting("decode" if width == 1 else "verify", width, end)
        rows = self._idle.copy()
        picks: list[int] = []
        for span in spans:
            rows[span.slot] = span
            last = span.slot * shape.width + len(span.tokens)
            picks += range(last - span.wanted, last)
        self._write(shape, rows)
        return picks

    def _extend(self, span: ForwardSpan, logits: Rows) -> None:
        """Write a span a chunk at a time, and fill `logits` for the last of its tokens."""
        unwanted, chunk = len(span.tokens) - len(logits), self.calls.chunk
        for at in range(0, len(span.tokens), chunk):
            piece, start = span.tokens[at : at + chunk], span.start + at
            shape = self.calls.fitting("append" if start else "prompt", len(piece), start + len(piece))
            self._write(shape, [span._replace(start=start, tokens=piece)])
            first = max(at, unwanted)
            self._heads.plain(range(first - at, len(piece)), logits[first - unwanted :])

    def _write(self, shape: Shape, rows: Sequence[ForwardSpan]) -> None:
        try:
            self.spoiled.update(self.calls.trunk(shape, rows))
        except Exception:  # the runtime may report a NaN as a failure, after it has written the cache
            self.spoiled.update(row.slot for row in rows)
            raise
