"""Reaches every graph of an encoder, and compares each window's scores with transformers' in float32."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from shard.backends.base import Rows, Window
from shard.backends.differences import relative_error
from shard.backends.neuron.native.encoder import NativeEncoder
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tokenizer import FAST
from shard.verify.probe import Journal, Observation

_SHORTEST = 8
_CALLS = 2  # of each graph; the second shows whether the first has left anything behind
_CONTEXT = "The harbour was dug in 1871, and ferries now leave it for the islands every forty minutes. "


Case = Callable[[int], tuple[Window, Rows]]  # a window of a given length, and its scores in float32


def probe_lengths(width: int) -> list[int]:
    """A whole window, and some that are padded."""
    return [width, *(max(_SHORTEST, width // part) for part in (2, 3, 4))]


class EncoderTour:
    def __init__(self, encoder: NativeEncoder, case: Case) -> None:
        self.journal, self.graphs = Journal(), [shape.name for shape in encoder.shapes]
        self._encoder, self._case = encoder, cache(case)

    def run(self, warm_up: bool = False) -> None:
        """Each graph has run once as it was loaded, which is all the warming up that it needs."""
        for shape in self._encoder.shapes:
            whole, *padded = probe_lengths(shape.width)
            for call in range(_CALLS):
                # Each row is full in one call and padded in the other.
                lengths = [
                    whole if (row + call) % 2 else padded[row % len(padded)] for row in range(shape.rows)
                ]
                cases = list(map(self._case, lengths))
                with self.journal.timing(shape.name):
                    outputs = self._encoder.run(shape, [window for window, _ in cases])
                for row, (given, (_, expected)) in enumerate(zip(outputs, cases, strict=True)):
                    error = max(map(relative_error, given.T, expected.T))
                    worst = row, int(np.abs(given - expected).max(1).argmax())
                    action = f"encoding a window of {len(given)} tokens"
                    self.journal.observations.append(Observation(action, [shape.name], [], error, worst))


def encoder_reference(spec: ModelSpec, folder: str) -> Case:
    import transformers

    model: Any = getattr(transformers, spec.task.loaders[0]).from_pretrained(folder).float().eval()
    tokenizer = Tokenizer.from_file(str(Path(folder, FAST)))
    tokenizer.no_padding()

    @torch.inference_mode()
    def case(length: int) -> tuple[Window, Rows]:
        tokenizer.enable_truncation(length, strategy="only_second")
        pair = tokenizer.encode("?", _CONTEXT * (length // 10 + 1))
        ids, types = torch.tensor([[pair.ids], [pair.type_ids]])
        typed = {"token_type_ids": types} if spec.model_type == "bert" else {}
        scores = model(ids, **typed, output_hidden_states=False, output_attentions=False, return_dict=True)
        expected = torch.stack(scores.to_tuple(), -1).reshape(len(pair.ids), -1).numpy()
        return np.array([pair.ids, pair.type_ids], np.int32), expected

    return case
