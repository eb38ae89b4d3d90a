"""The host's side of `recurrence`: which lane each token takes, and which states a call reads and writes."""

from collections.abc import Sequence

import numpy as np

from shard.backends.base import ForwardSpan
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.listing import Numbers, Tokens
from shard.backends.neuron.native.shapes import Shape, long_lanes
from shard.backends.taps import earlier_rows


def fit_lanes(layout: Layout, shape: Shape, tokens: Tokens) -> bool:
    if not layout.has_recurrence:
        return True
    count, width = long_lanes(layout, shape)
    return int((-(-tokens.counts[tokens.is_long] // width)).sum()) <= count


def lane_feeds(
    layout: Layout, shape: Shape, spans: Sequence[ForwardSpan], tokens: Tokens
) -> dict[str, Numbers]:
    sources, targets = np.array([span.states for span in spans]).T
    targets, rows = layout.spare_state - targets, min(shape.rows, layout.slots)
    earlier, latest = earlier_rows(tokens.counts, layout.kept_inputs, rows * layout.kept_inputs)
    feeds = {"span_sources": sources, "span_targets": targets, "earlier": earlier, "latest": latest}
    if not layout.has_recurrence:
        return feeds
    (count, width), depth, is_long = long_lanes(layout, shape), min(layout.depth, shape.rows), tokens.is_long
    lanes = -(-tokens.counts // width) * is_long
    firsts, owners = lanes.cumsum() - lanes, np.arange(len(spans)).repeat(lanes)
    places = np.arange(len(owners)) - firsts[owners]
    seats = (
        np.where(is_long, rows * depth + firsts * width, np.arange(len(spans)) * depth)[tokens.span]
        + tokens.places
    )
    seated = np.zeros(rows * depth + count * width, np.intp)
    seated[seats] = np.arange(1, len(seats) + 1)
    return feeds | {
        "lane_seats": seats,
        "short_seats": seated[: rows * depth],
        "short_sources": sources * ~is_long,
        "short_targets": targets * ~is_long,
        "long_seats": seated[rows * depth :],
        "long_sources": sources[owners] * (places == 0),
        "long_targets": targets[owners] * (places == lanes[owners] - 1),
        "follows": np.minimum(places, 1),
    }
