"""The host's side of the trunks: picks the cheapest that fits, and computes what it is fed."""

import math
from bisect import bisect
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from shard.backends.base import ForwardSpan
from shard.backends.neuron.native.device import Device, Feed, as_fed
from shard.backends.neuron.native.estimates import call_seconds
from shard.backends.neuron.native.heads import Heads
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
    def __init__(self, layout: Layout, device: Device, embedding: np.ndarray, listed: int) -> None:
        self.layout, self.device, self._embedding = layout, device, embedding
        self.heads = Heads(layout, device, listed)
        self.forced: Shape | None = None  # a trunk to take although a cheaper one fits, so that it is tried
        trunks = sorted(device.by_kind["trunk"], key=lambda shape: call_seconds(layout, shape))
        self._lengths = {shape: [list_lengths(layout, shape, at) for at in layout.groups] for shape in trunks}
        self.widest = max(shape.rows for shape in trunks)
        positions, dtype = np.arange(layout.slot_length), TORCH_TYPES[layout.dtype]
        self._turns = {
            f"rope{index}": as_fed(torch.from_numpy(np.concatenate(rope.cos_sin(positions), 1)).to(dtype))
            for index, rope in enumerate(layout.model.ropes)
        }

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
        return len(call.tokens) <= shape.rows and all(listing.fits(*lengths) for listing, lengths in lists)

    def plan(self, spans: Sequence[ForwardSpan], rows: Sequence[int]) -> Plan | None:
        """None if no trunk fits. `rows` has the state of each span's first wanted token."""
        call = Call(self.layout, spans)
        if (shape := self.fitting(call)) is None:
            return None
        tokens = call.tokens
        unwanted = tokens.counts - [span.wanted for span in spans]
        wanted = tokens.places - unwanted[tokens.span]
        feeds: dict[str, Feed] = {
            **tokens.feeds(),
            "kept": np.where(wanted < 0, 0, np.array(rows)[tokens.span] + wanted + 1),
            "adapters": np.array([span.adapter for span in spans])[tokens.span],
            **{name: table[tokens.positions] for name, table in self._turns.items()},
        }
        for listing, lengths in zip(call.listings, self._lengths[shape], strict=True):
            feeds |= listing.feeds(len(spans) + 1, *lengths)
        return Plan(shape, feeds, [listing.cells for listing in call.listings])

    def trunk(self, plan: Plan, spans: Sequence[ForwardSpan]) -> bool:
        """Write the tokens, and keep the wanted states. After a NaN, erase the tokens and return False."""
        embeddings = self._embedding[list(chain.from_iterable([span.tokens for span in spans]))]
        (probes,) = self.device.run(plan.shape, {**plan.feeds, "embeddings": embeddings}, cores_read=1)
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
