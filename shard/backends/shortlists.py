"""Logits that stay on a device, of which only a shortlist of each row crosses to the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from shard.backends.base import ForwardSpan, Logits

# A token, the factor of its repetition penalty, and what is then taken from its logit.
Edit = tuple[int, float, float]


class Adjustments(Protocol):
    """What one request does to its logits before it chooses."""

    edits: list[Edit]  # it only grows, and a token's last edit is the one that holds

    def edits_after(self, drafts: Sequence[int]) -> list[list[Edit]]:
        """For each draft, the edits that would follow if it were chosen next."""


class Ask(NamedTuple):
    """How to make the shortlists of one request."""

    scale: float  # 1 / temperature
    adjustments: Adjustments | None = None
    needed: int = 1  # a list is of use only if it is longer than this


@dataclass(frozen=True)
class Shortlists:
    """The best adjusted logits of each row. As Logits, it gives whole rows, which are not adjusted."""

    values: NDArray[np.float32]  # [rows, listed], descending; only some of those that tie with the last
    ids: NDArray[np.intp]  # a reader may reorder those whose values tie
    # [rows, blocks]: the sum of exp((logit - best) * scale) over each block. NaN where a list is not valid.
    masses: NDArray[np.float32]
    vocab_size: int
    fetch: Callable[[Sequence[int]], NDArray[np.float32]]  # several whole rows, in few calls to the device

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, row: int) -> NDArray[np.float32]:
        return self.fetch([row])[0]


@runtime_checkable
class ShortlistBackend(Protocol):
    def step(self, spans: Sequence[ForwardSpan], asks: Sequence[Ask | None]) -> Logits:
        """`forward` for a step, which may answer with Shortlists. A span with no Ask gets no valid list."""
