"""Slots on the native graphs."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from shard.backends.base import Capabilities, ForwardSpan, Logits, MethodsOverForward, check_spans
from shard.backends.neuron.native.calls import Calls
from shard.backends.neuron.native.shapes import Shape
from shard.backends.neuron.native.trials import sizes_to_shortlist
from shard.backends.shortlists import Ask, Shortlists

Head = Literal["plain", "shortlist"]


class NativeBackend(MethodsOverForward):
    """A ForwardBackend and a ShortlistBackend.

    Attention multiplies the values that a token cannot see by zero, and zero times NaN is NaN. So a NaN
    spoils the earlier tokens of its call too, and whatever the slot is given later. Such a slot is cleared
    when it is next cut short, and the tokens that it keeps are computed again.
    """

    def __init__(self, calls: Calls, capabilities: Capabilities, head: Head | None = None) -> None:
        """Without a `head` for all steps, warm-up chooses one for each size."""
        self.capabilities = capabilities
        self._calls, self._heads = calls, calls.heads
        self._tokens: list[list[int]] = [[] for _ in range(capabilities.slots)]
        self._adapters = [0] * capabilities.slots  # that each slot's tokens are computed under
        self._idle = [ForwardSpan(slot, 0, ()) for slot in range(capabilities.slots)]
        self._spoiled: set[int] = set()
        self._is_emulated = capabilities.device == "neuron-emulated"
        self._times_heads = head is None and not self._is_emulated  # the emulator's speed means nothing
        self._shortlisted = set() if head == "plain" else set(self._heads.sizes)

    def warmup(self) -> None:
        for slot in range(self.capabilities.slots):
            self.release(slot)
        # The emulator has no first-call costs, and long graphs take it many seconds.
        self._calls.run_each_graph(only_smallest=self._is_emulated)
        if self._times_heads:
            self._extend(0, [self.capabilities.vocab_size // 2], self._rows(0))
            self._shortlisted = sizes_to_shortlist(self._heads, self.capabilities.vocab_size)
            self.release(0)

    def forward(self, spans: Sequence[ForwardSpan]) -> Logits:
        self._prepare(spans)
        logits = self._rows(sum(span.wanted for span in spans))
        if self._is_one_step(spans):
            self._heads.plain(self._step(spans), logits)
            return logits
        row = 0
        for span in spans:
            self._extend(span.slot, span.tokens, logits[row : row + span.wanted])
            row += span.wanted
        return logits

    def step(self, spans: Sequence[ForwardSpan], asks: Sequence[Ask | None]) -> Logits | Shortlists:
        rows, listed = sum(span.wanted for span in spans), self._heads.listed
        size = next((size for size in self._heads.sizes if size >= rows > 0), None)
        # Where most rows would be fetched anyway, the plain head is quicker.
        is_of_use = 2 * sum(1 for ask in asks if ask and ask.needed < listed) >= len(asks)
        if not (size in self._shortlisted and is_of_use and self._is_one_step(spans)):
            return self.forward(spans)
        self._prepare(spans)
        return self._heads.shortlists(self._step(spans), spans, asks)

    def copy(self, source: int, target: int, length: int) -> None:
        for slot in (source, target):
            if not 0 <= slot < self.capabilities.slots:
                raise ValueError(f"slot {slot} is not one of the {self.capabilities.slots} slots")
        if not 0 <= length <= len(self._tokens[source]):
            raise ValueError(f"slot {source} holds {len(self._tokens[source])} tokens, not {length}")
        if source == target:
            self._keep(target, length)
            return
        self.release(target)
        self._adapters[target] = self._adapters[source]
        tokens = self._tokens[source][:length]
        if source in self._spoiled:
            self._extend(target, tokens, self._rows(0))
        else:
            self._calls.copy(source, target, length)
            self._tokens[target] = tokens

    def release(self, slot: int) -> None:
        self._keep(slot, 0)

    def _is_one_step(self, spans: Sequence[ForwardSpan]) -> bool:
        widest = self.capabilities.max_drafts + 1
        return bool(spans) and all(span.is_step and len(span.tokens) <= widest for span in spans)

    def _prepare(self, spans: Sequence[ForwardSpan]) -> None:
        """Check the spans, and cut their slots back to where they start."""
        check_spans(spans, self.capabilities)
        for slot, start, tokens, wanted, _, adapter in spans:
            if not 0 <= adapter <= len(self.capabilities.adapters):
                raise ValueError(f"slot {slot} asks for adapter {adapter}, which is not loaded")
            if start > len(self._tokens[slot]):
                raise ValueError(f"slot {slot} holds {len(self._tokens[slot])} tokens, not {start}")
            if not 0 <= wanted <= len(tokens):
                raise ValueError(f"{wanted} rows of logits do not fit {len(tokens)} tokens")
            if not 0 <= min(tokens) <= max(tokens) < self.capabilities.vocab_size:
                raise ValueError(f"a token for slot {slot} is not in the vocabulary")
        for span in spans:
            self._adapters[span.slot] = span.adapter
            if not 0 < span.start == len(self._tokens[span.slot]):
                self._keep(span.slot, span.start)

    def _keep(self, slot: int, length: int) -> None:
        """Forget what a slot holds beyond `length` tokens."""
        tokens = self._tokens[slot]
        is_continued = 0 < length == len(tokens)
        del tokens[length:]
        if slot in self._spoiled and not is_continued:
            self._calls.clear(slot)
            self._spoiled.remove(slot)
            self._tokens[slot] = []
            self._extend(slot, tokens, self._rows(0))

    def _step(self, spans: Sequence[ForwardSpan]) -> list[int]:
        """One call for all slots. Returns the numbers of the hidden states whose logits are wanted."""
        width = max(len(span.tokens) for span in spans)
        end = max(span.start + len(span.tokens) for span in spans)
        shape = self._calls.fitting("decode" if width == 1 else "verify", width, end)
        rows = self._idle.copy()
        picks: list[int] = []
        for span in spans:
            rows[span.slot] = span
            last = span.slot * shape.width + len(span.tokens)
            picks += range(last - span.wanted, last)
        self._write(shape, rows)
        return picks

    def _extend(self, slot: int, tokens: Sequence[int], logits: Logits) -> None:
        """Add tokens to a slot a chunk at a time, and fill `logits` for the last of them."""
        unwanted = len(tokens) - len(logits)
        for at in range(0, len(tokens), self._calls.chunk):
            piece, start = tokens[at : at + self._calls.chunk], len(self._tokens[slot])
            shape = self._calls.fitting("append" if start else "prompt", len(piece), start + len(piece))
            self._write(shape, [ForwardSpan(slot, start, piece)])
            first = max(at, unwanted)
            self._heads.plain(range(first - at, len(piece)), logits[first - unwanted :])

    def _write(self, shape: Shape, rows: Sequence[ForwardSpan]) -> None:
        try:
            not_finite = self._calls.trunk(shape, rows, self._adapters)
        except Exception:  # the runtime may report a NaN as a failure, after it has written the cache
            self._spoiled.update(row.slot for row in rows)
            raise
        self._spoiled.update(not_finite)
        for row in rows:
            self._tokens[row.slot] += row.tokens

    def _rows(self, count: int) -> Logits:
        return np.empty((count, self.capabilities.vocab_size), np.float32)
