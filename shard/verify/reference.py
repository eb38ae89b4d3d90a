"""What the logits should be: from the streamed decoder or, for the other families, from transformers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import torch

from shard.backends.base import ForwardSpan, Rows
from shard.backends.cpu.loading import load_cpu
from shard.backends.whole_prompts import forwarding, scored_rows
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.lora.adapter import open_adapters
from shard.lora.factors import read_factors
from shard.verify.report import streamed_architecture
from shard.verify.streamed import StreamedDecoder, Text

_ROWS_AT_ONCE = 128


class Place(NamedTuple):
    """The token that some logits follow."""

    text: Text
    position: int
    adapter: int = 0  # as in a ForwardSpan


def expected_logits(config: ShardConfig, places: Sequence[Place]) -> Iterator[Rows]:
    """A row for each place, in order."""
    spec, folder = ModelSpec.read(config.model_dir), Path(config.model_dir)
    model = streamed_architecture(spec)
    if model is None:
        yield from _from_transformers(config, spec, places)
        return
    adapters = open_adapters(config.lora_adapters, model)
    states = {}
    for number in {place.adapter for place in places}:
        decoder = StreamedDecoder(model, folder, read_factors(adapters[number - 1]) if number else ())
        needed = _needed(place for place in places if place.adapter == number)
        states[number] = dict(zip(needed, decoder.final_states(list(needed.values())), strict=True))
    wanted = torch.stack([states[adapter][text][position] for text, position, adapter in places])
    for some in wanted.split(_ROWS_AT_ONCE):
        yield from decoder.logits(some).numpy()  # no adapter changes the head


def _needed(places: Iterable[Place]) -> dict[Text, Text]:
    """Each text, and as much of it as the places reach."""
    return {text: text[: position + 1] for text, position, _ in sorted(places, key=attrgetter("position"))}


def _from_transformers(config: ShardConfig, spec: ModelSpec, places: Sequence[Place]) -> list[Rows]:
    """The CPU back end runs a family that it does not know through transformers."""
    length = config.max_total_tokens
    plain = replace(config, backend="cpu", dtype="float32", max_batch_size=1, max_input_tokens=length)
    backend, wanted, rows = forwarding(load_cpu(plain, spec)), set(places), {}
    for text, start in _needed(places).items():
        for position, row in enumerate(scored_rows(backend, ForwardSpan(0, 0, start))):
            if Place(text, position) in wanted:
                rows[Place(text, position)] = row.copy()
    return [rows[place] for place in places]
