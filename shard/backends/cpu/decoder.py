"""The batched back end: it cuts a call into passes, and runs each over the paged cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shard.backends.base import Capabilities, ForwardSpan, Rows, Span, Writes
from shard.backends.cpu.adapters import AdapterWeights
from shard.backends.cpu.loaded import Loaded
from shard.backends.cpu.ops import TorchOps
from shard.backends.cpu.slot_ops import Place, SlotOps, places
from shard.backends.guard import check_forward
from shard.backends.pool import Pool
from shard.config import ShardConfig
from shard.lora.adapter import open_adapters, open_for_room
from shard.lora.factors import factors_of
from shard.model.architecture import Architecture
from shard.model.forward import logits

if TYPE_CHECKING:
    from shard.backends.cpu.compiled_step import CompiledStep

# Prompt tokens in one forward pass of 16-bit rows; half as many of 32-bit ones. With larger activations,
# malloc hands their pages back after each layer and faults them in again.
PASS_TOKENS = 512
STRETCH_TOKENS = 128  # queries in one attention call; a longer one scores more masked positions
STEP_ROWS = 256  # tokens in one pass of a decode step, drafts included, or in any pass of the kernels
_MAX_DRAFTS = 16  # each draft reads its whole slot, so many more would cost more than they save


class Decoder(Loaded):
    """A ForwardBackend, which is Adapting."""

    def __init__(self, config: ShardConfig, model: Architecture) -> None:
        adapters = open_adapters(config.lora_adapters, model)
        pool = replace(Pool.of(model, config), is_lazy=True)
        self.capabilities = replace(
            Capabilities.of(config, model.vocab_size),
            appends=True,
            max_drafts=_MAX_DRAFTS,
            adapters=tuple(adapter.name for adapter in adapters),
            adapter_room=config.max_loras,
            pool=pool,
        )
        super().__init__(config, model, adapters, pool)
        self._most_rank = config.max_lora_rank
        self._compiled_step = self._compile_step(self.adapters)

    def warmup(self) -> None:
        for is_step in (False, True):
            self.forward(
                [ForwardSpan(0, 0, [0], is_step=is_step, tables=[[1]] * len(self.tables), states=(0, 1))]
            )

    @torch.inference_mode()
    def forward(self, spans: Sequence[ForwardSpan]) -> Rows:
        check_forward(spans, self.capabilities)
        for span in spans:
            for by_slot, table in zip(self.tables, span.tables, strict=True):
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

    def read_adapter(self, place: int, folder: str) -> Writes:
        assert self.adapter_form is not None
        factors = factors_of(open_for_room(folder, self.model, self._most_rank))
        return self._putting(place, self.adapter_form.of(factors))

    def vacate(self, place: int) -> Writes:
        return self._putting(place, [{}] * self.model.num_layers)

    def _putting(self, place: int, weights: AdapterWeights) -> Writes:
        """The step is compiled beside the one that is running, so that the write takes no time."""
        empty: AdapterWeights = [{}] * self.model.num_layers
        adapters = self.adapters + [empty] * (place - len(self.adapters))
        adapters[place - 1] = weights
        while adapters and not any(adapters[-1]):
            adapters.pop()
        step = self._compile_step(adapters)

        def write() -> None:
            self.adapters, self._compiled_step = adapters, step

        return [write]

    def _compile_step(self, adapters: Sequence[AdapterWeights]) -> "CompiledStep | None":
        if not self.has_kernels:
            return None
        from shard.backends.cpu import compiled_step  # it needs LLVM, as PanelLinear does

        if not compiled_step.takes(self.model):
            return None
        caches, rotations = list(self.caches.values()), list(self.rotations.values())
        return compiled_step.CompiledStep(self.model, self.layers, adapters, caches, rotations, STEP_ROWS)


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
