"""The operations of a decoder's pass that know whose its rows are, and so read and write the cache."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from shard.backends.base import ForwardSpan, Span
from shard.backends.cpu.adapters import runs_of
from shard.backends.cpu.attention import DecodeAttention, PromptAttention, cast
from shard.backends.cpu.loaded import Loaded
from shard.backends.cpu.ops import ACTIVATIONS, TorchOps
from shard.backends.cpu.recurrence import Resumed, Stretch
from shard.model.blocks.attention import Attention
from shard.model.forward import forward
from shard.model.ops import Activation
from shard.model.states import Convolution, Recurrence
from shard.model.weights import Projection

Place = tuple[int, int]  # a slot and a position in it


def places(span: Span | ForwardSpan) -> list[Place]:
    return [(span.slot, position) for position in range(span.start, span.start + len(span.tokens))]


class _HeadRows:
    """Where a pass keeps the queries, keys and values of the layers that have these sizes, in float32."""

    def __init__(self, rows: int, block: Attention, dtype: torch.dtype) -> None:
        widths = [block.query_heads.features, block.kv_heads.features, block.kv_heads.features]
        self.exact = torch.empty(rows, sum(widths))
        self.parts = self.exact.split_with_sizes(widths, 1)
        turning = self.exact.view(rows, -1, block.head_dim)[:, : -block.num_kv_heads]
        self.pairs = torch.view_as_complex(turning.unflatten(2, (-1, 2)))
        self.rounded = self.exact.to(dtype)  # as attention takes them
        self.attention: dict[tuple[int | None, float | None], PromptAttention | DecodeAttention] = {}

    def hold(self, values: Sequence[Tensor]) -> None:
        for part, value in zip(self.parts, values, strict=False):
            if value is not part:
                part.copy_(value)


class SlotOps(TorchOps):
    """One pass over `spans`, which are parts of the `wholes`, by slot. Those of one slot are neighbours."""

    def __init__(
        self, decoder: Loaded, spans: list[Span], wholes: dict[int, ForwardSpan], wanted: list[Place]
    ) -> None:
        rows = {place: row for row, place in enumerate(place for span in spans for place in places(span))}
        runs = runs_of(wholes[slot].adapter for slot, _ in rows)
        super().__init__(decoder.layers, decoder.ends, decoder.row_dtype, decoder.adapters, runs)
        self._decoder, self._spans, self._is_step = decoder, spans, wholes[spans[0].slot].is_step
        self._tokens = decoder.padded([token for span in spans for token in span.tokens])
        self._positions = decoder.padded([position for _, position in rows])
        self._angles = self._positions + decoder.padded(
            [decoder.first_angle(wholes[slot]) for slot, _ in rows]
        )
        self._wanted = decoder.padded([rows[place] for place in wanted] or [0])
        self._wanted_runs = runs_of(wholes[slot].adapter for slot, _ in wanted)
        self._is_stream_wider = False
        self._turns: dict[Tensor, Tensor] = {}
        self._head_rows: dict[tuple[object, ...], _HeadRows] = {}
        self._lent: dict[int, list[Tensor]] = {}  # the keys and values of the layers that others read
        if states := next(iter(decoder.states.values()), None):
            stretches = [_stretch(list(own), wholes[slot]) for slot, own in groupby(spans, lambda s: s.slot)]
            self._resumed = Resumed(stretches, len(self._tokens), states.inputs.shape[1], decoder.has_kernels)

    def run(self) -> Tensor:
        """The last layer's output for the wanted rows, and padding."""
        decoder = self._decoder
        x = decoder.embedded(self._tokens)
        if table := decoder.model.embedding.by_layer:
            own = decoder.layer_embedding[self._tokens].float().mul_(table.width**0.5)
            self._first, self._own = x.clone(), own.split(table.width, 1)
        states = forward(decoder.model, self, x)
        return states if decoder.narrows_early else states[self._wanted]

    def enter(self, layer: int | None) -> None:
        super().enter(layer)
        self._qkv = None
        if not (mixer := self._decoder.model.attentions.get(self._index)):
            return
        self._cache = self._decoder.caches[self._index]
        key = mixer.query_heads, mixer.qkv_bias
        if key not in self._head_rows:
            dtype = self._cache.keys.dtype
            if not self._is_step:  # its products are no faster in 16 bits than the layers' are
                dtype = torch.promote_types(dtype, self._row_dtype)
            self._head_rows[key] = _HeadRows(len(self._positions), mixer, dtype)
        self._heads, self._qkv = self._head_rows[key], None if mixer.shares_keys else mixer.qkv

    def project(self, x: Any, projection: Projection) -> Sequence[Any]:
        if projection is not self._qkv:
            return super().project(x, projection)
        self._heads.exact.copy_(self._multiply(projection, x))
        return self._heads.parts

    def embeddings(self) -> tuple[Tensor, Tensor]:
        return self._first, self._own[self._index]

    def grow(self, queries: Tensor, block: Attention) -> Tensor:
        return queries * torch.from_numpy(block.growths(self._positions.numpy()))[:, None]

    def rotate(self, heads: Sequence[Tensor], block: Attention) -> Sequence[Tensor]:
        """Each also takes half of the scores' scale."""
        table, rows = self._decoder.rotations[self._index], self._heads
        if table not in self._turns:
            self._turns[table] = table[self._angles, None]
        rows.hold(heads)
        rows.pairs.mul_(self._turns[table])
        return rows.parts[: len(heads)]

    def attend(self, heads: Sequence[Tensor], block: Attention) -> Tensor:
        decoder, rows, key = self._decoder, self._heads, (self._cache.window, block.score_cap)
        if block.rope is None:  # for the scale alone
            heads = [*self.rotate(heads[:2], block), *heads[2:]]
        if block.shares_keys:  # they are written again, as they are
            heads = [*heads, *self._lent[decoder.lenders[self._index]]]
        elif self._index in decoder.lenders.values():
            self._lent[self._index] = [each.clone() for each in heads[1:]]
        rows.hold(heads)
        if rows.rounded is not rows.exact:
            rows.rounded.copy_(rows.exact)
        if key not in rows.attention:
            kind = DecodeAttention if self._is_step else PromptAttention
            by_head = rows.rounded.view(len(rows.exact), -1, block.head_dim)
            rows.attention[key] = kind(self._cache, self._spans, by_head, block.score_cap)
        attended = rows.attention[key](
            self._cache, self._part.vectors[block.sinks.role] if block.sinks else None
        )
        if self._index < len(self._layers) - 1 or not decoder.narrows_early:
            return attended
        self._runs, self._is_stream_wider = self._wanted_runs, True  # past here, other rows have no effect
        return attended[self._wanted]

    def convolve(
        self, parts: Sequence[Tensor], convolution: Convolution, activation: Activation | None
    ) -> Sequence[Tensor]:
        taps, *bias = (self._part.vectors[each.role] for each in convolution.vectors)
        x, states = cast(torch.cat(list(parts), 1), torch.float32), self._decoder.states[self._index]
        mixed = self._resumed.convolve(states, x, taps, bias[0] if bias else None)
        mixed = ACTIVATIONS[activation](mixed) if activation else mixed
        return mixed.split_with_sizes([part.shape[1] for part in parts], 1)

    def recur(
        self, heads: Sequence[Tensor], decays: Tensor, strengths: Tensor | None, recurrence: Recurrence
    ) -> Tensor:
        return self._resumed.recur(self._decoder.states[self._index], heads, decays, strengths, recurrence)

    def add(self, stream: Tensor, output: Any, scale: float) -> Tensor:
        if self._is_stream_wider:
            stream, self._is_stream_wider = stream[self._wanted], False
        return super().add(stream, output, scale)


def _stretch(parts: Sequence[Span], whole: ForwardSpan) -> Stretch:
    """An earlier pass has left the target at the start of these parts, unless they begin the span."""
    source, target = whole.states
    return Stretch(
        sum(len(part.tokens) for part in parts), source if parts[0].start == whole.start else target, target
    )
