"""The batched back end: it cuts a call into passes, and runs each over the paged cache."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.base import Capabilities, ForwardSpan, Rows, Span
from shard.backends.cpu.adapters import read_adapter, runs_of
from shard.backends.cpu.attention import DecodeAttention, LayerCache, PromptAttention
from shard.backends.cpu.ops import TorchOps
from shard.backends.cpu.weights import Loader, Part
from shard.backends.guard import check_forward
from shard.backends.pool import Pool
from shard.config import ShardConfig
from shard.lora.adapter import open_adapters
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention
from shard.model.forward import forward, logits
from shard.model.weights import Projection

# Prompt tokens in one forward pass of 16-bit rows; half as many of 32-bit ones. With larger activations,
# malloc hands their pages back after each layer and faults them in again.
PASS_TOKENS = 512
STRETCH_TOKENS = 128  # queries in one attention call; a longer one scores more masked positions
STEP_ROWS = 256  # tokens in one pass of a decode step, drafts included, or in any pass of the kernels
_MAX_DRAFTS = 16  # each draft reads its whole slot, so many more would cost more than they save

_Place = tuple[int, int]  # a slot and a position in it


class Decoder:
    """A ForwardBackend."""

    def __init__(self, config: ShardConfig, model: Architecture) -> None:
        adapters = open_adapters(config.lora_adapters, model)
        pool = replace(Pool.of(model, config), is_lazy=True)
        self.capabilities = replace(
            Capabilities.of(config, model.vocab_size),
            appends=True,
            max_drafts=_MAX_DRAFTS,
            adapters=tuple(adapter.name for adapter in adapters),
            pool=pool,
        )
        self.model = model
        loader = Loader(config, model)
        self.row_dtype, self._padded_rows = loader.row_dtype, loader.kind.padded_rows
        self.adapters = [read_adapter(adapter, loader) for adapter in adapters]
        # The largest tensors go first, while there is room for their temporary copies.
        self.embedding, head = loader.embedding_and_head()
        self.layers, self.ends = loader.layers(), Part({"head": head})
        if model.head.norm:  # it is not folded, since the head may be the embedding
            loader.add_norm(self.ends, None, model.head.norm, times=model.head.scale)
        width, dtype = pool.blocks_for(config.max_total_tokens), getattr(torch, config.dtype)
        tables = [torch.zeros(config.max_batch_size, width, dtype=torch.int64) for _ in pool.groups]
        self.caches = [LayerCache(pool, tables, layer.mixer, dtype) for layer in model.layers]
        self._tables = [each.numpy() for each in tables]
        rotations = functools.cache(functools.partial(_rotations, model, config.max_total_tokens))
        mixers = (layer.mixer for layer in model.layers)
        self.rotations = [rotations(each.rope, each.head_dim, each.query_scale) for each in mixers]
        self._compiled_step = None
        if loader.has_panels:
            from shard.backends.cpu import compiled_step  # it needs LLVM, as PanelLinear does

            if compiled_step.takes(model):
                self._compiled_step = compiled_step.CompiledStep(
                    model, self.layers, self.adapters, self.caches, self.rotations, STEP_ROWS
                )

    def warmup(self) -> None:
        for is_step in (False, True):
            self.forward([ForwardSpan(0, 0, [0], is_step=is_step, tables=[[1]] * len(self._tables))])

    @torch.inference_mode()
    def forward(self, spans: Sequence[ForwardSpan]) -> Rows:
        check_forward(spans, self.capabilities)
        for span in spans:
            for by_slot, table in zip(self._tables, span.tables, strict=True):
                by_slot[span.slot, : len(table)] = table
        states = self._compiled_step(spans, self._embedded) if self._compiled_step else self._by_torch(spans)
        if not (wanted := sum(span.wanted for span in spans)):
            return torch.empty(0, self.model.vocab_size).numpy()
        head_ops = TorchOps(self.layers, self.ends, self.row_dtype)
        return logits(self.model.head, head_ops, states)[:wanted].numpy()

    def _embedded(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].to(self.row_dtype).mul_(self.model.embedding.scale)

    def _by_torch(self, spans: Sequence[ForwardSpan]) -> Tensor:
        """The last layer's output for the wanted rows, and padding. Steps and prompts run apart."""
        wanted = [place for span in spans for place in _places(span)[len(span.tokens) - span.wanted :]]
        adapters, steps = (
            {span.slot: span.adapter for span in spans},
            [span for span in spans if span.is_step],
        )
        singles = [Span(s.slot, s.start + i, [token]) for s in steps for i, token in enumerate(s.tokens)]
        singles.sort(key=lambda span: (adapters[span.slot], span.start))
        passes = [(True, singles[first : first + STEP_ROWS]) for first in range(0, len(singles), STEP_ROWS)]
        if pieces := sorted((span for span in spans if not span.is_step), key=lambda span: span.adapter):
            passes += [(False, each) for each in _passes(pieces, PASS_TOKENS * 2 // self.row_dtype.itemsize)]
        states, is_wanted = [], set(wanted).__contains__
        computed: list[_Place] = []
        for is_step, stretches in passes:
            here = [place for stretch in stretches for place in _places(stretch) if is_wanted(place)]
            computed += here
            x = self._embedded(self.padded([token for span in stretches for token in span.tokens]))
            ops = _SlotOps(self, stretches, is_step, here, adapters)
            states.append(forward(self.model, ops, x)[: len(here)])
        rows = {place: row for row, place in enumerate(computed)}
        return torch.cat(states)[self.padded([rows[place] for place in wanted])]

    def release(self, slot: int) -> None:
        """A slot has nothing but its blocks."""

    def padded(self, indices: Sequence[int]) -> Tensor:
        return torch.tensor(
            [*indices, *[0] * (self._padded_rows(len(indices)) - len(indices))], dtype=torch.int64
        )


class _HeadRows:
    """Where a pass keeps the queries, keys and values of the layers that have these sizes, in float32."""

    def __init__(self, rows: int, block: Attention, dtype: torch.dtype) -> None:
        widths = [matrix.split.features for matrix in block.qkv.matrices]
        self.exact = torch.empty(rows, sum(widths))
        self.parts = self.exact.split_with_sizes(widths, 1)
        turning = self.exact.view(rows, -1, block.head_dim)[:, : -block.num_kv_heads]
        self.pairs = torch.view_as_complex(turning.unflatten(2, (-1, 2)))
        self.rounded = self.exact.to(dtype)  # as attention takes them
        self.attention: dict[tuple[int | None, float | None], PromptAttention | DecodeAttention] = {}

    def hold(self, *values: Tensor) -> None:
        for part, value in zip(self.parts, values, strict=False):
            if value is not part:
                part.copy_(value)


class _SlotOps(TorchOps):
    """One pass, which writes its spans into the cache. Only the rows at `wanted` come out, and padding."""

    def __init__(
        self,
        decoder: Decoder,
        spans: list[Span],
        is_step: bool,
        wanted: list[_Place],
        adapters: dict[int, int],
    ) -> None:
        rows = {place: row for row, place in enumerate(place for span in spans for place in _places(span))}
        runs = runs_of(adapters[slot] for slot, _ in rows)
        super().__init__(decoder.layers, decoder.ends, decoder.row_dtype, decoder.adapters, runs)
        self._decoder, self._spans, self._is_step = decoder, spans, is_step
        self._positions = decoder.padded([position for _, position in rows])
        self._wanted = decoder.padded([rows[place] for place in wanted] or [0])
        self._wanted_runs = runs_of(adapters[slot] for slot, _ in wanted)
        self._is_stream_wider = False
        self._turns: dict[Tensor, Tensor] = {}
        self._head_rows: dict[tuple[object, ...], _HeadRows] = {}

    def enter(self, layer: int | None) -> None:
        super().enter(layer)
        if layer is None:
            return
        self._mixer = mixer = self._decoder.model.layers[layer].mixer
        self._cache = self._decoder.caches[layer]
        key = mixer.query_heads, mixer.qkv_bias
        if key not in self._head_rows:
            dtype = self._cache.keys.dtype
            if not self._is_step:  # its products are no faster in 16 bits than the layers' are
                dtype = torch.promote_types(dtype, self._row_dtype)
            self._head_rows[key] = _HeadRows(len(self._positions), mixer, dtype)
        self._heads = self._head_rows[key]

    def project(self, x: Any, projection: Projection) -> Sequence[Any]:
        if projection is not self._mixer.qkv:
            return super().project(x, projection)
        self._heads.exact.copy_(self._multiply(projection, x))
        return self._heads.parts

    def rotate(self, queries: Tensor, keys: Tensor, block: Attention) -> tuple[Tensor, Tensor]:
        """Each also takes half of the scores' scale."""
        table, heads = self._decoder.rotations[self._index], self._heads
        if table not in self._turns:
            self._turns[table] = table[self._positions, None]
        heads.hold(queries, keys)
        heads.pairs.mul_(self._turns[table])
        return heads.parts[0], heads.parts[1]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, block: Attention) -> Tensor:
        heads, key = self._heads, (self._cache.window, block.score_cap)
        if block.rope is None:  # for the scale alone
            queries, keys = self.rotate(queries, keys, block)
        heads.hold(queries, keys, values)
        if heads.rounded is not heads.exact:
            heads.rounded.copy_(heads.exact)
        if key not in heads.attention:
            kind = DecodeAttention if self._is_step else PromptAttention
            by_head = heads.rounded.view(len(queries), -1, block.head_dim)
            heads.attention[key] = kind(self._cache, self._spans, by_head, block.score_cap)
        attended = heads.attention[key](self._cache)
        if self._index < len(self._layers) - 1:
            return attended
        self._runs, self._is_stream_wider = self._wanted_runs, True  # past here, other rows have no effect
        return attended[self._wanted]

    def add(self, stream: Tensor, output: Any, scale: float) -> Tensor:
        if self._is_stream_wider:
            stream, self._is_stream_wider = stream[self._wanted], False
        return super().add(stream, output, scale)


def _rotations(model: Architecture, positions: int, rope: int | None, head_dim: int, scale: float) -> Tensor:
    """[positions, head_dim / 2], complex: what multiplies each pair of a head's dimensions."""
    if rope is None:
        return torch.ones(positions, head_dim // 2, dtype=torch.complex64) * scale**0.5
    cos, sin = map(torch.from_numpy, model.ropes[rope].cos_sin(range(positions)))
    still = (0, head_dim // 2 - cos.shape[1])
    return torch.complex(functional.pad(cos, still, value=1.0), functional.pad(sin, still)) * scale**0.5


def _places(span: Span | ForwardSpan) -> list[_Place]:
    return [(span.slot, position) for position in range(span.start, span.start + len(span.tokens))]


def _passes(pieces: Sequence[Span | ForwardSpan], size: int) -> Iterator[list[Span]]:
    """Pack pieces of prompts into forward passes. A long one is cut at the same places in any company."""
    packed: list[Span] = []
    room = size
    for piece in pieces:
        for offset in range(0, len(piece.tokens), STRETCH_TOKENS):
            stretch = piece.tokens[offset : offset + STRETCH_TOKENS]
            if len(stretch) > room:
                yield packed
                packed, room = [], size
            packed.append(Span(piece.slot, piece.start + offset, stretch))
            room -= len(stretch)
    yield packed
