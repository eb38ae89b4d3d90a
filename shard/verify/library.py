"""Reaches every bucket of the library engine."""

from functools import partial

from torch import Tensor

from shard.backends.neuron.library.continuous import ContinuousBackend
from shard.backends.neuron.library.layout import Buckets
from shard.backends.neuron.library.static import StaticBackend
from shard.verify.probe import Probe


class LibraryTour:
    def __init__(self, probe: Probe, backend: ContinuousBackend | StaticBackend, buckets: Buckets) -> None:
        self.journal = probe
        self._probe, self._backend, self._buckets = probe, backend, buckets
        self.graphs = [f"{kind}-{size}" for kind, sizes in buckets._asdict().items() for size in sizes]
        forward = backend._forward

        def timed(ids: Tensor, cache_ids: Tensor, start_ids: Tensor) -> Tensor:
            with probe.timing(self._graph_for(ids.shape[1], int(cache_ids.max()))):
                return forward(ids, cache_ids, start_ids)

        backend._forward = timed

    def run(self) -> None:
        probe = self._probe
        probe.warm_up()
        probe.fill_every_slot()
        if probe.capabilities.prompt_logits:
            probe.score()
        for size in sorted({*self._buckets.prompt, *self._buckets.decode}):
            if size in self._buckets.prompt:
                self._fill(size)
            if size in self._buckets.decode:
                self._fill(max(size - 2, 1))
                probe.decode(probe.slots)
                probe.decode([0])

    def _fill(self, count: int) -> None:
        """Unlike a prefill, this may be longer than --max-input-tokens, as the last bucket is."""
        self._probe.lengths[0] = 0
        spans = self._probe.spans([0], count)
        fill = partial(self._backend.fill_bucket, 0, spans[0].tokens)
        self._probe.observe(f"a prompt of {count} tokens", spans, lambda: fill()[None])

    def _graph_for(self, width: int, last_position: int) -> str:
        """The library does not say which graph it takes, so this repeats its rule: the smallest that fits."""
        prompt, decode = self._buckets
        if width > 1 and prompt:
            return f"prompt-{next((size for size in prompt if size >= width), prompt[-1])}"
        return f"decode-{next(size for size in decode if size > last_position)}"
