"""Reaches every graph of the native engine, from the list of those that it has loaded."""

from collections.abc import Iterable
from typing import Any

from shard.backends.base import SCORED_ROWS, ForwardSpan
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.shapes import Shape
from shard.verify.probe import Probe


class NativeTour:
    """Small graphs come first, so that each call depends on few graphs that have not been seen to work."""

    def __init__(self, probe: Probe, backend: NativeBackend) -> None:
        self._probe, self._backend, self._calls = probe, backend, backend._calls
        device: Any = self._calls._device
        self._shapes: list[Shape] = sorted(device.shapes, key=lambda shape: (shape.extent, shape.width))
        self.graphs = [shape.name for shape in device.shapes]
        run = device.run

        def timed(shape: Shape, *arguments: Any, **options: Any) -> Any:
            with probe.timing(shape.name):
                return run(shape, *arguments, **options)

        device.run = timed

    def run(self) -> None:
        probe = self._probe
        probe.fill_every_slot()
        self._heads()
        for shape in self._of_kind("prompt"):
            probe.prefill(0, shape.width)
        for shape in self._of_kind("append", "decode", "verify"):
            self._reach(shape)
        self._copy()
        self._clear()
        probe.decode(probe.slots)  # all the others have been idle, and must have kept their tokens

    def _of_kind(self, *kinds: str) -> list[Shape]:
        return [shape for shape in self._shapes if shape.kind in kinds]

    def _heads(self) -> None:
        """A head is chosen by the rows that a call wants."""
        probe = self._probe
        if drafts := probe.capabilities.max_drafts:
            self._write(probe.slots, drafts + 1, drafts + 1, is_step=True)
        most = min(SCORED_ROWS, self._calls.chunk, probe.capabilities.slot_length)
        for rows in sorted({min(shape.rows, most) for shape in self._of_kind("head")}):
            probe.lengths[0] = 0
            self._write([0], rows, rows)

    def _reach(self, shape: Shape) -> None:
        """Write the last positions that the graph takes."""
        probe = self._probe
        end = shape.extent if shape.extent == probe.capabilities.slot_length else shape.extent - 1
        count = min(shape.width, end - 1)
        self._hold(end - count)
        if shape.kind == "append":
            self._write([0], count)
        else:
            beside = [slot for slot in probe.slots[1:][-1:] if probe.lengths[slot] + count <= end]
            self._write([0, *beside], count, count, is_step=True)

    def _hold(self, length: int) -> None:
        """Make slot 0 hold so many tokens of its text."""
        lengths = self._probe.lengths
        lengths[0] = min(lengths[0], length)
        while lengths[0] < length:
            self._write([0], min(length - lengths[0], self._calls.chunk))

    def _copy(self) -> None:
        """As many tokens as leave room to go on, from the first slot to the last."""
        probe = self._probe
        target, length = probe.slots[-1], probe.capabilities.slot_length - 1
        self._hold(length)
        if target:
            self._backend.copy(0, target, length)
        else:  # a single slot never needs the graph, but can show that it keeps what it copies
            self._calls.copy(0, 0, length)
        probe.take_text(target, probe.texts[0], length)
        self._write([target], 1, is_step=True, after=f"a copy of {length} tokens, and ")

    def _clear(self) -> None:
        """Only a NaN makes the back end clear a slot, so this calls the graph itself and reads the zeros."""
        probe = self._probe
        held = min(probe.lengths[0], probe.capabilities.slot_length - 2)
        self._calls.clear(0)
        probe.take_text(0, probe.texts[0]._replace(cleared=held), held)
        self._write([0], 1, is_step=True, after="clearing a slot, and ")

    def _write(
        self, slots: Iterable[int], count: int, wanted: int = 1, is_step: bool = False, after: str = ""
    ) -> None:
        if spans := self._probe.spans(slots, count):
            what = f"a step of {len(spans)} slots" if is_step else f"a piece of {count} tokens"
            action = f"{after}{what} up to position {max(span.start for span in spans) + count - 1}"
            whole = [ForwardSpan(*span, wanted, is_step) for span in spans]
            self._probe.observe(action, spans, lambda: self._backend.forward(whole), wanted)
