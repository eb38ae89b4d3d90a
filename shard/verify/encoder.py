"""Reaches every graph of an encoder, and compares each window's scores with transformers' in float32."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from shard.backends.base import Rows, Window
from shard.backends.neuron.native.encoder import NativeEncoder
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tokenizer import FAST
from shard.verify.probe import Journal, Observation, relative_error

_CALLS = 2  # of each graph; the second shows whether the first has left anything behind
_CONTEXT = "The harbour was dug in 1871, and ferries now leave it for the islands every forty minutes. "


class EncoderTour:
    def __init__(self, encoder: NativeEncoder, spec: ModelSpec, folder: str) -> None:
        import transformers

        self.journal, self.graphs = Journal(), [shape.name for shape in encoder.shapes]
        self._encoder, self._has_types = encoder, spec.model_type == "bert"
        self._reference: Any = (
            getattr(transformers, spec.task.loaders[0]).from_pretrained(folder).float().eval()
        )
        self._tokenizer = Tokenizer.from_file(str(Path(folder, FAST)))

    def run(self) -> None:
        case = cache(self._case)
        for shape in self._encoder.shapes:
            for call in range(_CALLS):
                # Each row is full in one call and padded in the other.
                cases = [
                    case(shape.width if (row + call) % 2 else max(8, shape.width // (2 + row % 3)))
                    for row in range(shape.rows)
                ]
                with self.journal.timing(shape.name):
                    outputs = self._encoder.run(shape, [window for window, _ in cases])
                for row, (given, (_, expected)) in enumerate(zip(outputs, cases, strict=True)):
                    error = max(map(relative_error, given.T, expected.T))
                    worst = row, int(np.abs(given - expected).max(1).argmax())
                    action = f"encoding a window of {len(given)} tokens"
                    self.journal.observations.append(Observation(action, [shape.name], [], error, worst))

    @torch.inference_mode()
    def _case(self, length: int) -> tuple[Window, Rows]:
        """A window of this length, and what transformers computes for it."""
        self._tokenizer.enable_truncation(length, strategy="only_second")
        pair = self._tokenizer.encode("?", _CONTEXT * (length // 10 + 1))
        ids, types = torch.tensor([[pair.ids], [pair.type_ids]])
        typed = {"token_type_ids": types} if self._has_types else {}
        scores = self._reference(
            ids, **typed, output_hidden_states=False, output_attentions=False, return_dict=True
        )
        expected = torch.stack(scores.to_tuple(), -1).reshape(len(pair.ids), -1).numpy()
        return np.array([pair.ids, pair.type_ids], np.int32), expected
