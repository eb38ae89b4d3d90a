"""Slots on the library's static batching, where all rows of the cache are written at one shared position.

Each row is padded on the left: token i of a slot lies at position `padding + i`. Rows that end together
decode together. To add a prompt, or to bring rows level, every history is prefilled anew with fresh padding.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shard.backends.base import Capabilities, Logits, Rows, Span
from shard.backends.guard import check_prompts
from shard.backends.neuron.library import calls
from shard.backends.neuron.library.layout import Buckets


class StaticBackend:
    def __init__(
        self,
        forward: calls.Forward,
        zero_cache: Callable[[], None],
        capabilities: Capabilities,
        buckets: Buckets,
        checked_buckets: Sequence[int] = (),
    ) -> None:
        self.capabilities = capabilities
        self.checked_buckets = checked_buckets
        self._forward = forward
        self._zero_cache = zero_cache
        self._buckets = buckets
        self._histories: list[list[int]] = [[] for _ in range(capabilities.slots)]
        self._paddings = [0] * capabilities.slots
        # Attention multiplies masked positions by zero, so a NaN left in a row would spoil its next request.
        self._poisoned = False

    def warmup(self) -> None:
        for width in self._buckets.prompt:
            self.fill_bucket(0, [0] * width)
        for slot in range(self.capabilities.slots):
            self.release(slot)
        for length in self._buckets.decode:
            self._step(length - 1)

    def prefill(self, spans: Sequence[Span]) -> Logits:
        check_prompts(spans, self.capabilities)
        return calls.pick_rows(self._add_prompts(spans)[:, -1], [span.slot for span in spans])

    def fill_bucket(self, slot: int, tokens: Sequence[int]) -> Rows:
        return self._add_prompts([Span(slot, 0, tokens)])[slot, -1].numpy()

    def score(self, span: Span) -> Iterator[Rows]:
        calls.check_scoring(span, self.capabilities)
        return calls.in_pieces(self._add_prompts([span])[span.slot, -len(span.tokens) :])

    def decode(self, spans: Sequence[Span]) -> Logits:
        calls.check_steps(spans, self.capabilities, [len(history) for history in self._histories])
        for slot, start, _ in spans:
            del self._histories[slot][start:]
        position, *others = {self._paddings[slot] + start for slot, start, _ in spans}
        # Padding uses up positions, and dropping it is what lets every slot reach the full length.
        if others or position == self.capabilities.slot_length:
            position = max(span.start for span in spans)
            self._rewrite(end=position)
        for slot, _, tokens in spans:
            self._histories[slot].extend(tokens)
        return calls.pick_rows(self._step(position), [span.slot for span in spans])

    def release(self, slot: int) -> None:
        self._histories[slot] = []
        self._paddings[slot] = 0

    def _add_prompts(self, spans: Sequence[Span]) -> Tensor:
        for span in spans:
            self._histories[span.slot] = list(span.tokens)
        return self._rewrite(end=max(map(len, self._histories)))

    def _rewrite(self, end: int) -> Tensor:
        """Prefill every history so that it ends at `end`, or as soon after as its length allows."""
        if self._poisoned:
            self._zero_cache()
            self._poisoned = False
        ids = np.zeros((self.capabilities.slots, max(1, *map(len, self._histories))), np.int64)
        for slot, history in enumerate(self._histories):
            padding = self._paddings[slot] = max(0, end - len(history))
            ids[slot, padding : padding + len(history)] = history
        return self._call(torch.from_numpy(ids), torch.arange(ids.shape[1]))

    def _step(self, position: int) -> Tensor:
        # Every row is written. One that has a token here gets it again; elsewhere nothing reads the filler.
        tokens = [
            history[position - padding] if 0 <= position - padding < len(history) else 0
            for history, padding in zip(self._histories, self._paddings, strict=True)
        ]
        return self._call(torch.tensor(tokens)[:, None], torch.tensor([position]))[:, -1]

    @torch.no_grad()
    def _call(self, ids: Tensor, positions: Tensor) -> Tensor:
        """[rows, tokens, vocabulary], with only the last token unless the graph has the logits of all."""
        logits = self._forward(ids, positions, torch.tensor(self._paddings))
        logits = logits[:, None] if logits.dim() == 2 else logits[..., : self.capabilities.vocab_size]
        self._poisoned |= bool(calls.overflowed(logits[:, -1]))
        return logits
