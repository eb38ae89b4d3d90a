"""Feeds known texts to a back end's slots, and records which graphs gave which logits."""

import random
import statistics
import time
import timeit
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from shard.backends.base import Backend, ForwardBackend, ForwardSpan, Logits, Rows
from shard.backends.by_slot import BySlot
from shard.backends.whole_prompts import scored_rows
from shard.system.progress import report
from shard.text import Vocabulary
from shard.verify.reference import Place
from shard.verify.streamed import Text

ADAPTED_TOKENS = 12  # of the first text, which each adapter is given
_STEPS_TIMED = 9
_SHORT_PROMPT = 12  # tokens
SHORT_TEXT = 32  # the most that a slot beside the first comes to hold
_ROWS_KEPT = 4  # of one slot in one call, which bounds the memory
_PARTS = (
    "A baker|Doctors|Every sailor|Her uncle|Monks|Our teacher|Some children|The mayor|Two farmers|You",
    "bought|carried|counted|found|hid|lost|painted|sold|weighed",
    "three|seven|twelve|40|65|a few|many|no",
    "apples|bells|books|candles|horses|letters|maps|ropes|violins",
    "at the market|before dawn|behind the mill|in Lisbon|last winter|near the harbour|on Monday",
)
_ENDINGS = (". ", ". ", ", and nobody knew why. ", ", as the law required. ", ".\n")
_LEAST_WORDS = len(_PARTS)  # in a sentence


@dataclass
class Observation:
    """One call of the back end, with the calls before it that gave no logits."""

    action: str
    graphs: list[str]
    rows: list[tuple[int, Place, Rows]] = field(default_factory=list)  # each with its slot
    own_error: float = 0.0  # where the tour has made the comparison itself
    worst_at: tuple[int, int] | None = None  # the slot and the position of that error, if against a reference


class Journal:
    """Which graphs ran in which call, and for how long."""

    def __init__(self) -> None:
        self.observations: list[Observation] = []
        self.seconds: dict[str, list[float]] = {}
        self.running: str | None = None  # the graph that has started and not returned
        self.latest: str | None = None  # the last that started
        self._graphs: list[str] = []
        self._calls = 0
        self._stages_done, self._stages = 0, 0

    def expect_stages(self, count: int) -> None:
        """For showing the tour's progress."""
        self._stages_done, self._stages = 0, count

    def end_stage(self) -> None:
        self._stages_done += 1

    @contextmanager
    def timing(self, graph: str) -> Iterator[None]:
        self.suspect(graph)
        self._calls += 1
        report(self._stages_done, self._stages, "stages" * bool(self._stages), f"call {self._calls}, {graph}")
        self.running, self.latest, started = graph, graph, time.perf_counter()
        yield
        self.seconds.setdefault(graph, []).append(time.perf_counter() - started)
        self.running = None

    def suspect(self, graph: str) -> None:
        """It has a hand in the next observation."""
        self._graphs.append(graph)

    def note(self, action: str) -> Observation:
        self.observations.append(Observation(action, list(dict.fromkeys(self._graphs))))
        self._graphs = []
        return self.observations[-1]


class Probe(Journal):
    """Slot 0 takes the long text, whose prefixes reach every bucket. The others each have a short one."""

    def __init__(
        self, backend: Backend | ForwardBackend, texts: list[Text], columns: np.ndarray | None = None
    ) -> None:
        """Only the `columns` of each row are kept."""
        super().__init__()
        self.backend, self.capabilities = BySlot(backend), backend.capabilities
        self.slots = self.backend.slots_for(min(SHORT_TEXT, self.capabilities.slot_length))
        self.texts, self._columns = texts, slice(None) if columns is None else columns
        self.lengths = [0] * len(self.slots)
        self.adapters = [0] * len(self.slots)

    def warm_up(self) -> None:
        """Its calls are slow and their results are not compared, so they are forgotten."""
        self.backend.warmup()
        self.seconds, self._graphs = {}, []

    def spans(
        self, slots: Iterable[int], count: int, wanted: int = 1, is_step: bool = False
    ) -> list[ForwardSpan]:
        """The next tokens of those of the slots that have room for them."""
        starts = ((slot, self.lengths[slot]) for slot in slots)
        return [
            ForwardSpan(
                slot, start, self.texts[slot][start : start + count], wanted, is_step, self.adapters[slot]
            )
            for slot, start in starts
            if start + count <= min(len(self.texts[slot]), self.capabilities.slot_length)
        ]

    def observe(self, action: str, spans: Sequence[ForwardSpan], given: Logits, most: int = 0) -> None:
        """The spans have been written, and `given` has their wanted logits. `most` bounds the spans kept."""
        rows, first, kept = [], 0, _evenly(len(spans), most or len(spans))
        for number, span in enumerate(spans):
            end = self.lengths[span.slot] = span.start + len(span.tokens)
            for row in _evenly(span.wanted, _ROWS_KEPT) if number in kept else ():
                place = Place(
                    self.texts[span.slot], end - span.wanted + row, span.adapter, self.backend.is_long(span)
                )
                rows.append((span.slot, place, np.array(given[first + row][self._columns])))
            first += span.wanted
        self.note(action).rows = rows

    def prefill(self, slot: int, count: int) -> None:
        self.lengths[slot] = 0
        spans = self.spans([slot], count)
        self.observe(f"a prompt of {count} tokens", spans, self.backend.forward(spans))

    def decode(self, slots: Iterable[int]) -> None:
        if spans := self.spans(slots, 1, is_step=True):
            action = f"a step of {len(spans)} slots up to position {max(span.start for span in spans)}"
            self.observe(action, spans, self.backend.forward(spans))

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.backend.release(slot)
            self.lengths[slot] = 0

    def fill_every_slot(self) -> None:
        """Prompts of uneven lengths, and then two steps, the second of which reads what the first wrote."""
        longest = min(_SHORT_PROMPT, self.capabilities.max_prompt_tokens, self.capabilities.slot_length // 4)
        for slot in self.slots:
            self.prefill(slot, max(longest - slot % 3, 1))
        self.decode(self.slots)
        self.decode(reversed(self.slots))

    def time_steps(self) -> float:
        """The median seconds of a step of every slot, as the engine would wait for it. It ends the tour."""
        self.backend.forward([ForwardSpan(slot, 0, self.texts[slot][:1]) for slot in self.slots])
        steps = [ForwardSpan(slot, 1, self.texts[slot][1:2], is_step=True) for slot in self.slots]
        return statistics.median(
            timeit.repeat(lambda: self.backend.forward(steps), number=1, repeat=_STEPS_TIMED)
        )

    def score(self) -> None:
        """The logits after every token of a prompt, as prompt logprobs need them."""
        self.lengths[0] = 0
        count = min(_SHORT_PROMPT, self.capabilities.max_prompt_tokens)
        spans = self.spans([0], count, count)
        action = f"the logits of all {count} tokens of a prompt"
        self.observe(action, spans, list(scored_rows(self.backend, spans[0])))


def _evenly(count: int, most: int) -> list[int]:
    """Some of so many numbers, with the first and the last."""
    return sorted({round(number) for number in np.linspace(0, count - 1, most).tolist()})


def make_text(vocabulary: Vocabulary, vocab_size: int, number: int, length: int) -> Text:
    """Seeded sentences, since a trained model amplifies rounding on random tokens far more than on language.

    Neighbouring numbers give texts that differ from their first word on.
    """
    chance = random.Random(number)
    subjects, *others = (part.split("|") for part in _PARTS)
    text = ""
    for count in range(length // _LEAST_WORDS + 1):
        subject = chance.choice(subjects) if count else subjects[number % len(subjects)]
        text += " ".join([subject, *map(chance.choice, others)]) + chance.choice(_ENDINGS)
    return tuple(token % vocab_size for token in islice(cycle(vocabulary.encode(text) or [0]), length))
