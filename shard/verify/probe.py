"""Feeds known texts to a back end's slots, and records which graphs gave which logits."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from shard.backends import logits
from shard.backends.base import Backend, Logits, Span
from shard.text import Vocabulary
from shard.verify.reference import Place
from shard.verify.texts import make_text

_SHORT_PROMPT = 12  # tokens
_ROWS_KEPT = 4  # of one slot in one call, which bounds the memory


@dataclass
class Observation:
    """One call of the back end, with the calls before it that gave no logits."""

    action: str
    graphs: list[str]
    rows: list[tuple[int, Place, Logits]] = field(default_factory=list)  # each with its slot
    own_error: float = 0.0  # where the engine was compared with itself


class Probe:
    """Slot 0 takes the long text, whose prefixes reach every bucket. The others each have a short one."""

    def __init__(self, backend: Backend, vocabulary: Vocabulary) -> None:
        self.backend, self.capabilities = backend, backend.capabilities
        self.slots = range(self.capabilities.slots)
        self.observations: list[Observation] = []
        self.seconds: dict[str, list[float]] = {}
        self.running: str | None = None  # the graph that has started and not returned
        size, length = self.capabilities.vocab_size, self.capabilities.slot_length
        self.texts = [make_text(vocabulary, size, slot, length) for slot in self.slots]
        self.lengths = [0] * len(self.slots)
        self.adapters = [0] * len(self.slots)
        self._graphs: list[str] = []

    @contextmanager
    def timing(self, graph: str) -> Iterator[None]:
        self._graphs.append(graph)
        self.running, started = graph, time.perf_counter()
        yield
        self.seconds.setdefault(graph, []).append(time.perf_counter() - started)
        self.running = None

    def start_afresh(self) -> None:
        """Forget the calls so far. Those of a warm-up are slow, and their results are not compared."""
        self.seconds, self._graphs = {}, []

    def spans(self, slots: Iterable[int], count: int) -> list[Span]:
        """The next tokens of those of the slots that have room for them."""
        starts = ((slot, self.lengths[slot]) for slot in slots)
        return [
            Span(slot, start, self.texts[slot][start : start + count])
            for slot, start in starts
            if start + count <= self.capabilities.slot_length
        ]

    def observe(
        self, action: str, spans: Sequence[Span], call: Callable[[], logits.Logits], wanted: int = 1
    ) -> None:
        """`call` writes the spans, and returns the logits after the last `wanted` tokens of each."""
        if not spans:
            return
        given, rows = call(), []
        for index, (slot, start, tokens) in enumerate(spans):
            end = self.lengths[slot] = start + len(tokens)
            for row in np.unique(np.linspace(0, wanted - 1, _ROWS_KEPT).round().astype(int)).tolist():
                place = Place(self.texts[slot], end - wanted + row, self.adapters[slot])
                rows.append((slot, place, np.array(given[index * wanted + row])))
        self.note(action).rows = rows

    def note(self, action: str) -> Observation:
        self.observations.append(Observation(action, list(dict.fromkeys(self._graphs))))
        self._graphs = []
        return self.observations[-1]

    def prefill(self, slot: int, count: int) -> None:
        self.lengths[slot] = 0
        spans = self.spans([slot], count)
        self.observe(f"a prompt of {count} tokens", spans, lambda: self.backend.prefill(spans))

    def decode(self, slots: Iterable[int]) -> None:
        if spans := self.spans(slots, 1):
            action = f"a step of {len(spans)} slots up to position {max(span.start for span in spans)}"
            self.observe(action, spans, lambda: self.backend.decode(spans))

    def fill_every_slot(self) -> None:
        """Prompts of uneven lengths, and then two steps, the second of which reads what the first wrote."""
        longest = min(_SHORT_PROMPT, self.capabilities.max_prompt_tokens, self.capabilities.slot_length // 4)
        for slot in self.slots:
            self.prefill(slot, max(longest - slot % 3, 1))
        self.decode(self.slots)
        self.decode(reversed(self.slots))

    def score(self) -> None:
        """The logits after every token of a prompt, as prompt logprobs need them."""
        self.lengths[0] = 0
        spans = self.spans([0], count := min(_SHORT_PROMPT, self.capabilities.max_prompt_tokens))
        action = f"the logits of all {count} tokens of a prompt"
        self.observe(action, spans, lambda: np.concatenate(list(self.backend.score(spans[0]))), count)
