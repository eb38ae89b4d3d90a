"""Slots on the native graphs."""

from collections.abc import Sequence

import numpy as np

from shard.backends.base import Capabilities, ForwardSpan, Logits, MethodsOverForward, Span, check_spans
from shard.backends.neuron.native.calls import Calls
from shard.backends.neuron.native.shapes import Shape


class NativeBackend(MethodsOverForward):
    """A ForwardBackend.

    Attention multiplies the values that a token cannot see by zero, and zero times NaN is NaN. So a NaN
    spoils the earlier tokens of its call too, and whatever the slot is given later. Such a slot is cleared
    when it is next cut short, and the tokens that it keeps are computed again.
    """

    def __init__(self, calls: Calls, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self._calls = calls
        self._tokens: list[list[int]] = [[] for _ in range(capabilities.slots)]
        self._spoiled: set[int] = set()

    def warmup(self) -> None:
        for slot in range(self.capabilities.slots):
            self.release(slot)
        # The emulator has no first-call costs, and long graphs take it many seconds.
        self._calls.run_each_graph(only_smallest=self.capabilities.device == "neuron-emulated")

    def forward(self, spans: Sequence[ForwardSpan]) -> Logits:
        self._check(spans)
        for span in spans:
            self._keep(span.slot, span.start)
        logits = self._rows(sum(span.wanted for span in spans))
        widest = self.capabilities.max_drafts + 1
        if spans and all(span.is_step and len(span.tokens) <= widest for span in spans):
            self._step(spans, logits)
            return logits
        row = 0
        for span in spans:
            self._extend(span.slot, span.tokens, logits[row : row + span.wanted])
            row += span.wanted
        return logits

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
        tokens = self._tokens[source][:length]
        if source in self._spoiled:
            self._extend(target, tokens, self._rows(0))
        else:
            self._calls.copy(source, target, length)
            self._tokens[target] = tokens

    def release(self, slot: int) -> None:
        self._keep(slot, 0)

    def _check(self, spans: Sequence[ForwardSpan]) -> None:
        check_spans(spans, self.capabilities)
        for slot, start, tokens, wanted, *_ in spans:
            if start > len(self._tokens[slot]):
                raise ValueError(f"slot {slot} holds {len(self._tokens[slot])} tokens, not {start}")
            if not 0 <= wanted <= len(tokens):
                raise ValueError(f"{wanted} rows of logits do not fit {len(tokens)} tokens")
            if not 0 <= min(tokens) <= max(tokens) < self.capabilities.vocab_size:
                raise ValueError(f"a token for slot {slot} is not in the vocabulary")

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

    def _step(self, spans: Sequence[ForwardSpan], logits: Logits) -> None:
        """One call for all slots."""
        width = max(len(span.tokens) for span in spans)
        end = max(span.start + len(span.tokens) for span in spans)
        shape = self._calls.fitting("decode" if width == 1 else "verify", width, end)
        rows = [Span(slot, 0, ()) for slot in range(self.capabilities.slots)]
        picks: list[int] = []
        for slot, start, tokens, wanted, *_ in spans:
            rows[slot] = Span(slot, start, tokens)
            last = slot * shape.width + len(tokens)
            picks += range(last - wanted, last)
        self._write(shape, rows)
        self._calls.head(picks, logits)

    def _extend(self, slot: int, tokens: Sequence[int], logits: Logits) -> None:
        """Add tokens to a slot a chunk at a time, and fill `logits` for the last of them."""
        unwanted = len(tokens) - len(logits)
        for at in range(0, len(tokens), self._calls.chunk):
            piece, start = tokens[at : at + self._calls.chunk], len(self._tokens[slot])
            shape = self._calls.fitting("append" if start else "prompt", len(piece), start + len(piece))
            self._write(shape, [Span(slot, start, piece)])
            first = max(at, unwanted)
            self._calls.head(range(first - at, len(piece)), logits[first - unwanted :])

    def _write(self, shape: Shape, rows: Sequence[Span]) -> None:
        try:
            are_finite = self._calls.trunk(shape, rows)
        except Exception:  # the runtime may report a NaN as a failure, after it has written the cache
            self._spoiled.update(row.slot for row in rows)
            raise
        for row, is_finite in zip(rows, are_finite, strict=True):
            self._tokens[row.slot] += row.tokens
            if not is_finite:
                self._spoiled.add(row.slot)

    def _rows(self, count: int) -> Logits:
        return np.empty((count, self.capabilities.vocab_size), np.float32)
