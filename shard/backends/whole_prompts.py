"""Gives `forward` to a back end that takes only whole prompts, so that no caller tells the two apart."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import cast

from shard.backends.base import SCORED_ROWS, Backend, ForwardBackend, ForwardSpan, Logits, Rows, Span


def forwarding(backend: Backend | ForwardBackend) -> ForwardBackend:
    if backend.capabilities.appends:
        return cast(ForwardBackend, backend)
    return WholePrompts(cast(Backend, backend))


def scored_rows(backend: ForwardBackend, span: ForwardSpan) -> Iterator[Rows]:
    """Write the span, and yield the logits after each of its tokens. Few are held at once."""
    size = SCORED_ROWS if backend.capabilities.appends else len(span.tokens)
    for at in range(0, len(span.tokens), size):
        tokens = span.tokens[at : at + size]
        logits = backend.forward([span._replace(start=span.start + at, tokens=tokens, wanted=len(tokens))])
        yield from (logits[row] for row in range(len(tokens)))


class WholePrompts:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.capabilities = backend.capabilities

    def warmup(self) -> None:
        self.backend.warmup()

    def forward(self, spans: Sequence[ForwardSpan]) -> Logits:
        plain = [Span(span.slot, span.start, span.tokens) for span in spans]
        if spans[0].is_step:
            return self.backend.decode(plain)
        if spans[0].wanted > 1:
            return _InOrder(self.backend.score(plain[0]), spans[0].wanted)
        return self.backend.prefill(plain)

    def release(self, slot: int) -> None:
        self.backend.release(slot)


class _InOrder:
    """The logits of a whole prompt would not fit in memory, so they are computed as they are read."""

    def __init__(self, pieces: Iterator[Rows], count: int) -> None:
        self._rows, self._count, self._read = chain.from_iterable(pieces), count, 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Rows:
        if row != self._read:
            raise ValueError(f"a prompt's logits are read in order, and row {self._read} is next, not {row}")
        logits, self._read = next(self._rows), row + 1
        if self._read == self._count:
            list(self._rows)  # lets the back end finish its call
        return logits
