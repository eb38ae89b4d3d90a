"""The host's side of the trunks: picks the cheapest that fits, and computes what it is fed."""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from shard.backends.base import ForwardSpan
from shard.backends.neuron.native.device import Device, Feed, as_fed
from shard.backends.neuron.native.estimates import call_seconds
from shard.backends.neuron.native.heads import Heads
from shard.backends.neuron.native.lanes import fit_lanes, lane_feeds
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.listing import Listing, Numbers, Tokens
from shard.backends.neuron.native.shapes import Shape, list_lengths
from shard.backends.neuron.native.weights import TORCH_TYPES


class Call:
    """Some spans, laid out for any trunk."""

    def __init__(self, layout: Layout, spans: Sequence[ForwardSpan]) -> None:
        self.tokens = Tokens(spans, layout.depth)
        self.listings = [Listing(spans, self.tokens, layout.pool, group) for group in layout.groups]


class Plan(NamedTuple):
    """All of a call that does not depend on which its tokens are."""

    shape: Shape
    feeds: dict[str, Feed]
    cells: list[Numbers]  # that it writes, in each group


class Calls:
    def __init__(self, layout: Layout, device: Device, tables: Mapping[str, np.ndarray], listed: int) -> None:
        self.layout, self.device, self._tables = layout, device, tables
        self.heads = Heads(layout, device, listed)
        self.forced: Shape | None = None  # a trunk to take although a cheaper one fits, so that it is tried
        trunks = sorted(device.by_kind["trunk"], key=lambda shape: call_seconds(layout, shape))
        self._lengths = {shape: [list_lengths(layout, shape, at) for at in layout.groups] for shape in trunks}
        self.widest = max(shape.rows for shape in trunks)
        positions, dtype = np.arange(layout.slot_length), TORCH_TYPES[layout.dtype]
        ways = [False, True] if layout.pool.short_length else [False]
        angles = (
            np.stack([np.concatenate(rope.cos_sin(positions, way), 1) for way in ways])
            for rope in layout.model.ropes
        )
        self._turns = {
            f"rope{at}": as_fed(torch.from_numpy(each).to(dtype)) for at, each in enumerate(angles)
        }
        self._growing = next((each for each in layout.model.attentions.values() if each.growth_rate), None)

    def fitting(self, call: Call) -> Shape | None:
        """One span of at most `widest` tokens always fits."""
        shapes = chain([self.forced] if self.forced else (), self._lengths)
        return next((shape for shape in shapes if self.fits(shape, call)), None)

    def most_fitting(self, spans: Sequence[ForwardSpan]) -> int:
        """How many of the first spans fit in one call."""
        counts = range(1, len(spans))
        return bisect(counts, False, 1, key=lambda count: not self.fitting(Call(self.layout, spans[:count])))

    def fits(self, shape: Shape, call: Call) -> bool:
        lists = zip(call.listings, self._lengths[shape], strict=True)
        has_room = len(call.tokens) <= shape.rows and fit_lanes(self.layout, shape, call.tokens)
        return has_room and all(listing.fits(*lengths) for listing, lengths in lists)

    def plan(self, spans: Sequence[ForwardSpan], rows: Sequence[int]) -> Plan | None:
        """None if no trunk fits. `rows` has the state of each span's first wanted token."""
        call = Call(self.layout, spans)
        if (shape := self.fitting(call)) is None:
            return None
        tokens = call.tokens
        unwanted = tokens.counts - [span.wanted for span in spans]
        wanted = tokens.places - unwanted[tokens.span]
        ways = (
            np.array([span.is_long for span in spans], np.intp)[tokens.span]
            if self.layout.pool.short_length
            else 0
        )
        feeds: dict[str, Feed] = {
            **tokens.feeds(),
            "kept": np.where(wanted < 0, 0, np.array(rows)[tokens.span] + wanted + 1),
            "adapters": np.array([span.adapter for span in spans])[tokens.span],
            **{name: table[ways, tokens.positions] for name, table in self._turns.items()},
        }
        for listing, lengths in zip(call.listings, self._lengths[shape], strict=True):
            feeds |= listing.feeds(len(spans) + 1, *lengths)
        if self._growing:
            feeds["growths"] = self._growing.growths(tokens.positions)
        for at, (window, _) in enumerate(self.layout.pool.groups if self.layout.has_chunks else ()):
            feeds[f"unseen{at}"] = window - 1 - tokens.positions % window if window else 0
        if self.layout.pool.states:
            feeds |= lane_feeds(self.layout, shape, spans, tokens)
        return Plan(shape, feeds, [listing.cells for listing in call.listings])

    def trunk(self, plan: Plan, spans: Sequence[ForwardSpan]) -> bool:
        """Write the tokens, and keep the wanted states. After a NaN, erase the tokens and return False."""
        tokens = list(chain.from_iterable([span.tokens for span in spans]))
        rows = {name: table[tokens] for name, table in self._tables.items()}
        (probes,) = self.device.run(plan.shape, plan.feeds | rows, cores_read=1)
        if math.isfinite(sum(probes.numpy().reshape(-1).tolist())):
            return True
        self._erase(plan.cells)
        return False

    def clear(self, span: ForwardSpan) -> None:
        """Set the cache to zero from a span's start to the end of its last block."""
        size = self.layout.pool.block_size
        end = self.layout.pool.blocks_for(span.start + len(span.tokens)) * size
        places, offsets = np.divmod(np.arange(span.start, end), size)
        self._erase([np.array(table)[places] * size + offsets for table in span.tables])

    def _erase(self, cells: Sequence[Numbers]) -> None:
        """Each call leaves room for the cell that padding is written to."""
        (shape,) = self.device.by_kind["clear"]
        for start in range(0, len(cells[0]), most := shape.width - 1):
            self.device.run(
                shape, {f"cells{at}": each[start : start + most] for at, each in enumerate(cells)}
            )
