"""Reaches every graph of the native engine, from the list of those that it has loaded."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shard.backends.base import ForwardSpan, Rows
from shard.backends.differences import error_beyond_storage, relative_error
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.shapes import OF_THE_SHORTLIST, Shape
from shard.backends.neuron.native.shortlist_check import shortlist_errors
from shard.verify.probe import ADAPTED_TOKENS, Probe

_FEW_TOKENS = 4
_STATES = 7  # different rows for a head; no usual size is a multiple of it


class NativeTour:
    """Small graphs come first, so that each call depends on few graphs that have not been seen to work.

    Each trunk is tried at its last positions, or at the last that the first slot's text reaches.
    """

    def __init__(self, probe: Probe, backend: NativeBackend, with_shortlist: bool) -> None:
        self.journal = probe
        self._probe, self._backend, self._calls = probe, backend, backend.calls
        shapes = [s for s in self._calls.device.shapes if with_shortlist or s.kind not in OF_THE_SHORTLIST]
        self._shapes: list[Shape] = sorted(shapes, key=lambda shape: (shape.extent, shape.width, shape.rows))
        self.graphs = [shape.name for shape in self._shapes]
        self._text = probe.texts[0]
        self._first_piece = min(self._calls.chunk, probe.capabilities.max_prompt_tokens, len(self._text))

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
            for shape in self._of_kind("prompt"):
                probe.lengths[0] = 0
                self._write([0], min(shape.width, self._first_piece), shape=shape)
            for shape in self._of_kind("append", "decode", "verify"):
                self._reach(shape)
            if self._of_kind("copy"):
                self._copy()
            self._clear()
            probe.decode(probe.slots)  # the others have been idle, and must have kept their tokens
            self._adapters()
        finally:
            del device.run

    def _of_kind(self, *kinds: str) -> list[Shape]:
        return [shape for shape in self._shapes if shape.kind in kinds]

    def _heads(self) -> None:
        """Every row of each size, against a few that the reference has judged."""
        probe, heads, count = self._probe, self._calls.heads, min(_STATES, self._calls.chunk)
        count = min(count, len(self._text) - 1)
        if drafts := probe.capabilities.max_drafts:
            self._write(probe.slots, drafts + 1, drafts + 1, is_step=True)
        self._hold(0 if count <= self._first_piece else 1)
        usual = self._write([0], count, count)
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
            error = max(shortlist_errors(heads, self._calls.layout, shape.rows, count))
            probe.note(f"the shortlists of {shape.rows} rows").own_error = error

    def _reach(self, shape: Shape) -> None:
        probe = self._probe
        last = shape.extent if shape.extent == probe.capabilities.slot_length else shape.extent - 1
        end = min(last, len(self._text))
        if shape.kind == "append":
            # A short piece depends far more on the cache than a whole one does.
            for count in sorted({min(tokens, shape.width, end - 1) for tokens in (shape.width, _FEW_TOKENS)}):
                self._hold(end - count)
                self._write([0], count, shape=shape)
            return
        count = min(shape.width, probe.capabilities.max_drafts + 1, end - 1)
        self._hold(end - count)
        beside = [slot for slot in probe.slots[1:][-1:] if probe.lengths[slot] + count <= end]
        self._write([0, *beside], count, count, is_step=True, shape=shape)

    def _hold(self, length: int) -> None:
        """Make slot 0 hold so many tokens of its text."""
        lengths = self._probe.lengths
        lengths[0] = min(lengths[0], length)
        while lengths[0] < length:
            self._write([0], min(length - lengths[0], self._calls.chunk if lengths[0] else self._first_piece))

    def _copy(self) -> None:
        """As many tokens as leave room to go on, from the first slot to the last."""
        probe = self._probe
        target, length = probe.slots[-1], len(self._text) - 1
        self._hold(length)
        if target:
            self._backend.copy(0, target, length)
        else:  # a single slot never needs the graph, but can show that it keeps what it copies
            self._calls.copy(0, 0, length)
        probe.texts[target], probe.lengths[target] = self._text, length
        self._write([target], 1, is_step=True, after=f"a copy of {length} tokens, and ")

    def _clear(self) -> None:
        """Whatever a slot held, a token must see the same zeros after a clear. Only a NaN would cause one."""
        probe, text = self._probe, self._text
        count = min(_FEW_TOKENS, len(text) // 2, self._first_piece)

        def after_clearing(tokens: Sequence[int]) -> Rows:
            self._backend.forward([ForwardSpan(0, 0, tokens, 0)])
            self._calls.clear(0, count)
            return self._backend.forward([ForwardSpan(0, count, text[:1], is_step=True)])[0]

        error = relative_error(after_clearing(text[:count]), after_clearing(text[-count:]))
        probe.note("clearing a slot").own_error = error
        probe.prefill(0, count)

    def _adapters(self) -> None:
        """Each adapter in every kind of trunk, in steps that mix it with the others and with the base."""
        probe, names, text = self._probe, self._probe.capabilities.adapters, self._text[:ADAPTED_TOKENS]
        slots, count = probe.slots[: len(names) + 1], max(1, min(len(text) // 3, self._first_piece))
        for first in range(0, len(names), len(slots)):
            for slot in slots:
                probe.adapters[slot], probe.lengths[slot] = (first + slot + 1) % (len(names) + 1), 0
                probe.texts[slot] = text
                for _ in ("prompt", "append"):
                    self._write([slot], count, after=f"choosing adapter {probe.adapters[slot]}, and ")
            for width in sorted({1, min(probe.capabilities.max_drafts + 1, 2)}):
                self._write(slots, width, width, is_step=True, after="mixing adapters, and ")

    def _write(
        self,
        slots: Iterable[int],
        count: int,
        wanted: int = 1,
        is_step: bool = False,
        after: str = "",
        shape: Shape | None = None,
    ) -> Sequence[Rows]:
        """With a `shape`, through that trunk although a smaller one may fit."""
        if not (spans := self._probe.spans(slots, count)):
            return ()
        what = f"a step of {len(spans)} slots" if is_step else f"a piece of {count} tokens"
        action = f"{after}{what} up to position {max(span.start for span in spans) + count - 1}"
        whole = [ForwardSpan(*span, wanted, is_step, self._probe.adapters[span.slot]) for span in spans]
        self._calls.forced = shape
        try:
            logits = self._backend.forward(whole)
        finally:
            self._calls.forced = None
        self._probe.observe(action, spans, logits, wanted)
        return list(logits)
