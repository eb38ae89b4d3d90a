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
from shard.verify.streamed import StreamedDecoder, Text

_ROWS_AT_ONCE = 128


class Place(NamedTuple):
    """The token that some logits follow."""

    text: Text
    position: int
    adapter: int = 0  # as in a ForwardSpan
    is_long: bool = False  # likewise. Some place of that text then lies past the short length


def expected_logits(config: ShardConfig, places: Sequence[Place]) -> Iterator[Rows]:
    """A row for each place, in order."""
    spec, folder = ModelSpec.read(config.model_dir), Path(config.model_dir)
    model = spec.streamed_architecture
    if model is None:
        yield from _from_transformers(config, spec, places)
        return
    if not places:
        return
    is_adapted = any(place.adapter for place in places)
    adapters = open_adapters(config.lora_adapters, model) if is_adapted else ()
    decoder, needed = StreamedDecoder(model, folder, list(map(read_factors, adapters))), _needed(places)
    given = decoder.final_states(list(needed.values()), [adapter for _, adapter, _ in needed])
    states = dict(zip(needed, given, strict=True))
    wanted = torch.stack([states[text, adapter, way][position] for text, position, adapter, way in places])
    for some in wanted.split(_ROWS_AT_ONCE):
        yield from decoder.logits(some).numpy()  # no adapter changes the head


def _needed(places: Iterable[Place]) -> dict[tuple[Text, int, bool], Text]:
    """Each text with its adapter, and as much of it as the places reach."""
    ordered = sorted(places, key=attrgetter("position"))
    return {(text, adapter, way): text[: position + 1] for text, position, adapter, way in ordered}


def _from_transformers(config: ShardConfig, spec: ModelSpec, places: Sequence[Place]) -> list[Rows]:
    """The CPU back end runs a family that it does not know through transformers."""
    length = config.max_total_tokens
    plain = replace(config, backend="cpu", dtype="float32", max_batch_size=1, max_input_tokens=length)
    backend, wanted, rows = forwarding(load_cpu(plain, spec)), set(places), {}
    for (text, _, _), start in _needed(places).items():
        for position, row in enumerate(scored_rows(backend, ForwardSpan(0, 0, start))):
            if Place(text, position) in wanted:
                rows[Place(text, position)] = row.copy()
    return [rows[place] for place in places]
