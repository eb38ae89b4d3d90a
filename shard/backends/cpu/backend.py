"""The slot rules that both CPU paths share."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from shard.backends.base import Capabilities, Logits, Span, check_spans
from shard.config import ShardConfig

_SCORE_PIECE_BYTES = 8 << 20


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
        self._check(spans)
        for slot, start, tokens in spans:
            if len(tokens) != 1:
                raise ValueError(f"a decode writes one token into slot {slot}, not {len(tokens)}")
            if start > (length := self._lengths.get(slot, 0)):
                raise ValueError(f"position {start} is past the {length} tokens in slot {slot}")
        self._lengths.update((span.slot, span.start + 1) for span in spans)
        return self.model.decode(spans).float().numpy()

    def release(self, slot: int) -> None:
        if self._lengths.pop(slot, None):
            self.model.release(slot)

    def _admit_prompts(self, spans: Sequence[Span]) -> None:
        self._check(spans)
        for span in spans:
            if span.start:
                raise ValueError(f"the prompt for slot {span.slot} starts at {span.start}, not at 0")
        self._lengths.update((span.slot, len(span.tokens)) for span in spans)

    def _check(self, spans: Sequence[Span]) -> None:
        if not spans:
            raise ValueError("a call needs at least one slot")
        check_spans(spans, self.capabilities)
        for slot, _, tokens in spans:
            if min(tokens) < 0 or max(tokens) >= self.model.vocab_size:
                raise ValueError(
                    f"a token for slot {slot} is outside the vocabulary of {self.model.vocab_size}"
                )
