"""Reaches every graph of an encoder, and compares each window's scores or states with a float32 reference."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor

from shard.backends.base import Rows, Window
from shard.backends.differences import relative_error
from shard.backends.neuron.native.encoder import NativeEncoder
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tokenizer import FAST
from shard.verify.probe import Journal, Observation
from shard.verify.streamed import StreamedDecoder

_SHORTEST, _COLUMNS = 8, 128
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
            for call in range(_CALLS):
                # Each row is full in one call and padded in the other.
                rows = [self._cases(shape.width, row, (row + call) % 2 == 1) for row in range(shape.rows)]
                with self.journal.timing(shape.name):
                    outputs = self._encoder.run(shape, [[window for window, _ in row] for row in rows])
                expected = [(number, scores) for number, row in enumerate(rows) for _, scores in row]
                for output, (row, scores) in zip(outputs, expected, strict=True):
                    self._observe(shape.name, row, _compared(output.numpy()), scores)

    def _cases(self, width: int, row: int, is_full: bool) -> list[tuple[Window, Rows]]:
        whole, *padded = probe_lengths(width)
        lengths = [whole if is_full else padded[row % len(padded)]]
        if self._encoder.packs and lengths[0] + padded[-1] <= width:
            lengths.insert(0, padded[-1])
        return list(map(self._case, lengths))

    def _observe(self, graph: str, row: int, given: Rows, expected: Rows) -> None:
        """A head's scores are compared one kind at a time, and states one token at a time."""
        pairs = (given, expected) if self._encoder.packs else (given.T, expected.T)
        error, worst = max(map(relative_error, *pairs)), (row, int(np.abs(given - expected).max(1).argmax()))
        action = f"encoding a window of {len(given)} tokens"
        self.journal.observations.append(Observation(action, [graph], [], error, worst))


def encoder_reference(spec: ModelSpec, folder: str) -> Case:
    tokenizer = Tokenizer.from_file(str(Path(folder, FAST)))
    tokenizer.no_padding()
    model = spec.streamed_architecture
    scores = (
        partial(_streamed, StreamedDecoder(model, Path(folder))) if model else _of_transformers(spec, folder)
    )

    @torch.inference_mode()
    def case(length: int) -> tuple[Window, Rows]:
        tokenizer.enable_truncation(length, strategy="only_second")
        pair = tokenizer.encode("?", _CONTEXT * (length // 10 + 1))
        return np.array([pair.ids, pair.type_ids], np.int32), _compared(scores(pair).numpy())

    return case


def _streamed(decoder: StreamedDecoder, pair: Encoding) -> Tensor:
    return decoder.logits(decoder.final_states([tuple(pair.ids)])[0])


def _of_transformers(spec: ModelSpec, folder: str) -> Callable[[Encoding], Tensor]:
    import transformers

    loader = "AutoModel" if spec.task.pools else spec.task.loaders[0]
    # It would warn of a head that the bare model leaves unread. The weights have been checked already.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        model: Any = getattr(transformers, loader).from_pretrained(folder).float().eval()
    finally:
        transformers.logging.set_verbosity(verbosity)

    def scores(pair: Encoding) -> Tensor:
        ids, types = torch.tensor([[pair.ids], [pair.type_ids]])
        typed = {"token_type_ids": types} if spec.model_type == "bert" else {}
        output = model(ids, **typed, output_hidden_states=False, output_attentions=False, return_dict=True)
        return (
            output[0][0] if spec.task.pools else torch.stack(output.to_tuple(), -1).reshape(len(pair.ids), -1)
        )

    return scores


def _compared(scores: Rows) -> Rows:
    """Evenly spread features, since an artifact holds the reference."""
    return scores[:, :: -(-scores.shape[1] // _COLUMNS)]
