"""Slots on the native graphs."""

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np

from shard.backends.base import Capabilities, ForwardSpan, Rows
from shard.backends.guard import Guard
from shard.backends.neuron.native.calls import Calls
from shard.backends.neuron.native.shortlist_check import is_shortlist_right, quicker_sizes
from shard.backends.shortlists import Ask, Shortlists

Head = Literal["plain", "shortlist"]
Picks = Sequence[int | None]  # the numbers of hidden states, and None for a row whose logits are NaN

_STATES_CHECKED = 13  # different rows for the shortlist's check; no size of head is a multiple of it


class NativeBackend:
    """A ForwardBackend and a ShortlistBackend, which is Spoiling.

    On a NeuronCore a NaN reaches the other rows of its call, and from the cache those of later calls. So a
    call that meets one is undone, and made again without the tokens that cause it. Those never enter the
    cache. They get logits of NaN, as does whatever follows them in their slot.
    """

    def __init__(self, calls: Calls, capabilities: Capabilities, head: Head | None = None) -> None:
        """Without a `head` for all steps, warm-up chooses one for each size."""
        self.capabilities = capabilities
        self.calls, self._heads = calls, calls.heads
        self._guard = Guard(capabilities)
        self._idle = [ForwardSpan(slot, 0, ()) for slot in range(capabilities.slots)]
        self._broken_at: dict[int, int] = {}  # by slot: the first position that was given and not written
        self._head = head
        self._shortlisted = set() if head == "plain" else set(self._heads.sizes)

    @property
    def spoiled(self) -> Collection[int]:
        return self._broken_at.keys()

    def warmup(self) -> None:
        """Each graph has run once as it was loaded, so only the choice of head is left."""
        if self._head is None and self._heads.sizes:
            self._shortlisted = self._sizes_to_shortlist()
        for slot in range(self.capabilities.slots):
            self.release(slot)

    def forward(self, spans: Sequence[ForwardSpan]) -> Rows:
        self._guard.forward(spans)
        if self._is_one_step(spans):
            return self._plain(self._step(spans))
        logits = np.empty((sum(span.wanted for span in spans), self.capabilities.vocab_size), np.float32)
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
        self._guard.forward(spans)
        picks = self._step(spans)
        sound = [pick for pick in picks if pick is not None]
        lists = self._heads.shortlists(sound, spans, asks) if len(sound) == rows else None
        return lists or self._plain(picks)

    def copy(self, source: int, target: int, length: int) -> None:
        self._guard.copy(source, target, length)
        if source != target:
            self.calls.copy(source, target, length)
            self._broken_at.pop(target, None)
            if self._broken_at.get(source, length) < length:
                self._broken_at[target] = self._broken_at[source]

    def release(self, slot: int) -> None:
        self._guard.release(slot)
        self._broken_at.pop(slot, None)

    def _sizes_to_shortlist(self) -> set[int]:
        vocab_size, device = self.capabilities.vocab_size, self.capabilities.device
        count = min(_STATES_CHECKED, self.calls.chunk, self.capabilities.slot_length - 1)
        tokens = [(at + 1) * vocab_size // (2 * count + 1) for at in range(count + 1)]
        self.forward([ForwardSpan(0, 0, tokens[:1], 0)])  # a first piece may be limited to one token
        self.forward([ForwardSpan(0, 1, tokens[1:], 0)])
        # A simulated device's logits mean nothing, and neither does the emulator's speed.
        if not (device == "simulated" or is_shortlist_right(self._heads, self.calls.layout, count)):
            return set()
        return (
            set(self._heads.sizes) if device == "neuron-emulated" else quicker_sizes(self._heads, vocab_size)
        )

    def _is_one_step(self, spans: Sequence[ForwardSpan]) -> bool:
        widest = self.capabilities.max_drafts + 1
        return all(span.is_step and len(span.tokens) <= widest for span in spans)

    def _can_go_on(self, span: ForwardSpan) -> bool:
        """Whether its slot holds all that comes before it."""
        if self._broken_at.get(span.slot, span.start) < span.start:
            return False
        self._broken_at.pop(span.slot, None)
        return True

    def _plain(self, picks: Picks) -> Rows:
        logits = np.empty((len(picks), self.capabilities.vocab_size), np.float32)
        sound = [pick for pick in picks if pick is not None]
        self._heads.plain(sound, logits)
        if len(sound) < len(picks):
            is_sound = np.array([pick is not None for pick in picks])
            logits[is_sound], logits[~is_sound] = logits[: len(sound)].copy(), np.nan
        return logits

    def _step(self, spans: Sequence[ForwardSpan]) -> Picks:
        """One call for all slots, unless it meets a NaN."""
        written = list(filter(self._can_go_on, spans)) if self._broken_at else spans
        while written and not (width := self._write_step(written)):
            written = self._without_nan(written)
        picks: list[int | None] = []
        if written is spans:
            for span in spans:
                last = span.slot * width + len(span.tokens)
                picks += range(last - span.wanted, last)
            return picks
        counts = {span.slot: len(span.tokens) for span in written}
        for span in spans:
            given, count = len(span.tokens), counts.get(span.slot, 0)
            if count < given:
                self._broken_at.setdefault(span.slot, span.start + count)
            wanted = range(given - span.wanted, given)
            picks += [span.slot * width + at if at < count else None for at in wanted]
        return picks

    def _write_step(self, spans: Sequence[ForwardSpan]) -> int:
        """The width of the graph that took them, or 0 after a NaN."""
        width = max(len(span.tokens) for span in spans)
        end = max(span.start + len(span.tokens) for span in spans)
        shape = self.calls.fitting("decode" if width == 1 else "verify", width, end)
        rows = self._idle.copy()
        for span in spans:
            rows[span.slot] = span
        return shape.width if self.calls.trunk(shape, rows) else 0

    def _without_nan(self, spans: Sequence[ForwardSpan]) -> list[ForwardSpan]:
        """Fewer tokens than these, which have met one. A span loses its drafts first: they may be wrong."""
        if len(spans) == 1:
            shorter = (
                spans[0]._replace(tokens=spans[0].tokens[:end]) for end in range(len(spans[0].tokens))[:0:-1]
            )
            return next(([span] for span in shorter if self._write_step([span])), [])
        halves = spans[: len(spans) // 2], spans[len(spans) // 2 :]
        kept = [
            span for half in halves for span in (half if self._write_step(half) else self._without_nan(half))
        ]
        if kept == list(spans):  # no half shows it, so it is no request's
            raise RuntimeError("The device computed a NaN for a batch whose halves have none")
        return kept

    def _extend(self, span: ForwardSpan, logits: Rows) -> None:
        """Write a span a chunk at a time, and fill `logits` for the last of its tokens."""
        unwanted, chunk = len(span.tokens) - len(logits), self.calls.chunk
        for at in range(0, len(span.tokens), chunk):
            piece = span._replace(start=span.start + at, tokens=span.tokens[at : at + chunk])
            count, first = len(piece.tokens), max(at, unwanted)
            shape = self.calls.fitting("append" if piece.start else "prompt", count, piece.start + count)
            if self._can_go_on(piece) and self.calls.trunk(shape, [piece]):
                self._heads.plain(range(first - at, count), logits[first - unwanted :])
            else:
                self._broken_at.setdefault(span.slot, piece.start)
                logits[first - unwanted :] = np.nan
                return
