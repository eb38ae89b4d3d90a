"""The slot rules that both CPU paths share, and what the batched decoder adds to them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from shard.backends.base import Capabilities, ForwardSpan, Logits, Span, check_spans
from shard.backends.cpu.decoder import Decoder
from shard.config import ShardConfig

_SCORE_PIECE_BYTES = 8 << 20
_MAX_DRAFTS = 16  # each draft reads its whole slot, so many more would cost more than they save


class Model(Protocol):
    """Computes logits, in any dtype, for spans that are known to be valid."""

    vocab_size: int

    def prefill(self, spans: Sequence[Span]) -> Tensor: ...

    def score(self, span: Span, piece_rows: int) -> Iterator[Tensor]: ...

    def decode(self, spans: Sequence[Span]) -> Tensor: ...

    def release(self, slot: int) -> None: ...


class CpuBackend:
    def __init__(self, model: Model, config: ShardConfig) -> None:
        self.model = model
        self.capabilities = Capabilities(
            slots=config.max_batch_size,
            max_prompt_tokens=config.max_input_tokens,
            slot_length=config.max_total_tokens,
            vocab_size=model.vocab_size,
            dtype=config.dtype,
            device="cpu",
            prompt_logits=True,
        )
        self._lengths: dict[int, int] = {}

    def warmup(self) -> None:
        self.prefill([Span(0, 0, [0])])
        self.decode([Span(0, 1, [0])])
        for slot in list(self._lengths):
            self.release(slot)

    @torch.inference_mode()
    def prefill(self, spans: Sequence[Span]) -> Logits:
        self._admit_prompts(spans)
        return self.model.prefill(spans).float().numpy()

    @torch.inference_mode()
    def score(self, span: Span) -> Iterator[Logits]:
        self._admit_prompts([span])
        piece_rows = max(16, _SCORE_PIECE_BYTES // (4 * self.model.vocab_size) // 16 * 16)
        for piece in self.model.score(span, piece_rows):
            yield piece.float().numpy()

    @torch.inference_mode()
    def decode(self, spans: Sequence[Span]) -> Logits:
        for slot, _, tokens in spans:
            if len(tokens) != 1:
                raise ValueError(f"a decode writes one token into slot {slot}, not {len(tokens)}")
        self._admit(spans)
        return self.model.decode(spans).float().numpy()

    def release(self, slot: int) -> None:
        if self._lengths.pop(slot, None):
            self.model.release(slot)

    def _admit_prompts(self, spans: Sequence[Span]) -> None:
        for span in spans:
            if span.start:
                raise ValueError(f"the prompt for slot {span.slot} starts at {span.start}, not at 0")
        self._admit(spans)

    def _admit(self, spans: Sequence[Span] | Sequence[ForwardSpan]) -> None:
        """Check the spans, and only then record their slots' new lengths."""
        if not spans:
            raise ValueError("a call needs at least one slot")
        check_spans(spans, self.capabilities)
        for slot, start, tokens, *_ in spans:
            self._check_holds(slot, start)
            if min(tokens) < 0 or max(tokens) >= self.model.vocab_size:
                raise ValueError(
                    f"a token for slot {slot} is outside the vocabulary of {self.model.vocab_size}"
                )
        self._lengths.update((span.slot, span.start + len(span.tokens)) for span in spans)

    def _check_holds(self, slot: int, count: int) -> None:
        if count > (length := self._lengths.get(slot, 0)):
            raise ValueError(f"position {count} is past the {length} tokens in slot {slot}")


class BatchedBackend(CpuBackend):
    """A ForwardBackend, since the batched decoder can continue a slot from any position."""

    model: Decoder

    def __init__(self, model: Decoder, config: ShardConfig) -> None:
        super().__init__(model, config)
        self.capabilities = replace(
            self.capabilities, appends=True, max_drafts=_MAX_DRAFTS, adapters=model.adapter_names
        )

    @torch.inference_mode()
    def forward(self, spans: Sequence[ForwardSpan]) -> Logits:
        for span in spans:
            if not 0 <= span.wanted <= len(span.tokens):
                raise ValueError(f"slot {span.slot} wants {span.wanted} rows from {len(span.tokens)} tokens")
            if not 0 <= span.adapter <= len(self.capabilities.adapters):
                raise ValueError(f"slot {span.slot} asks for adapter {span.adapter}, which is not loaded")
            if span.is_step != spans[0].is_step:
                raise ValueError("the spans of one call are all steps or all pieces of prompts")
        self._admit(spans)
        return self.model.forward(spans).numpy()

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int) -> None:
        if length < 0 or not all(0 <= slot < self.capabilities.slots for slot in (source, target)):
            raise ValueError(f"cannot copy {length} tokens from slot {source} to slot {target}")
        self._check_holds(source, length)
        if source != target:
            self.model.cache.copy(source, target, length)
        self._lengths[target] = length
