"""What the logits should be: from the streamed decoder or, for the other families, from transformers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from shard.backends.base import Logits, Span
from shard.backends.cpu.loading import load_cpu
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.verify.report import streamed_architecture
from shard.verify.streamed import StreamedDecoder, Text

Place = tuple[Text, int]  # a text, and the position of the token that some logits follow

_ROWS_AT_ONCE = 128


def expected_logits(config: ShardConfig, places: Sequence[Place]) -> Iterator[Logits]:
    """A row for each place, in order."""
    spec = ModelSpec.read(config.model_dir)
    ends: dict[Text, int] = {}
    for text, position in places:
        ends[text] = max(ends.get(text, 0), position + 1)
    needed = {text: text[:end] for text, end in ends.items()}
    model = streamed_architecture(spec)
    if model is None:
        yield from _from_transformers(config, spec, needed, places)
        return
    decoder = StreamedDecoder(model, Path(config.model_dir))
    states = dict(zip(needed, decoder.final_states(list(needed.values())), strict=True))
    for some in torch.stack([states[text][position] for text, position in places]).split(_ROWS_AT_ONCE):
        yield from decoder.logits(some).numpy()


def _from_transformers(
    config: ShardConfig, spec: ModelSpec, needed: dict[Text, Text], places: Sequence[Place]
) -> list[Logits]:
    """The CPU back end runs a family that it does not know through transformers."""
    length = config.max_total_tokens
    plain = replace(config, backend="cpu", dtype="float32", max_batch_size=1, max_input_tokens=length)
    backend, wanted, rows = load_cpu(plain, spec), set(places), {}
    for text, start in needed.items():
        for position, row in enumerate(chain.from_iterable(backend.score(Span(0, 0, start)))):
            if (text, position) in wanted:
                rows[text, position] = row.copy()
    return [rows[place] for place in places]
