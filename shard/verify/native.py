"""Reaches every graph of the native engine, from the list of those that it has loaded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shard.backends.base import ForwardSpan, Rows
from shard.backends.differences import error_beyond_storage, relative_error
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.calls import Call
from shard.backends.neuron.native.shapes import OF_THE_SHORTLIST, Shape, longest_history
from shard.backends.neuron.native.shortlist_check import shortlist_errors
from shard.verify.probe import ADAPTED_TOKENS, SHORT_PROMPT, Probe

_FEW_TOKENS = 4
_STATES = 7  # different rows for a head; no usual size is a multiple of it


class NativeTour:
    """Small graphs come first, so that each call depends on few graphs that have not been seen to work.

    Each trunk is tried with its lists as full as the first slot's text can make them.
    """

    def __init__(self, probe: Probe, backend: NativeBackend, with_shortlist: bool) -> None:
        self.journal = probe
        self._probe, self._calls, self._layout = probe, backend.calls, backend.calls.layout
        shapes = [s for s in self._calls.device.shapes if with_shortlist or s.kind not in OF_THE_SHORTLIST]
        self._shapes: list[Shape] = sorted(shapes, key=lambda shape: (shape.width, shape.extent, shape.rows))
        self.graphs = [shape.name for shape in self._shapes]
        self._text, self._depth = probe.texts[0], probe.capabilities.max_drafts + 1

    def run(self, warm_up: bool = False) -> None:
        probe = self._probe
        device: Any = self._calls.device
        run = device.run

        def timed(shape: Shape, *arguments: Any, **options: Any) -> Any:
            with probe.timing(shape.name):
                return run(shape, *arguments, **options)

        device.run = timed
        try:
            if warm_up:
                probe.warm_up()
            probe.fill_every_slot()
            self._heads()
            for shape in self._of_kind("trunk"):
                self._reach(shape)
            probe.decode(slot for slot in probe.slots[1:] if probe.lengths[slot])  # most have been idle
            self._share()
            self._clear()
            self._adapters()
        finally:
            del device.run

    def _of_kind(self, kind: str) -> list[Shape]:
        return [shape for shape in self._shapes if shape.kind == kind]

    def _heads(self) -> None:
        """Every row of each size, against a few that the reference has judged."""
        probe, heads, count = self._probe, self._calls.heads, min(_STATES, len(self._text))
        if self._depth > 1:
            self._write("a step with drafts", probe.spans(probe.slots, self._depth, self._depth, True))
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

    def _reach(self, shape: Shape) -> None:
        """Pieces that read the shared list, and a step that reads the flat one, beside others' steps."""
        probe, end = self._probe, len(self._text)
        if shape.width < longest_history(self._layout):
            end = min(end, shape.width * self._layout.pool.block_size)
        self._make_room(end)
        # A short piece depends far more on the cache than a whole one does.
        for wanted, is_step in (
            (shape.rows - 1, False),
            (self._depth + _FEW_TOKENS, False),
            (self._depth, True),
        ):
            count = max(min(wanted, shape.rows, end - 1), 1)
            self._hold(end - count)
            others = [slot for slot in (*probe.slots[1:2], *probe.slots[2:][-1:]) if probe.lengths[slot]]
            for slot in others:
                probe.lengths[slot] = min(probe.lengths[slot], SHORT_PROMPT)
            own = probe.spans([0], count, count if is_step else 1, is_step)
            spans = self._fitting(shape, [*own, *probe.spans(others, 1, 1, True)])
            what = "a step" if is_step else f"a piece of {count} tokens"
            self._write(
                f"{what} up to position {end - 1}, beside {len(spans) - 1} others", spans[::-1], shape
            )

    def _share(self) -> None:
        """As many requests as each trunk takes go on from the blocks of the first."""
        probe, size = self._probe, self._layout.pool.block_size
        length = (len(self._text) - 1) // size * size
        for slot in probe.slots[1:]:
            probe.release(slot)
        self._hold(length)
        spare = (self._probe.backend.pool.tokens - length) // size
        slots = probe.slots[:spare] if length else ()
        for slot in slots[1:]:
            probe.texts[slot] = self._text
            probe.backend.share(0, slot, length)
        for shape in self._of_kind("trunk") if slots else ():
            probe.lengths[: len(slots)] = [length] * len(slots)
            spans = self._fitting(shape, probe.spans(slots[: shape.rows], 1, 1, True))
            self._write(f"a step of {len(spans)} requests that share {length} tokens", spans, shape, few=True)
        for slot in probe.slots:
            probe.release(slot)

    def _fitting(self, shape: Shape, spans: list[ForwardSpan]) -> list[ForwardSpan]:
        """As many of the first as the trunk takes."""
        placed = self._probe.backend.placed(spans)
        while placed and not self._calls.fits(shape, Call(self._layout, placed, [0] * len(placed))):
            placed.pop()
        return spans[: len(placed)]

    def _make_room(self, length: int) -> None:
        for slot in reversed(self._probe.slots[1:]):
            if not self._probe.backend.has_room(0, length):
                self._probe.release(slot)

    def _hold(self, length: int) -> None:
        """Make slot 0 hold so many tokens of its text."""
        probe = self._probe
        probe.lengths[0] = min(probe.lengths[0], length)
        while count := min(length - probe.lengths[0], self._calls.widest):
            action = f"a piece of {count} tokens up to position {probe.lengths[0] + count - 1}"
            self._write(action, probe.spans([0], count))

    def _clear(self) -> None:
        """Whatever a block held, a token must see the same zeros after a clear. Only a NaN causes one."""
        backend, text = self._probe.backend, self._text
        count = min(_FEW_TOKENS, len(text) // 2)

        def after_clearing(tokens: Sequence[int]) -> Rows:
            (span,) = backend.placed([ForwardSpan(0, 0, tokens, 0)])
            backend.backend.forward([span])
            self._calls.clear(span)
            return backend.forward([ForwardSpan(0, count, text[:1], is_step=True)])[0]

        error = relative_error(after_clearing(text[:count]), after_clearing(text[-count:]))
        self._probe.note("clearing a block").own_error = error
        self._probe.prefill(0, count)

    def _adapters(self) -> None:
        """Each adapter in pieces, and in steps that mix it with the others and with the base."""
        probe, names, text = self._probe, self._probe.capabilities.adapters, self._text[:ADAPTED_TOKENS]
        slots, count = probe.slots[: len(names) + 1], max(1, len(text) // 3)
        for first in range(0, len(names), len(slots)):
            for slot in slots:
                probe.adapters[slot], probe.lengths[slot] = (first + slot + 1) % (len(names) + 1), 0
                probe.texts[slot] = text
                for _ in range(2):
                    self._write(f"a piece under adapter {probe.adapters[slot]}", probe.spans([slot], count))
            for width in sorted({1, min(self._depth, 2)}):
                self._write("a step that mixes adapters", probe.spans(slots, width, width, True))

    def _write(
        self, action: str, spans: Sequence[ForwardSpan], shape: Shape | None = None, few: bool = False
    ) -> Sequence[Rows]:
        """With a `shape`, through that trunk although a cheaper one may fit.

        If `few`, only the first and the last are held to the reference, and the others to the first.
        """
        if not spans:
            return ()
        self._calls.forced = shape
        try:
            given = self._probe.backend.forward(spans)
        finally:
            self._calls.forced = None
        logits = [given[row] for row in range(len(given))]
        if few and len(spans) > 2:
            self._probe.observe(action, [spans[0], spans[-1]], [logits[0], logits[-1]])
            dtype = self._probe.capabilities.dtype
            self._probe.observations[-1].own_error = max(
                error_beyond_storage(row, logits[0], dtype) for row in logits
            )
        else:
            self._probe.observe(action, spans, logits)
        return logits
