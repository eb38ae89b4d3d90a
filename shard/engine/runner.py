"""The engine's calls of its back end, each made under the device's watchdog."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from shard.backends.base import (
    SCORED_ROWS,
    Backend,
    Expecting,
    ForwardBackend,
    ForwardSpan,
    Logits,
    Rows,
    Spoiling,
)
from shard.backends.columns import Columns
from shard.backends.shortlists import ShortlistBackend, Shortlists
from shard.backends.whole_prompts import forwarding, scored_rows
from shard.engine.device import Call, Device
from shard.engine.sequence import Sequence
from shard.sampling.sampler import likeliest_of, logprobs_of

_TOKENS_A_PASS = 512  # a forward may take the device's time-out once for each so many


class Result(NamedTuple):
    logits: Logits
    # Of a scored piece: for each prompt token that follows one of its own, the logprob and the likeliest.
    scores: tuple[list[float], list[list[tuple[int, float]]]] | None = None
    spoiled: Collection[int] = ()  # the slots whose spans met a NaN


class Runner:
    """`release` and `expect` may be called from any thread, and the rest only from the device's."""

    def __init__(self, backend: Backend | ForwardBackend, device: Device) -> None:
        self._backend, self._device = forwarding(backend), device
        self._shortlisting = backend if isinstance(backend, ShortlistBackend) else None
        self._spoiling = backend if isinstance(backend, Spoiling) else None
        self.expect = backend.expect if isinstance(backend, Expecting) else None
        self.may_shortlist = self._shortlisting is not None
        self.is_paged = backend.capabilities.pool is not None

    def start(self, work: Mapping[Sequence, ForwardSpan], ahead: bool) -> Call[Result]:
        """Run a forward at once or, if `ahead`, as soon as the device's thread has finished this job."""
        make = self._device.submit if ahead else self._device.run_now
        first, spans = next(iter(work)), list(work.values())
        passes = sum(1 + len(span.tokens) // _TOKENS_A_PASS for span in spans if not span.is_step)
        if not spans[0].is_step:
            run = partial(self._score, first, spans[0]) if first.is_scoring else partial(self._forward, spans)
            return make("prefill", run, passes)
        if lister := self._shortlisting:
            asks = [sequence.sampler.ask for sequence in work]
            return make("decode", lambda: Result(lister.step(spans, asks), None, self._spoiled()), 1 + passes)
        return make("decode", partial(self._forward, spans), 1 + passes)

    def rows(self, logits: Logits, indices: list[int]) -> Iterable[Rows]:
        """Rows that are still on the device are fetched together."""
        if isinstance(logits, np.ndarray | Columns) or not indices:
            return (logits[index] for index in indices)

        def fetch() -> Iterable[Rows]:
            return logits.fetch(indices) if isinstance(logits, Shortlists) else [logits[at] for at in indices]

        return self._device.run_now("reading logits", fetch).result()

    def release(self, slot: int) -> None:
        # The device takes jobs in order, so this precedes the job that gives the slot away again.
        self._device.submit("release", partial(self._backend.release, slot))

    def _spoiled(self) -> Collection[int]:
        return self._spoiling.spoiled if self._spoiling else ()

    def _forward(self, spans: list[ForwardSpan]) -> Result:
        return Result(self._backend.forward(spans), None, self._spoiled())

    def _score(self, sequence: Sequence, span: ForwardSpan) -> Result:
        """Its logits are only the last row."""
        prompt, top_n = (
            sequence.prompt,
            min(sequence.request.prefill_top_tokens, sequence.request.top_n_tokens),
        )
        logprobs: list[float] = []
        likeliest: list[list[tuple[int, float]]] = []
        every = scored_rows(self._backend, span)
        while some := list(islice(every, SCORED_ROWS)):
            rows, first = np.stack(some), span.start + len(logprobs) + 1
            if spoiled := self._spoiled():
                return Result(rows[-1:], None, spoiled)
            logprobs += logprobs_of(rows, prompt[first : first + len(rows)])
            likeliest += likeliest_of(rows[: len(prompt) - first], top_n) if top_n else []
        return Result(rows[-1:].copy(), (logprobs, likeliest))
