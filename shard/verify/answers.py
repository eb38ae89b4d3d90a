"""Reference answers: what a float32 run on the host gives for a few short probes.

A decoder's are `text.N` with `logits.N`, a row after each token with only some `columns` of the vocabulary.
An encoder's are `window.LENGTH` with `scores.LENGTH`.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from shard.backends.base import Rows
from shard.backends.neuron.native.shapes import window_widths
from shard.checkpoint.adapter import adapter_files
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.logs import phase
from shard.text import Vocabulary
from shard.verify.answer_files import (
    Arrays,
    cached_answers,
    long_text,
    read_answers,
    stored_answers,
    write_answers,
)
from shard.verify.encoder import encoder_reference, probe_lengths
from shard.verify.probe import ADAPTED_TOKENS, make_text
from shard.verify.reference import Place, Text, expected_logits

_SHORT_TEXTS, _SHORT_TEXT = 4, 36  # for the slots beside the first
_SHORT = "short."
_COLUMNS = 1024  # evenly spread, so that each core's share of the head is among them


def compute_answers(config: ShardConfig, path: Path) -> None:
    with phase("Computing the reference answers on the host"):
        spec = ModelSpec.of(config)
        compute = _of_decoder if spec.task.generates else _of_encoder
        write_answers(compute(config, spec), path)


def find_answers(config: ShardConfig) -> Arrays:
    """With `adapter.N`, the logits of the first text's start under each adapter, which no artifact holds."""
    arrays = stored_answers(config) or read_answers(
        cached_answers(config, lambda to: compute_answers(config, to))
    )
    if not config.lora_adapters:
        return arrays

    text = tuple(arrays["text.0"][:ADAPTED_TOKENS].tolist())

    def compute_adapted(path: Path) -> None:
        numbers = range(1, len(config.lora_adapters) + 1)
        with phase("Computing the adapters' reference answers on the host"):
            named = {f"adapter.{number}": (text, number) for number in numbers}
            logits = _logits(config, named, arrays["columns"])
        write_answers(logits, path)

    files = [path for _, folder in config.lora_adapters for path in adapter_files(folder)]
    probe = text, arrays["columns"].tolist()
    return read_answers(cached_answers(config, compute_adapted, files, probe)) | arrays


class DecoderAnswers:
    def __init__(self, arrays: Arrays) -> None:
        count = sum(name.startswith("text.") for name in arrays)
        self.columns = arrays["columns"]
        self._texts: list[Text] = [tuple(arrays[f"text.{number}"].tolist()) for number in range(count)]
        adapted = self._texts[0][:ADAPTED_TOKENS]
        self._names = {(text, 0): f"logits.{number}" for number, text in enumerate(self._texts)}
        self._names[adapted, 0], self._arrays = "logits.0", arrays
        for name in arrays:
            if name.startswith("adapter."):
                self._names[adapted, int(name.removeprefix("adapter."))] = name

    def texts(self, slots: int) -> list[Text]:
        """One for each slot. Neighbours' differ."""
        first, *short = self._texts
        return [first, *(short[slot % len(short)] for slot in range(slots - 1))]

    def expected(self, places: Sequence[Place]) -> Iterator[Rows]:
        for text, position, adapter, is_long in places:
            whole = self._arrays[name := self._names[text, adapter]]
            yield (whole if is_long else self._arrays.get(_SHORT + name, whole))[position]


def _of_decoder(config: ShardConfig, spec: ModelSpec) -> Arrays:
    vocabulary, size = Vocabulary.load(config.model_dir), spec.outline.vocab_size
    lengths = [long_text(spec, config), *[min(_SHORT_TEXT, config.max_total_tokens)] * _SHORT_TEXTS]
    texts = [make_text(vocabulary, size, number, length) for number, length in enumerate(lengths)]
    arrays: Arrays = {"columns": np.unique(np.linspace(0, size - 1, _COLUMNS).round().astype(np.int32))}
    arrays |= {f"text.{number}": np.array(text, np.int32) for number, text in enumerate(texts)}
    named = {f"logits.{number}": (text, 0) for number, text in enumerate(texts)}
    return arrays | _logits(config, named, arrays["columns"])


def _logits(config: ShardConfig, texts: dict[str, tuple[Text, int]], columns: np.ndarray) -> Arrays:
    """For each text under its adapter, a row after every token. A long one has those of its start too."""
    short, places = ModelSpec.of(config).outline.short_length, {}
    for name, (text, adapter) in texts.items():
        is_long = short is not None and len(text) > short
        places[name] = [Place(text, position, adapter, is_long) for position in range(len(text))]
        if is_long:
            places[_SHORT + name] = [place._replace(is_long=False) for place in places[name][:short]]
    rows = (row[columns] for row in expected_logits(config, [*chain.from_iterable(places.values())]))
    return {name: np.stack([*islice(rows, len(own))]) for name, own in places.items()}


def _of_encoder(config: ShardConfig, spec: ModelSpec) -> Arrays:
    case = encoder_reference(spec, config.model_dir)
    arrays: Arrays = {}
    for length in {length for width in window_widths(config) for length in probe_lengths(width)}:
        arrays[f"window.{length}"], arrays[f"scores.{length}"] = case(length)
    return arrays
