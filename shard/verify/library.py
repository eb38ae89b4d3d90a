"""Reaches every bucket of the library engine."""

from itertools import cycle, islice

from torch import Tensor

from shard.backends.base import Span
from shard.backends.differences import error_beyond_storage
from shard.backends.neuron.library.continuous import ContinuousBackend
from shard.backends.neuron.library.layout import Buckets
from shard.backends.neuron.library.static import StaticBackend
from shard.verify.probe import Probe


class LibraryTour:
    def __init__(self, probe: Probe, backend: ContinuousBackend | StaticBackend, buckets: Buckets) -> None:
        self.journal = probe
        self._probe, self._backend, self._buckets = probe, backend, buckets
        self.graphs = [f"{kind}-{size}" for kind, sizes in buckets._asdict().items() for size in sizes]

    def run(self, warm_up: bool = False) -> None:
        probe, forward = self._probe, self._backend._forward

        def timed(ids: Tensor, cache_ids: Tensor, start_ids: Tensor) -> Tensor:
            with probe.timing(self._graph_for(ids.shape[1], int(cache_ids.max()))):
                return forward(ids, cache_ids, start_ids)

        sizes = sorted({*self._buckets.prompt, *self._buckets.decode})
        probe.expect_stages(1 + len(sizes))
        self._backend._forward = timed
        try:
            if warm_up:
                probe.warm_up()
            probe.fill_every_slot()
            if probe.capabilities.prompt_logits:
                probe.score()
            for size in sizes:
                probe.end_stage()
                (self._reach if size <= len(probe.texts[0]) else self._reach_beyond_the_text)(size)
        finally:
            self._backend._forward = forward

    def _reach(self, size: int) -> None:
        if size in self._buckets.prompt:
            self._fill(size)
        if size in self._buckets.decode:
            self._fill(max(size - 2, 1))
            self._probe.decode(self._probe.slots)
            self._probe.decode([0])

    def _reach_beyond_the_text(self, size: int) -> None:
        """The library picks a graph by length, and there is no reference for so many tokens.

        So a step from within the text shows whether the prompt wrote the right cache, and a step at the end
        must give the prompt's own logits.
        """
        probe, backend, text = self._probe, self._backend, self._probe.texts[0]
        # The flash kernel may compute in bfloat16 whatever the type is, which the self-check allows for.
        is_coarser = probe.capabilities.dtype != "bfloat16" and any(
            size >= n for n in backend.checked_buckets
        )
        if is_coarser or size > max(self._buckets.prompt, default=0):  # which would take a call a token
            return
        tokens = list(islice(cycle(text), size))
        filled = backend.fill_bucket(0, tokens).copy()
        stepped = backend.decode([Span(0, size - 1, tokens[-1:])])[0]
        error = error_beyond_storage(stepped, filled, probe.capabilities.dtype)
        probe.note(f"a prompt of {size} tokens, and its last as a step").own_error = error
        probe.lengths[0] = len(text) - 1
        probe.suspect(self._graph_for(size, size - 1))
        probe.decode([0])

    def _fill(self, count: int) -> None:
        """Unlike a prefill, this may be longer than --max-input-tokens, as the last bucket is."""
        self._probe.lengths[0] = 0
        spans = self._probe.spans([0], count)
        logits = self._backend.fill_bucket(0, spans[0].tokens)[None]
        self._probe.observe(f"a prompt of {count} tokens", spans, logits)

    def _graph_for(self, width: int, last_position: int) -> str:
        """The library does not say which graph it takes, so this repeats its rule: the smallest that fits."""
        prompt, decode = self._buckets
        if width > 1 and prompt:
            return f"prompt-{next((size for size in prompt if size >= width), prompt[-1])}"
        return f"decode-{next(size for size in decode if size > last_position)}"
