"""Turns spans into calls of a back end, whether it has `forward` or only the five older methods."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from shard.backends.base import SCORED_ROWS, Backend, ForwardBackend, ForwardSpan, Span
from shard.backends.columns import Columns
from shard.backends.logits import Logits
from shard.backends.shortlists import Ask, ShortlistBackend, Shortlists
from shard.engine.device import Call, Device
from shard.sampling.sampler import likeliest_of, logprobs_of

_TOKENS_A_PASS = 512  # a forward may take the device's time-out once for each so many


class Scores(NamedTuple):
    """For each prompt token that follows one of a span's, and only the last row of the span's logits."""

    logprobs: list[float]
    likeliest: list[list[tuple[int, float]]]
    logits: Logits


class Runner:
    """`release` may be called from any thread, and the rest only from the device's."""

    def __init__(self, backend: Backend, device: Device) -> None:
        self._backend = cast(ForwardBackend, backend)
        self._appends = backend.capabilities.appends
        self._shortlisting = backend if isinstance(backend, ShortlistBackend) else None
        self.may_shortlist = self._shortlisting is not None
        self._device = device

    def step(self, spans: list[ForwardSpan], asks: list[Ask | None], ahead: bool) -> Call[Logits]:
        """Run a step at once or, if `ahead`, as soon as the device's thread has finished this job."""
        lister = self._shortlisting
        work = partial(lister.step, spans, asks) if lister else self._forward(spans, self._backend.decode)
        return self._device.submit("decode", work) if ahead else self._device.run_now("decode", work)

    def prompts(self, spans: list[ForwardSpan]) -> Logits:
        passes = sum(1 + len(span.tokens) // _TOKENS_A_PASS for span in spans)
        return self._device.run_now("prefill", self._forward(spans, self._backend.prefill), passes).result()

    def score(self, span: ForwardSpan, prompt: list[int], top_n: int = 0) -> Scores:
        def work() -> Scores:
            pieces = (
                (self._backend.forward([piece]) for piece in _scored_pieces(span))
                if self._appends
                else self._backend.score(Span(*span[:3]))
            )
            logprobs: list[float] = []
            likeliest: list[list[tuple[int, float]]] = []
            for piece in pieces:
                rows = np.stack([piece[row] for row in range(len(piece))])
                first = span.start + len(logprobs) + 1
                logprobs += logprobs_of(rows, prompt[first : first + len(rows)])
                likeliest += likeliest_of(rows[: len(prompt) - first], top_n) if top_n else []
            return Scores(logprobs, likeliest, rows[-1:].copy())

        return self._device.run_now("prefill", work, 1 + len(span.tokens) // _TOKENS_A_PASS).result()

    def rows(self, logits: Logits, indices: list[int]) -> Iterable[NDArray[np.float32]]:
        """Rows that are still on the device are fetched together, under its watchdog."""
        if isinstance(logits, np.ndarray | Columns) or not indices:
            return (logits[index] for index in indices)

        def fetch() -> Iterable[NDArray[np.float32]]:
            return logits.fetch(indices) if isinstance(logits, Shortlists) else [logits[at] for at in indices]

        return self._device.run_now("reading logits", fetch).result()

    def copy(self, source: int, target: int, length: int) -> None:
        self._device.run_now("copy", partial(self._backend.copy, source, target, length)).result()

    def release(self, slot: int) -> None:
        # The device takes jobs in order, so this precedes the job that gives the slot away again.
        self._device.submit("release", partial(self._backend.release, slot))

    def _forward(
        self, spans: list[ForwardSpan], older: Callable[[Sequence[Span]], Logits]
    ) -> Callable[[], Logits]:
        if self._appends:
            return partial(self._backend.forward, spans)
        return partial(older, [Span(span.slot, span.start, span.tokens) for span in spans])


def _scored_pieces(span: ForwardSpan) -> list[ForwardSpan]:
    pieces = [(at, span.tokens[at : at + SCORED_ROWS]) for at in range(0, len(span.tokens), SCORED_ROWS)]
    return [span._replace(start=span.start + at, tokens=tokens, wanted=len(tokens)) for at, tokens in pieces]
