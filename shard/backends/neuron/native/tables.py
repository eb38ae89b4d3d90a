"""Keeps the device's tables of penalties in step with the requests in the slots."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np

from shard.backends.base import ForwardSpan
from shard.backends.neuron.native.device import Device, Feed
from shard.backends.neuron.native.shapes import FAR, RECENT_EDITS, Shape
from shard.backends.shortlists import Adjustments, Ask, Edit

# No core has the token -1.
_NO_EDITS = {"edited_rows": 0, "edited_tokens": -1, "edited_factors": 0, "edited_deductions": 0}
# Within these a penalty leaves a logit nowhere near FAR. Past them, the host adjusts the whole row itself.
_MOST_FACTOR, _MOST_DEDUCTION = 1e3, 1e6


@dataclass
class _Slot:
    owner: Adjustments | None = None
    read: int = 0  # of the owner's edits
    recent: dict[int, Edit] = field(default_factory=dict)  # by token: read, and not yet in the tables
    is_extreme: bool = False  # whether the tables lack an edit that a device cannot be trusted with


class Tables:
    """A request's edits are written a few steps at a time. Until then the head is fed them."""

    def __init__(self, device: Device, slots: int) -> None:
        self._device = device
        self._slots = [_Slot() for _ in range(slots)]

    def feeds(
        self, head: Shape, spans: Sequence[ForwardSpan], asks: Sequence[Ask | None]
    ) -> tuple[dict[str, Feed], list[int]]:
        """What the head needs to adjust each row, and the rows that it cannot adjust."""
        owners = [len(self._slots)] * head.rows
        adjusted = {
            span.slot: ask.adjustments
            for span, ask in zip(spans, asks, strict=True)
            if span.wanted and ask and ask.adjustments
        }
        if not adjusted:
            return {"owners": len(self._slots), **_NO_EDITS}, []
        self._catch_up(adjusted)
        rows: list[int] = []
        edits: list[Edit] = []
        invalid, end = [], 0
        for span in spans:
            end += span.wanted
            if span.slot not in adjusted:
                continue
            versions = [self._slots[span.slot].recent]
            if span.is_step and span.wanted > 1:
                for more in adjusted[span.slot].edits_after(span.tokens[1 - span.wanted :]):
                    versions.append(versions[-1] | _by_token(more))
            for row in range(end - span.wanted, end):
                owners[row], own = span.slot, versions[row - end]
                # There are too many where a draft has reached the least length, and lifts many bans.
                if len(own) > head.width or self._slots[span.slot].is_extreme:
                    invalid.append(row)
                else:
                    rows += repeat(row, len(own))
                    edits += own.values()
        feeds, extreme = _edit_feeds(rows, edits, head.rows * head.width)
        return {"owners": np.array(owners), **feeds}, invalid + extreme

    def _catch_up(self, adjusted: dict[int, Adjustments]) -> None:
        taken_over, is_due = [], False
        for number, owner in adjusted.items():
            slot = self._slots[number]
            if slot.owner is not owner:
                slot = self._slots[number] = _Slot(owner)
                taken_over.append(number)
            for edit in owner.edits[slot.read :]:
                slot.recent[edit[0]] = edit
            slot.read = len(owner.edits)
            is_due |= len(slot.recent) > RECENT_EDITS
        if taken_over or is_due:
            self._write(taken_over)

    def _write(self, emptied: list[int]) -> None:
        """Writes every slot's edits, so that they fall due together."""
        rows = [number for number, slot in enumerate(self._slots) for _ in slot.recent]
        edits = [edit for slot in self._slots for edit in slot.recent.values()]
        (writer,) = self._device.by_kind["edit"]
        kept, width = [int(row not in emptied) for row in range(len(self._slots) + 1)], writer.width
        for at in range(0, max(len(edits), 1), width):
            feeds, extreme = _edit_feeds(rows[at : at + width], edits[at : at + width], width)
            self._device.run(writer, {"kept": 1 if at else np.array(kept), **feeds})
            for number in extreme:
                self._slots[number].is_extreme = True
        for slot in self._slots:
            slot.recent.clear()


def _by_token(edits: Iterable[Edit]) -> dict[int, Edit]:
    """A scatter has no order, so each token must be written once."""
    return {edit[0]: edit for edit in edits}


def _edit_feeds(rows: list[int], edits: list[Edit], room: int) -> tuple[dict[str, Feed], list[int]]:
    """A ban goes as a finite deduction. An extreme edit goes as none, and its row is returned."""
    extreme = [at for at, edit in enumerate(edits) if not _is_usual(edit)]
    if extreme:
        edits = [edit if _is_usual(edit) else (edit[0], 1.0, 0.0) for edit in edits]
    parts = (rows, *zip(*edits, strict=True)) if edits else [()] * len(_NO_EDITS)
    feeds = {
        name: np.asarray(array("f", part) + array("f", [filler]) * (room - len(part)))
        for (name, filler), part in zip(_NO_EDITS.items(), parts, strict=True)
    }
    np.minimum(feeds["edited_deductions"], FAR, out=feeds["edited_deductions"])
    return {**feeds}, [rows[at] for at in extreme]


def _is_usual(edit: Edit) -> bool:
    _, factor, deduction = edit
    is_moderate = abs(deduction) <= _MOST_DEDUCTION or deduction == math.inf
    return is_moderate and 1 / _MOST_FACTOR <= factor <= _MOST_FACTOR
