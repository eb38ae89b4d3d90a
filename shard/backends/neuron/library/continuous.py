"""Slots on the library's continuous batching, where each row of the cache has its own position."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shard.backends.base import Capabilities, Logits, Rows, Span
from shard.backends.guard import check_prompts
from shard.backends.neuron.library import calls
from shard.backends.neuron.library.layout import Buckets


class ContinuousBackend:
    """`forward` is the library's model or anything that answers as it does; `warmup` runs `buckets`."""

    def __init__(
        self,
        forward: calls.Forward,
        capabilities: Capabilities,
        buckets: Buckets,
        checked_buckets: Sequence[int] = (),
    ) -> None:
        self.capabilities = capabilities
        self.checked_buckets = checked_buckets
        self._forward = forward
        self._buckets = buckets
        self._lengths = [0] * capabilities.slots
        self._last_tokens = [0] * capabilities.slots
        self._all_slots = torch.arange(capabilities.slots)
        # Attention multiplies masked positions by zero, so a NaN left in a slot would spoil its next request.
        self._poisoned: set[int] = set()

    def warmup(self) -> None:
        slots = self.capabilities.slots
        for width in self._buckets.prompt:
            self.fill_bucket(0, [0] * width)
        for length in self._buckets.decode:
            self._step([0] * slots, [length - 1] * slots)
        for slot in range(slots):
            self.release(slot)

    def prefill(self, spans: Sequence[Span]) -> Rows:
        check_prompts(spans, self.capabilities)
        # The prompt graph has one row, so a call for each prompt costs nothing and each gets its own bucket.
        logits = np.empty((len(spans), self.capabilities.vocab_size), np.float32)
        for row, span in zip(logits, spans, strict=True):
            row[:] = self._write_prompt(span)[-1].numpy()
        return logits

    def fill_bucket(self, slot: int, tokens: Sequence[int]) -> Rows:
        return self._write_prompt(Span(slot, 0, tokens))[-1].numpy()

    def score(self, span: Span) -> Iterator[Rows]:
        calls.check_scoring(span, self.capabilities)
        return calls.in_pieces(self._write_prompt(span))

    def decode(self, spans: Sequence[Span]) -> Logits:
        calls.check_steps(spans, self.capabilities, self._lengths)
        # The graph writes to every row, and the library points rows that are left out at position 0.
        # So an idle row is parked on its next unwritten position or, once full, repeats its last token.
        last_position = self.capabilities.slot_length - 1
        positions = [min(length, last_position) for length in self._lengths]
        for slot, start, (token,) in spans:
            positions[slot] = start
            self._lengths[slot] = start + 1
            self._last_tokens[slot] = token
        return calls.pick_rows(self._step(self._last_tokens, positions), [span.slot for span in spans])

    def release(self, slot: int) -> None:
        self._lengths[slot] = self._last_tokens[slot] = 0

    @torch.no_grad()
    def _step(self, tokens: list[int], positions: list[int]) -> Tensor:
        ids, cache_ids = torch.from_numpy(np.array([tokens, positions], np.int64)[..., None])
        logits = self._forward(ids, cache_ids, self._all_slots)
        self._poisoned.update(calls.overflowed(logits))
        return logits

    @torch.no_grad()
    def _write_prompt(self, span: Span) -> Tensor:
        """The logits after every token where the graph has them, otherwise after the last."""
        slot, length = span.slot, len(span.tokens)
        # A prefill overwrites its whole bucket, so the widest one cleans a slot. Width 1 would mean a decode.
        width = self.capabilities.slot_length if slot in self._poisoned else max(length, 2)
        ids, cache_ids = np.zeros((2, 1, width), np.int64)
        ids[0, :length] = span.tokens
        cache_ids[0, :length] = np.arange(length)
        logits = self._forward(torch.from_numpy(ids), torch.from_numpy(cache_ids), torch.tensor([slot]))
        if logits.dim() == 3:
            logits = logits[0, :length, : self.capabilities.vocab_size]
        self._lengths[slot], self._last_tokens[slot] = length, span.tokens[-1]
        self._poisoned.discard(slot)
        if calls.overflowed(logits):
            self._poisoned.add(slot)
        return logits
