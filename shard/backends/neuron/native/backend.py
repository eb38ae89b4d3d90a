"""Forwards on the native graphs."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, cycle
from typing import Literal

import numpy as np
from loguru import logger

from shard.backends.base import Capabilities, ForwardSpan, Rows, Writes
from shard.backends.by_slot import BySlot
from shard.backends.guard import check_forward, check_tokens
from shard.backends.neuron.native.adapters import Bands
from shard.backends.neuron.native.calls import Calls, Plan
from shard.backends.neuron.native.shortlist_check import is_shortlist_right, quicker_sizes
from shard.backends.shortlists import Ask, Shortlists

Head = Literal["plain", "shortlist"]
_Part = tuple[ForwardSpan, int]  # some of a span's tokens, and the row of the first that is wanted

_STATES_CHECKED = 13  # different rows for the shortlist's check; no size of head is a multiple of it


class NativeBackend:
    """A ForwardBackend and a ShortlistBackend, which is Spoiling, Expecting and Adapting.

    A forward is one call of a trunk, or several if it fits none. They leave the wanted states for one head.

    On a NeuronCore a NaN reaches the other tokens of its call, and from the cache those of later calls. So a
    call that meets one is erased and made again by halves, down to the tokens that cause it. Those never
    enter the cache. They get logits of NaN, as does the rest of their span.
    """

    def __init__(
        self, calls: Calls, capabilities: Capabilities, head: Head | None = None, bands: Bands | None = None
    ) -> None:
        """Without a `head` for all steps, warm-up chooses one for each size."""
        self.capabilities = capabilities
        self.calls, self._heads = calls, calls.heads
        self._lost_from: dict[int, int] = {}  # by slot: the first position that the last forward left out
        self.spoiled: Collection[int] = ()
        self._head, self._bands = head, bands
        self._relays = cycle(calls.layout.relay_states)
        self._has_met_nan, self._unexplained = False, 0
        self._expected: tuple[list[tuple], Plan | None] = [], None
        self._shortlisted = set() if head == "plain" else set(self._heads.sizes)

    def warmup(self) -> None:
        """Each graph has run once as it was loaded, so only the choice of head is left."""
        if self._head is None and self._heads.sizes:
            self._shortlisted = self._sizes_to_shortlist()

    def forward(self, spans: Sequence[ForwardSpan]) -> Rows:
        return self._plain(spans, self._write_all(spans))

    def step(self, spans: Sequence[ForwardSpan], asks: Sequence[Ask | None]) -> Rows | Shortlists:
        rows, listed = self._write_all(spans), self._heads.listed
        size = next((size for size in self._heads.sizes if size >= rows > 0), None)
        # Where most rows would be fetched anyway, the plain head is quicker.
        uses = [
            bool(ask and ask.needed < listed) for span, ask in zip(spans, asks, strict=True) if span.wanted
        ]
        is_of_use = size in self._shortlisted and 2 * sum(uses) >= len(uses) and not self.spoiled
        lists = self._heads.shortlists(range(rows), spans, asks) if is_of_use else None
        return lists or self._plain(spans, rows)

    def expect(self, spans: Sequence[ForwardSpan]) -> None:
        spans = [span._replace(tables=tuple(map(list, span.tables))) for span in spans]
        self._expected = _without_tokens(spans), self.calls.plan(spans, self._checked_rows(spans)[:-1])

    def release(self, slot: int) -> None:
        """A slot's penalties are replaced when another request brings its own."""

    def read_adapter(self, place: int, folder: str) -> Writes:
        assert self._bands is not None
        return self._bands.read_adapter(place, folder)

    def vacate(self, place: int) -> Writes:
        """The graphs compute a band whatever it holds, and no token keeps that of an empty place."""
        return ()

    def _sizes_to_shortlist(self) -> set[int]:
        vocab_size, device = self.capabilities.vocab_size, self.capabilities.device
        count = min(_STATES_CHECKED, self.capabilities.slot_length)
        tokens = [(at + 1) * vocab_size // (2 * count + 1) for at in range(count)]
        self._write_all(BySlot(self).placed([ForwardSpan(0, 0, tokens, count)]))
        # A simulated device's logits mean nothing, and neither does the emulator's speed.
        if not (device == "simulated" or is_shortlist_right(self._heads, self.calls.layout, count)):
            return set()
        return (
            set(self._heads.sizes) if device == "neuron-emulated" else quicker_sizes(self._heads, vocab_size)
        )

    def _plain(self, spans: Sequence[ForwardSpan], rows: int) -> Rows:
        logits = np.empty((rows, self.capabilities.vocab_size), np.float32)
        if not self.spoiled:
            self._heads.plain(range(rows), logits)
            return logits
        ends = ((span, span.start + len(span.tokens)) for span in spans)
        is_sound = np.array(
            [
                at < self._lost_from.get(span.slot, end)
                for span, end in ends
                for at in range(end - span.wanted, end)
            ],
            bool,
        )
        self._heads.plain(sound := np.flatnonzero(is_sound).tolist(), logits)
        logits[is_sound], logits[~is_sound] = logits[: len(sound)].copy(), np.nan
        return logits

    def _checked_rows(self, spans: Sequence[ForwardSpan]) -> list[int]:
        """The state of each span's first wanted token, and then the number of all."""
        check_forward(spans, self.capabilities)
        rows = list(accumulate([span.wanted for span in spans], initial=0))
        if rows[-1] > self._heads.most_states:
            raise ValueError(f"{rows[-1]} rows are wanted, and a forward keeps {self._heads.most_states}")
        return rows

    def _write_all(self, spans: Sequence[ForwardSpan]) -> int:
        """Returns the number of wanted states."""
        self._lost_from, self._has_met_nan = {}, False
        self.spoiled = self._lost_from.keys()
        expected, plan = self._expected
        if plan and expected == _without_tokens(spans):
            check_tokens(spans, self.capabilities)
            if self.calls.trunk(plan, spans):
                return sum([span.wanted for span in spans])
        *rows, count = self._checked_rows(spans)
        for parts in _packed(list(zip(spans, rows, strict=True)), self.calls.widest, self._relays):
            self._write(parts)
        if self._has_met_nan and not self._lost_from:
            self._unexplained += 1
            if self._unexplained.bit_count() == 1:
                logger.warning(
                    f"{self._unexplained} forward(s) met a NaN that no request has alone, and were slowly "
                    "repeated in parts. If this goes on, run `neuron-shard verify`, or use a wider --dtype"
                )
        return count

    def _write(self, parts: Sequence[_Part]) -> None:
        if self._lost_from and not (parts := [part for part in parts if part[0].slot not in self._lost_from]):
            return
        spans, rows = zip(*parts, strict=True)
        plan = self.calls.plan(spans, rows)
        if plan and self.calls.trunk(plan, spans):
            return
        self._has_met_nan |= plan is not None
        if len(parts) > 1:
            count = len(parts) // 2 if plan else self.calls.most_fitting(spans)
            self._write(parts[:count])
            self._write(parts[count:])
        else:
            assert plan is not None
            self._write_alone(parts[0], plan)

    def _write_alone(self, part: _Part, plan: Plan) -> None:
        """After a NaN. In a step it may be a draft's, which may be wrong anyway, so the last is left out."""
        span, row = part
        self.calls.clear(span)  # what another request left in its blocks may overflow a hidden score
        while not self.calls.trunk(plan, [span]):
            if not span.is_step or span.wanted < 2:
                self._lost_from[span.slot] = span.start
                return
            span = span._replace(tokens=span.tokens[:-1], wanted=span.wanted - 1)
            self._lost_from[span.slot] = span.start + len(span.tokens)
            shorter = self.calls.plan([span], [row])
            assert shorter is not None
            plan = shorter


def _without_tokens(spans: Sequence[ForwardSpan]) -> list[tuple]:
    return [(span[:2], len(span.tokens), span[3:]) for span in spans]


def _packed(parts: Sequence[_Part], most: int, relays: Iterator[int]) -> Iterator[list[_Part]]:
    """In order, and with at most so many tokens each."""
    packed: list[_Part] = []
    room = most
    for part in parts:
        while len(part[0].tokens) > room:
            if room:
                head, part = _cut(part, room, next(relays))
                packed.append(head)
            yield packed
            packed, room = [], most
        packed.append(part)
        room -= len(part[0].tokens)
    yield packed


def _cut(part: _Part, count: int, relay: int) -> tuple[_Part, _Part]:
    (span, row), (source, target) = part, part[0].states
    later = min(span.wanted, len(span.tokens) - count)
    head = span._replace(tokens=span.tokens[:count], wanted=span.wanted - later, states=(source, relay))
    tail = span._replace(
        start=span.start + count, tokens=span.tokens[count:], wanted=later, states=(relay, target)
    )
    return (head, row), (tail, row + head.wanted)
