"""What both ways of batching need around a call: checks before it, and usable logits after it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shard.backends.base import SCORED_ROWS, Capabilities, Logits, Rows, Span
from shard.backends.columns import Columns, are_few
from shard.backends.guard import check_prompts, check_spans
from shard.types import RequestError

# The library's model: (input_ids, cache_ids, start_ids) -> logits.
Forward = Callable[[Tensor, Tensor, Tensor], Tensor]


def copying(forward: Forward) -> Forward:
    """Logits are still read during the next call, and the runtime does not promise each a new buffer."""
    return lambda ids, cache_ids, start_ids: forward(ids, cache_ids, start_ids).clone()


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


def pick_rows(logits: Tensor, rows: list[int]) -> Logits:
    """Some rows of the library's logits, which lie in memory as [vocabulary, rows]."""
    if logits.stride(1) == 1 or are_few(len(rows), len(logits)):
        return np.ascontiguousarray(logits.numpy()[rows])
    table = logits.T.contiguous()
    return Columns(table.numpy(), rows, partial(_transpose, table))


def _transpose(table: Tensor) -> Rows:
    # Shuffling the channels of a single channels-last pixel is a transposition, and torch has a SIMD kernel
    # for it that takes a quarter of the time of `contiguous()`.
    pixel = table.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixel, len(table)).reshape(-1, len(table)).numpy()


def in_pieces(logits: Tensor) -> Iterator[Rows]:
    for piece in logits.split(SCORED_ROWS):
        yield np.asarray(pick_rows(piece, list(range(len(piece)))))
