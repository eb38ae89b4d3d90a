"""Reaches every graph of the native engine, from the list of those that it has loaded."""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from shard.backends.base import ForwardSpan, Logits, Rows
from shard.backends.differences import error_beyond_storage, relative_error
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.calls import Call
from shard.backends.neuron.native.listing import spread
from shard.backends.neuron.native.shapes import OF_THE_SHORTLIST, Shape, list_lengths, long_lanes
from shard.backends.neuron.native.shortlist_check import shortlist_errors
from shard.backends.pool import FORWARD_TOKENS, NO_STATE
from shard.verify.probe import ADAPTED_TOKENS, SHORT_TEXT, Probe

_FEW_TOKENS = 4
_STATES = 7  # different rows for a head; no usual size is a multiple of it
_SPANS_KEPT = 6  # of one call, which bounds the memory


class _Visit(NamedTuple):
    """A span of the first text, alone in a trunk."""

    start: int
    tokens: int
    is_step: bool
    shape: Shape


class NativeTour:
    """Each trunk takes as many requests as it can, then the longest history, and then a common prefix.

    Small graphs come first, so that each call depends on few graphs that have not been seen to work.
    """

    def __init__(self, probe: Probe, backend: NativeBackend, with_shortlist: bool) -> None:
        self.journal = probe
        self._probe, self._calls, self._layout = probe, backend.calls, backend.calls.layout
        shapes = [s for s in self._calls.device.shapes if with_shortlist or s.kind not in OF_THE_SHORTLIST]
        self._shapes: list[Shape] = sorted(shapes)
        self.graphs = [shape.name for shape in self._shapes]
        self._text, self._trunks = probe.texts[0], self._of_kind("trunk")
        self._spreads = False

    def run(self, warm_up: bool = False) -> None:
        probe = self._probe
        device: Any = self._calls.device
        run = device.run

        def watched(shape: Shape, feeds: Any, *arguments: Any, **options: Any) -> Any:
            for group in self._layout.groups if self._spreads and shape.kind == "trunk" else ():
                feeds = feeds | spread(feeds, group, *list_lengths(self._layout, shape, group))
            with probe.timing(shape.name):
                outputs = run(shape, feeds, *arguments, **options)
            # The back end would try again in smaller calls, and their logits may be right.
            if shape.kind == "trunk" and not outputs[0].isfinite().all():
                probe.note("a call with sound tokens").own_error = math.inf
            return outputs

        visits = sorted({*self._visits()})
        stages = [probe.warm_up] if warm_up else []
        stages += [probe.fill_every_slot, self._heads, self._clear, self._crowd, partial(self._reach, visits)]
        stages += [self._share, self._lanes, self._adapters]
        probe.expect_stages(len(stages) + len(visits))  # the visits take most of the time
        device.run = watched
        try:
            for stage in stages:
                stage()
                probe.end_stage()
        finally:
            del device.run

    def _of_kind(self, kind: str) -> list[Shape]:
        return [shape for shape in self._shapes if shape.kind == kind]

    def _heads(self) -> None:
        """Every row of each size, against a few that the reference has judged."""
        probe, heads, count = self._probe, self._calls.heads, min(_STATES, len(self._text))
        self._hold(0)
        usual = self._write(f"a prompt of {count} tokens", probe.spans([0], count, count))
        dtype = probe.capabilities.dtype
        for shape in self._of_kind("head"):
            picks = [row % count for row in range(shape.rows)]
            given = np.empty((shape.rows, probe.capabilities.vocab_size), np.float32)
            heads.plain(picks, given)
            error = max(
                error_beyond_storage(given[row], usual[pick], dtype) for row, pick in enumerate(picks)
            )
            probe.note(f"the logits of {shape.rows} rows").own_error = error
        # Warm-up may have chosen the plain head, and may choose otherwise at the next start.
        for shape in self._of_kind("shortlist"):
            error = max(shortlist_errors(heads, self._layout, shape.rows, count))
            probe.note(f"the shortlists of {shape.rows} rows").own_error = error

    def _clear(self) -> None:
        """Whatever a block held, a token must see the same zeros after a clear. Only a NaN causes one."""
        backend, text = self._probe.backend, self._text
        count = min(_FEW_TOKENS, len(text) // 2)

        def after_clearing(tokens: Sequence[int]) -> Rows:
            (span,) = backend.placed([ForwardSpan(0, 0, tokens, 0)])
            backend.backend.forward([span])
            self._calls.clear(span)
            (step,) = backend.placed([ForwardSpan(0, count, text[:1], is_step=True)])
            return backend.backend.forward([step._replace(states=(NO_STATE, step.states[1]))])[0]

        error = relative_error(after_clearing(text[:count]), after_clearing(text[-count:]))
        self._probe.note("clearing a block").own_error = error
        self._probe.release([0])

    def _crowd(self) -> None:
        """A piece behind the others' steps, and then a step with drafts, which reads what both wrote."""
        probe, others, depth = self._probe, self._probe.slots[1:], self._layout.depth
        usual, room = probe.lengths[1:], min(len(self._text), SHORT_TEXT)
        start = min(_FEW_TOKENS, room // 4)
        for shape in self._trunks:
            self._hold(start)
            probe.lengths[1:] = usual
            # Only a span that is longer than a step has to use the shared list.
            piece = probe.spans([0], min(depth + _FEW_TOKENS, self._longest(shape), room - start - 1))
            # Another trunk has written the same keys there, which would hide a write that goes nowhere.
            self._calls.clear(*probe.backend.placed(piece))
            probe.note("clearing a piece's blocks")  # so that it is no suspect of the next call
            spans = [*piece, *probe.spans(others, 1, 1, True)]
            self._force(shape, "a piece", self._mislead(spans))
            widths = {slot: min(depth, shape.rows, room - probe.lengths[slot]) for slot in probe.slots}
            steps = [span for slot, n in widths.items() if n for span in probe.spans([slot], n, n, True)]
            self._force(shape, "a step", steps)
        probe.lengths[1:] = usual
        probe.decode(others)  # so that their windows are kept from here on

    def _reach(self, visits: list[_Visit]) -> None:
        """One pass over the first text, as a window's blocks go. The idle slots must lose nothing."""
        probe = self._probe
        room = probe.backend.slots_for(min(SHORT_TEXT, probe.capabilities.slot_length), len(self._text))
        idle = probe.slots[1:][: len(room)]
        probe.release(probe.slots[1 + len(idle) :])
        for start, count, is_step, shape in visits:
            self._hold(start)
            self._spreads = True
            spans = probe.spans([0], count, count if is_step else 1, is_step)
            self._force(shape, "a step" if is_step else f"a piece of {count} tokens", spans)
            self._spreads = False
            probe.end_stage()
        probe.decode(idle)

    def _visits(self) -> Iterator[_Visit]:
        """They fill the lists, if the text is long enough. What a flat one cannot take goes in the shared."""
        size, depth, length = self._layout.pool.block_size, self._layout.depth, len(self._text)
        for shape in self._trunks:
            # A short piece depends far more on the cache than a whole one does.
            for tokens, is_step in (
                (min(shape.rows, FORWARD_TOKENS), False),
                (depth + _FEW_TOKENS, False),
                (depth, True),
            ):
                count, blocks = (
                    min(tokens, self._longest(shape), length - 1),
                    shape.width + is_step * shape.extent,
                )
                yield _Visit(min(blocks * size, length - count), count, is_step, shape)

    def _share(self) -> None:
        """Requests go on from a block of the first, and each has a few tokens in a block of its own."""
        probe, size = self._probe, self._layout.pool.block_size
        probe.release(probe.slots)
        own = min(_FEW_TOKENS, len(self._text) - size)
        slots = probe.slots[: len(probe.backend.slots_for(own, size)) if own > 0 else 0]
        if len(slots) < 2:
            return
        self._hold(size)
        for slot in slots[1:]:
            probe.texts[slot], probe.lengths[slot] = self._text, probe.backend.share(0, slot, size)
        pieces = [span for slot in slots if slot % own for span in probe.spans([slot], slot % own)]
        self._write("pieces after a common prefix", pieces)
        usual = probe.lengths.copy()
        for shape in self._trunks:
            probe.lengths[:] = usual
            self._force(shape, "a step after a common prefix", probe.spans(slots, 1, 1, True))

    def _lanes(self) -> None:
        """Pieces of several requests fill a recurrence's lanes to the last, and a step reads their states."""
        probe, piece = self._probe, self._layout.depth + 1
        others = probe.slots[1:][
            : len(probe.backend.slots_for(piece + 1, min(self._calls.widest, len(self._text))))
        ]
        for shape in self._trunks if self._layout.has_recurrence else ():
            lanes, width = long_lanes(self._layout, shape)
            for count in range(1, min(len(others) + 1, lanes)):
                first = max((lanes - count - 1) * width + 1, piece)
                if first + count * piece <= shape.rows and first < len(self._text):
                    probe.release(probe.slots)
                    spans = [*probe.spans([0], first), *probe.spans(others[:count], piece)]
                    self._force(shape, "a piece in every lane", self._mislead(spans))
                    probe.decode([0, *others[:count]])
                    break

    def _adapters(self) -> None:
        """Each adapter in pieces, and in every trunk beside the others and the base."""
        probe, names, text = self._probe, self._probe.capabilities.adapters, self._text[:ADAPTED_TOKENS]
        slots, count = probe.slots[: len(names) + 1], len(text) // 2
        probe.release(probe.slots)
        for first in range(0, len(names), len(slots)):
            for slot in slots:
                probe.adapters[slot], probe.lengths[slot] = (first + slot + 1) % (len(names) + 1), 0
                probe.texts[slot] = text
                self._write(f"a piece under adapter {probe.adapters[slot]}", probe.spans([slot], count))
            for shape in self._trunks:
                probe.lengths[: len(slots)] = [count] * len(slots)
                self._force(shape, "a step under an adapter", probe.spans(slots, 1, 1, True))

    def _longest(self, shape: Shape) -> int:
        """The tokens of one span that a trunk takes."""
        has_room = not self._layout.has_recurrence or long_lanes(self._layout, shape)[0]
        return shape.rows if has_room else min(shape.rows, self._layout.depth)

    def _mislead(self, spans: list[ForwardSpan]) -> list[ForwardSpan]:
        """Leaves other tokens in the states that they will write, where the right ones would hide a fault."""
        probe, size = self._probe, self._probe.capabilities.vocab_size
        others = [span._replace(tokens=[(old + 1) % size for old in span.tokens]) for span in spans]
        # Apart, so that steps take another trunk than the one for them and a piece.
        for _, alike in groupby(others if self._layout.pool.states else (), lambda span: span.is_step):
            probe.backend.forward(list(alike))
            probe.note("writing other states")
        return spans

    def _hold(self, length: int) -> None:
        """Make slot 0 hold so many tokens of its text."""
        probe = self._probe
        probe.lengths[0] = min(probe.lengths[0], length)
        while count := min(length - probe.lengths[0], self._calls.widest, FORWARD_TOKENS):
            action = f"a piece of {count} tokens up to position {probe.lengths[0] + count - 1}"
            self._write(action, probe.spans([0], count))

    def _force(self, shape: Shape, what: str, spans: Sequence[ForwardSpan]) -> None:
        """Through this trunk, as many of the first spans as it takes. The first goes in its last rows."""
        placed = self._probe.backend.placed(spans)

        def is_too_many(count: int) -> bool:
            return not self._calls.fits(shape, Call(self._layout, placed[:count]))

        count = bisect(range(1, len(spans) + 1), False, key=is_too_many)
        action = f"{what} from position {spans[0].start}" + f", beside {count - 1} other(s)" * (count > 1)
        self._calls.forced = shape
        try:
            self._write(action, spans[:count][::-1])
        finally:
            self._calls.forced = None

    def _write(self, action: str, spans: Sequence[ForwardSpan]) -> Logits:
        if not spans:
            return ()
        logits = self._probe.backend.forward(spans)
        self._probe.observe(action, spans, logits, _SPANS_KEPT)
        return logits
