"""What both ways of batching need around a call: checks before it, and usable logits after it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shard.backends.base import Capabilities, Logits, Rows, Span, check_spans
from shard.types import RequestError

# The library's model: (input_ids, cache_ids, start_ids) -> logits.
Forward = Callable[[Tensor, Tensor, Tensor], Tensor]

_SCORE_ROWS = 64


def check_prompts(spans: Sequence[Span], capabilities: Capabilities) -> None:
    check_spans(spans, capabilities)
    if any(span.start for span in spans):
        raise ValueError("a prompt fills its slot from position 0")


def check_scoring(span: Span, capabilities: Capabilities) -> None:
    check_prompts([span], capabilities)
    if not capabilities.prompt_logits:
        raise RequestError("Prompt logprobs on Neuron need --enable-prefill-logprobs")


def check_steps(spans: Sequence[Span], capabilities: Capabilities, lengths: Sequence[int]) -> None:
    check_spans(spans, capabilities)
    for slot, start, tokens in spans:
        if len(tokens) != 1 or start > lengths[slot]:
            raise ValueError(
                f"slot {slot} takes one token at 0 to {lengths[slot]}, not {len(tokens)} at {start}"
            )


def overflowed(logits: Tensor) -> list[int]:
    """The rows that met NaN or infinity. Either spreads to every logit of its row, so one column tells."""
    return np.flatnonzero(~np.isfinite(logits.numpy()[:, 0])).tolist()


def pick_rows(logits: Tensor, rows: list[int]) -> Rows:
    """Contiguous copies of some rows of the library's logits, which lie in memory as [vocabulary, rows]."""
    count, vocabulary = logits.shape
    if logits.stride(1) == 1 or 8 * len(rows) <= count:
        return np.ascontiguousarray(logits.numpy()[rows])
    # Shuffling the channels of a single channels-last pixel is a transposition, and torch has a SIMD kernel
    # for it that takes a quarter of the time of `contiguous()`.
    pixel = logits.T.contiguous().view(1, 1, 1, -1).permute(0, 3, 1, 2)
    every_row = torch.channel_shuffle(pixel, vocabulary).reshape(count, vocabulary).numpy()
    return [every_row[row] for row in rows]


def in_pieces(logits: Tensor) -> Iterator[Logits]:
    for piece in logits.split(_SCORE_ROWS):
        yield np.asarray(pick_rows(piece, list(range(len(piece)))))
