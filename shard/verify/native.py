"""Reaches every graph of the native engine, from the list of those that it has loaded."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shard.backends.base import BLOCK, SCORED_ROWS, ForwardSpan, Rows
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.heads import Heads
from shard.backends.neuron.native.shapes import RECENT_EDITS, Shape
from shard.backends.shortlists import Ask, Edit, Shortlists
from shard.verify.probe import Probe, relative_error, share_of_spread

_FEW_TOKENS = 4
_SCALE = 1 / 0.7


class NativeTour:
    """Small graphs come first, so that each call depends on few graphs that have not been seen to work."""

    def __init__(self, probe: Probe, backend: NativeBackend) -> None:
        self.journal = probe
        self._probe, self._backend, self._calls = probe, backend, backend.calls
        device: Any = self._calls.device
        self._shapes: list[Shape] = sorted(device.shapes, key=lambda shape: (shape.extent, shape.width))
        self.graphs = [shape.name for shape in device.shapes]
        self._most_rows = min(SCORED_ROWS, self._calls.chunk)
        run = device.run

        def timed(shape: Shape, *arguments: Any, **options: Any) -> Any:
            with probe.timing(shape.name):
                return run(shape, *arguments, **options)

        device.run = timed

    def run(self) -> None:
        probe = self._probe
        probe.warm_up()
        probe.fill_every_slot()
        self._heads()
        for shape in self._of_kind("shortlist"):
            self._shortlist(shape.rows)
        for shape in self._of_kind("prompt"):
            probe.prefill(0, shape.width)
        for shape in self._of_kind("append", "decode", "verify"):
            self._reach(shape)
        self._copy()
        self._clear()
        probe.decode(probe.slots)  # the others have been idle, and must have kept their tokens
        self._adapters()

    def _of_kind(self, *kinds: str) -> list[Shape]:
        return [shape for shape in self._shapes if shape.kind in kinds]

    def _heads(self) -> None:
        """A head is chosen by the rows that a call wants."""
        probe = self._probe
        if drafts := probe.capabilities.max_drafts:
            self._write(probe.slots, drafts + 1, drafts + 1, is_step=True)
        for rows in sorted({min(shape.rows, self._most_rows) for shape in self._of_kind("head")}):
            probe.lengths[0] = 0
            self._write([0], rows, rows)

    def _shortlist(self, rows: int) -> None:
        """Warm-up may have chosen the plain head, and may choose otherwise at the next start."""
        probe, heads, count = self._probe, self._calls.heads, min(rows, self._most_rows)
        probe.lengths[0] = 0
        self._write([0], count, count)
        picks = [row % count for row in range(rows)]
        plain = np.empty((rows, probe.capabilities.vocab_size), np.float32)
        heads.plain(picks, plain)
        fetch_sizes = [shape.rows for shape in self._of_kind("pick")]
        error = max(shortlist_errors(heads, picks, plain, len(probe.slots), fetch_sizes))
        probe.note(f"the shortlists of {rows} rows").own_error = error

    def _reach(self, shape: Shape) -> None:
        """Write the last positions that the graph takes."""
        probe = self._probe
        end = shape.extent if shape.extent == probe.capabilities.slot_length else shape.extent - 1
        count = min(shape.width, end - 1)

        def write() -> None:
            self._hold(end - count)
            if shape.kind == "append":
                self._write([0], count)
            else:
                beside = [slot for slot in probe.slots[1:][-1:] if probe.lengths[slot] + count <= end]
                self._write([0, *beside], count, count, is_step=True)

        write()
        if shape.name not in probe.seconds:  # the slots are so short that a narrower graph takes every call
            self._calls.forced = shape
            write()
            self._calls.forced = None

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
        probe.texts[target], probe.lengths[target] = probe.texts[0], length
        self._write([target], 1, is_step=True, after=f"a copy of {length} tokens, and ")

    def _clear(self) -> None:
        """Whatever a slot held, a token must see the same zeros after a clear. Only a NaN would cause one."""
        probe, text = self._probe, self._probe.texts[0]
        count = min(_FEW_TOKENS, len(text) // 2)

        def after_clearing(tokens: Sequence[int]) -> Rows:
            self._backend.forward([ForwardSpan(0, 0, tokens, 0)])
            self._calls.clear(0)
            return self._backend.forward([ForwardSpan(0, count, text[:1], is_step=True)])[0]

        error = relative_error(after_clearing(text[:count]), after_clearing(text[-count:]))
        probe.note("clearing a slot").own_error = error
        probe.prefill(0, count)

    def _adapters(self) -> None:
        """Each adapter in every kind of trunk, in steps that mix it with the others and with the base."""
        probe, names = self._probe, self._probe.capabilities.adapters
        slots, count = probe.slots[: len(names) + 1], min(_FEW_TOKENS, probe.capabilities.slot_length // 4)
        for first in range(0, len(names), len(slots)):
            for slot in slots:
                probe.adapters[slot], probe.lengths[slot] = (first + slot + 1) % (len(names) + 1), 0
                for _ in ("prompt", "append"):
                    self._write([slot], count, after=f"choosing adapter {probe.adapters[slot]}, and ")
            for width in sorted({1, probe.capabilities.max_drafts + 1}):
                self._write(slots, width, width, is_step=True, after="mixing adapters, and ")

    def _write(
        self, slots: Iterable[int], count: int, wanted: int = 1, is_step: bool = False, after: str = ""
    ) -> None:
        if spans := self._probe.spans(slots, count):
            what = f"a step of {len(spans)} slots" if is_step else f"a piece of {count} tokens"
            action = f"{after}{what} up to position {max(span.start for span in spans) + count - 1}"
            whole = [ForwardSpan(*span, wanted, is_step, self._probe.adapters[span.slot]) for span in spans]
            self._probe.observe(action, spans, lambda: self._backend.forward(whole), wanted)


@dataclass
class _Penalties:
    edits: list[Edit] = field(default_factory=list)

    def edits_after(self, drafts: Sequence[int]) -> list[list[Edit]]:
        return [[] for _ in drafts]

    def add(self, row: Rows, count: int) -> None:
        """On the best tokens that are left, where an edit that is lost shows most."""
        self.edits += [
            (int(token), 1.5, float(row.std())) for token in np.argsort(-self.applied(row))[:count]
        ]

    def applied(self, row: Rows) -> Rows:
        edited = row.copy()
        for token, factor, deduction in self.edits:
            edited[token] = min(row[token] / factor, row[token] * factor) - deduction
        return edited


def shortlist_errors(
    heads: Heads, picks: Sequence[int], plain: Rows, slots: int, fetch_sizes: Sequence[int]
) -> Iterator[float]:
    """Holds the shortlist head, with its pick and edit graphs, to the plain head's rows.

    `plain` has the logits of the hidden states `picks`. Slots share them, each with its own penalties.
    """
    shares = [rows for rows in np.array_split(range(len(picks)), slots) if len(rows)]
    spans = [ForwardSpan(slot, 0, [0] * len(rows), len(rows), True) for slot, rows in enumerate(shares)]
    penalties = [_Penalties() for _ in spans]
    # The first edits go to the device's tables, and the few that follow are fed to the head.
    for count in (2 * RECENT_EDITS, 2):
        for own, rows in zip(penalties, shares, strict=True):
            own.add(plain[rows[0]], count)
        lists = heads.shortlists(picks, spans, [Ask(_SCALE, own) for own in penalties])
        whole = lists.fetch(range(len(picks)))
        for own, rows in zip(penalties, shares, strict=True):
            for row in rows:
                yield relative_error(whole[row], plain[row])
                yield _list_error(lists, row, own.applied(whole[row]), _SCALE)
    for size in fetch_sizes:
        some = [(-1 - back) % len(picks) for back in range(size)]
        yield from map(relative_error, lists.fetch(some), plain[some])


def _list_error(lists: Shortlists, row: int, expected: Rows, scale: float) -> float:
    """By the worst entry of one row's list: its values, the logits of its ids, and its blocks' masses."""
    count = min(lists.values.shape[1], len(expected))
    values = lists.values[row, :count]
    masses = np.add.reduceat(np.exp((expected - expected.max()) * scale), np.arange(0, len(expected), BLOCK))
    gaps = (
        values - np.sort(expected)[::-1][:count],
        values - expected[lists.ids[row, :count]],
        np.log1p(lists.masses[row]) - np.log1p(masses),
    )
    return share_of_spread(float(np.abs(np.concatenate(gaps)).max()), expected)
