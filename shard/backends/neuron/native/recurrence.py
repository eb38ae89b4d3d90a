"""Convolutions and recurrences in a graph. `lanes` is the host's side.

A recurrence takes its tokens in *lanes*, each of which is a few products of matrices. A short span has one
short lane, and those are independent. A long span has long lanes, each of which goes on from the one before.
No value has more than four axes, since the compiler is known to fail on the usual form with five.

Seats number the tokens from 1, and 0 is a token that changes nothing. Targets count back from the spare
state. So an input of zeros reads the empty state, and writes where nothing is read.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shard.backends.neuron.native import ops
from shard.backends.neuron.native.attention import MASKED
from shard.backends.neuron.native.graph import Graph
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.ops import Value
from shard.backends.neuron.native.shapes import Shape, long_lanes
from shard.model.states import Recurrence


class _Moves:
    """The states that some spans or lanes go on from, and those that they leave."""

    def __init__(self, graph: Graph, layout: Layout, name: str, count: int) -> None:
        self.count, self._sources = count, graph.fed(f"{name}_sources", "s32", count)
        self._targets = graph.fed(f"{name}_targets", "s32", count, 1) * -1 + layout.spare_state

    def read(self, pool: Value) -> Value:
        return pool.take(0, self._sources)

    def write(self, pool: Value, states: Value) -> Value:
        return pool.put_rows(self._targets, states.reshape(self.count, -1))


class Convolving:
    def __init__(self, graph: Graph, layout: Layout, shape: Shape, kept: int) -> None:
        self._moves, self._kept = _Moves(graph, layout, "span", min(shape.rows, layout.slots)), kept
        self._earlier = graph.fed("earlier", "s32", shape.rows * kept)
        self._latest = graph.fed("latest", "s32", self._moves.count * kept)

    def __call__(self, x: Value, pool: Value, taps: Value) -> tuple[Value, Value]:
        """The results in float32, and the pool with the spans' last inputs."""
        tokens, features = x.sizes
        table = ops.concatenate([self._moves.read(pool).reshape(-1, features), x], 0)
        windows = ops.concatenate([table.take(0, self._earlier).reshape(tokens, -1), x], 1).cast("f32")
        terms = windows * taps.reshape(-1).broadcast(windows.sizes, [1])
        first, *others = (terms.narrow(1, tap * features, features) for tap in range(self._kept + 1))
        return sum(others, first), self._moves.write(pool, table.take(0, self._latest))


class Recurring:
    def __init__(self, graph: Graph, layout: Layout, shape: Shape) -> None:
        count, width = long_lanes(layout, shape)
        self._short = _Moves(graph, layout, "short", min(shape.rows, layout.slots))
        self._short_seats = graph.fed("short_seats", "s32", self._short.count * min(layout.depth, shape.rows))
        self._long = _Moves(graph, layout, "long", count) if count else None
        if count:
            self._long_seats = graph.fed("long_seats", "s32", count * width)
            self._follows = graph.fed("follows", "s32", count)  # 1 where a lane goes on from the one before
        self._seats = graph.fed("lane_seats", "s32", shape.rows)  # of each token, the short lanes' first

    def __call__(self, operands: Sequence[Value], pool: Value, recurrence: Recurrence) -> tuple[Value, Value]:
        """The outputs, and the pool with the spans' new states. `operands` are as `Ops.recur` takes them."""
        heads, size = operands[3].sizes[1], recurrence.keys.size
        padded = [ops.concatenate([ops.full(x.scribe, 0.0, "f32", (1, x.sizes[1])), x], 0) for x in operands]

        def prepared(moves: _Moves, seats: Value) -> tuple[_Lanes, Value]:
            seated = [x.take(0, seats) for x in padded]
            seated[:2] = (ops.repeat(x, heads * size, size) for x in seated[:2])
            by_head = (
                x.reshape(moves.count, -1, heads, x.sizes[1] // heads).permute(0, 2, 1, 3) for x in seated
            )
            return _Lanes.of(*by_head), moves.read(pool).reshape(moves.count, heads, size, -1)

        lanes, states = prepared(self._short, self._short_seats)
        mixed, states = lanes.advance(states)
        outputs, written = [mixed], self._short.write(pool, states)
        if self._long:
            lanes, starts = prepared(self._long, self._long_seats)
            ends: list[Value] = []
            for at in range(self._long.count):
                state = starts.narrow(0, at, 1)
                if ends:
                    state = ops.where(
                        self._follows.narrow(0, at, 1).broadcast(state.sizes, [0]) > 0, ends[-1], state
                    )
                mixed, state = lanes.only(at).advance(state)
                outputs, ends = [*outputs, mixed], [*ends, state]
            written = self._long.write(written, ops.concatenate(ends, 0))
        by_seat = [each.permute(0, 2, 1, 3).reshape(-1, operands[2].sizes[1]) for each in outputs]
        return ops.concatenate(by_seat, 0).take(0, self._seats), written


class _Lanes(NamedTuple):
    """All that does not depend on the states. Each is [lanes, heads, rows, columns]."""

    queries: Value  # times what is left of the state at their tokens
    scores: Value  # what each token takes of each earlier token's gain
    keys: Value  # transposed, times what is left of their tokens' gains at the lane's end
    left: Value  # of the state at the lane's end
    gains: Value  # as they would be from an empty state
    recalling: Value | None  # takes the state to what the delta rule takes off those

    @classmethod
    def of(
        cls, queries: Value, keys: Value, values: Value, decays: Value, strengths: Value | None = None
    ) -> "_Lanes":
        lanes, heads, width, _ = queries.sizes
        square = (lanes, heads, width, width)
        row, column = (ops.iota(keys.scribe, (width, width), axis) for axis in (0, 1))
        summed = ops.dot(decays.reshape(-1, width), (column >= row).cast("f32"), (1, 0)).reshape(
            *decays.sizes
        )
        apart = _across(summed, square) - summed.broadcast(square, [0, 1, 3, 2])
        between = ops.exp(ops.where((row >= column).broadcast(square, [2, 3]), apart, MASKED))
        left, turned = ops.exp(summed), keys.permute(0, 1, 3, 2)
        recalling = None
        if strengths:
            strong = keys * _across(strengths, keys.sizes)
            values, recalling = values * _across(strengths, values.sizes), strong * _across(left, keys.sizes)
            if width > 1:
                inverse = _inverse(ops.batched(strong, turned) * between)
                values, recalling = ops.batched(inverse, values), ops.batched(inverse, recalling)
        return cls(
            queries * _across(left, queries.sizes),
            ops.batched(queries, turned) * between,
            turned * _across(between.narrow(2, width - 1, 1), turned.sizes),
            left.narrow(2, width - 1, 1),
            values,
            recalling,
        )

    def only(self, lane: int) -> "_Lanes":
        queries, scores, keys, left, gains = (each.narrow(0, lane, 1) for each in self[:5])
        return _Lanes(
            queries, scores, keys, left, gains, self.recalling and self.recalling.narrow(0, lane, 1)
        )

    def advance(self, states: Value) -> tuple[Value, Value]:
        """The outputs, and the states after the lanes."""
        gains = self.gains - ops.batched(self.recalling, states) if self.recalling else self.gains
        outputs = ops.batched(self.queries, states) + ops.batched(self.scores, gains)
        return outputs, states * _across(self.left, states.sizes) + ops.batched(self.keys, gains)


def _across(x: Value, sizes: Sequence[int]) -> Value:
    return x.broadcast(sizes, [0, 1, 2, 3])


def _inverse(overlaps: Value) -> Value:
    """Of the identity plus what lies below the diagonal.

    Each round joins the inverses of neighbouring blocks on the diagonal. Summing powers would take no more
    rounds, but they grow and cancel where a text repeats itself.
    """
    scribe, sizes, width = overlaps.scribe, overlaps.sizes, overlaps.sizes[3]

    def blocks(size: int) -> tuple[Value, Value]:
        """The block of each row, and of each column."""
        numbers = ops.iota(scribe, (-(-width // size), size), 0).reshape(-1).narrow(0, 0, width)
        return numbers.broadcast(sizes, [2]), numbers.broadcast(sizes, [3])

    inverse = Value.equals(*blocks(1)).cast("f32")
    for doublings in range((width - 1).bit_length()):
        row, column = blocks(1 << doublings)
        joints = ops.where(Value.equals(*blocks(2 << doublings)) & (row > column), overlaps, 0.0)
        inverse -= ops.batched(ops.batched(inverse, joints), inverse) if doublings else joints
    return inverse
