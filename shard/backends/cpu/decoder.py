"""The batched back end: it cuts a call into passes, and runs each over the paged cache."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.base import Capabilities, ForwardSpan, Rows, Span
from shard.backends.cpu.adapters import read_adapter
from shard.backends.cpu.attention import LayerCache
from shard.backends.cpu.ops import TorchOps
from shard.backends.cpu.recurrence import LayerStates
from shard.backends.cpu.slot_ops import Place, SlotOps, places
from shard.backends.cpu.weights import Loader, Part
from shard.backends.guard import check_forward
from shard.backends.pool import Pool
from shard.config import ShardConfig
from shard.lora.adapter import open_adapters
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention
from shard.model.forward import logits

# Prompt tokens in one forward pass of 16-bit rows; half as many of 32-bit ones. With larger activations,
# malloc hands their pages back after each layer and faults them in again.
PASS_TOKENS = 512
STRETCH_TOKENS = 128  # queries in one attention call; a longer one scores more masked positions
STEP_ROWS = 256  # tokens in one pass of a decode step, drafts included, or in any pass of the kernels
_MAX_DRAFTS = 16  # each draft reads its whole slot, so many more would cost more than they save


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
        if model.embedding.by_layer:
            self.layer_embedding = loader.table("layer_embedding")
        self.layers, self.ends = loader.layers(), Part({"head": head})
        if model.head.norm:  # it is not folded, since the head may be the embedding
            loader.add_norm(self.ends, None, model.head.norm, times=model.head.scale)
        if model.embedding.norm:
            loader.add_norm(self.ends, None, model.embedding.norm)
        width, dtype = pool.blocks_for(config.max_total_tokens), getattr(torch, config.dtype)
        tables = [torch.zeros(config.max_batch_size, width, dtype=torch.int64) for _ in pool.groups]
        self.lenders = {at: model.keys_of(at) for at, mixer in model.attentions.items() if mixer.shares_keys}
        self.caches = {at: LayerCache(pool, tables, model.attentions[at], dtype) for at in model.states()}
        self.caches |= {at: self.caches[lender] for at, lender in self.lenders.items()}
        self.states = {at: LayerStates(pool.states, state) for at, state in model.recurrent().items()}
        self._tables, self._length = [each.numpy() for each in tables], config.max_total_tokens
        rotations = functools.cache(functools.partial(_rotations, model, self._length, pool.short_length))
        self.rotations = {
            at: rotations(m.rope, m.head_dim, m.query_scale) for at, m in model.attentions.items()
        }
        # Whether only the wanted rows go on from the last layer's attention.
        self.narrows_early = type(model.layers[-1].mixer) is Attention and not model.embedding.by_layer
        self.has_kernels = loader.has_panels
        self._compiled_step = None
        if loader.has_panels:
            from shard.backends.cpu import compiled_step  # it needs LLVM, as PanelLinear does

            if compiled_step.takes(model):
                self._compiled_step = compiled_step.CompiledStep(
                    model,
                    self.layers,
                    self.adapters,
                    list(self.caches.values()),
                    list(self.rotations.values()),
                    STEP_ROWS,
                )

    def warmup(self) -> None:
        for is_step in (False, True):
            self.forward(
                [ForwardSpan(0, 0, [0], is_step=is_step, tables=[[1]] * len(self._tables), states=(0, 1))]
            )

    @torch.inference_mode()
    def forward(self, spans: Sequence[ForwardSpan]) -> Rows:
        check_forward(spans, self.capabilities)
        for span in spans:
            for by_slot, table in zip(self._tables, span.tables, strict=True):
                by_slot[span.slot, : len(table)] = table
        states = (
            self._compiled_step(spans, self.embedded, self.first_angle)
            if self._compiled_step
            else self._by_torch(spans)
        )
        if not (wanted := sum(span.wanted for span in spans)):
            return torch.empty(0, self.model.vocab_size).numpy()
        head_ops = TorchOps(self.layers, self.ends, self.row_dtype)
        return logits(self.model.head, head_ops, states)[:wanted].numpy()

    def embedded(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].to(self.row_dtype).mul_(self.model.embedding.scale)

    def first_angle(self, span: ForwardSpan) -> int:
        """The row of the rotations for its position 0."""
        return self._length if span.is_long else 0

    def _by_torch(self, spans: Sequence[ForwardSpan]) -> Tensor:
        """The last layer's output for the wanted rows, and padding. Steps and prompts run apart."""
        wanted = [place for span in spans for place in places(span)[len(span.tokens) - span.wanted :]]
        steps = sorted((span for span in spans if span.is_step), key=lambda span: (span.adapter, span.start))
        singles = [Span(s.slot, s.start + i, [token]) for s in steps for i, token in enumerate(s.tokens)]
        passes = [singles[first : first + STEP_ROWS] for first in range(0, len(singles), STEP_ROWS)]
        if pieces := sorted((span for span in spans if not span.is_step), key=lambda span: span.adapter):
            passes += _passes(pieces, PASS_TOKENS * 2 // self.row_dtype.itemsize)
        states, is_wanted, wholes = [], set(wanted).__contains__, {span.slot: span for span in spans}
        computed: list[Place] = []
        for stretches in passes:
            here = [place for stretch in stretches for place in places(stretch) if is_wanted(place)]
            computed += here
            states.append(SlotOps(self, stretches, wholes, here).run()[: len(here)])
        rows = {place: row for row, place in enumerate(computed)}
        return torch.cat(states)[self.padded([rows[place] for place in wanted])]

    def release(self, slot: int) -> None:
        """A slot has nothing but its blocks."""

    def padded(self, indices: Sequence[int]) -> Tensor:
        return torch.tensor(
            [*indices, *[0] * (self._padded_rows(len(indices)) - len(indices))], dtype=torch.int64
        )


def _rotations(
    model: Architecture, length: int, short_length: int, rope: int | None, head_dim: int, scale: float
) -> Tensor:
    """[positions, head_dim / 2], complex: what multiplies each pair of a head's dimensions.

    If sequences can be long, their positions follow the others'.
    """
    ways = [False, True] if short_length else [False]
    if rope is None:
        return torch.ones(len(ways) * length, head_dim // 2, dtype=torch.complex64) * scale**0.5
    by_way = (map(torch.from_numpy, model.ropes[rope].cos_sin(range(length), way)) for way in ways)
    cos, sin = map(torch.cat, zip(*by_way, strict=True))
    still = (0, head_dim // 2 - cos.shape[1])
    return torch.complex(functional.pad(cos, still, value=1.0), functional.pad(sin, still)) * scale**0.5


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
