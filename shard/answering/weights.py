"""An encoder's tensors, and the sum of embeddings that the host makes for either back end."""

from pathlib import Path

import torch
from loguru import logger
from torch import Tensor

from shard.answering.model import EncoderModel
from shard.answering.windows import Window
from shard.backends.cpu.checkpoint import TensorReader


class Weights:
    def __init__(self, model: EncoderModel, folder: str) -> None:
        self._model, self._shapes = model, model.shapes()
        self._reader = TensorReader(Path(folder))
        self._names = model.stored_names(self._reader.stored_names, folder)
        self._tables = {name: self[name] for name in model.tables()}
        if not self["head.bias"].any():
            logger.warning(
                "The bias of the answer head is exactly zero, as it is before any training. "
                "If the answers look random, fine-tune the model for question answering."
            )

    def __getitem__(self, name: str) -> Tensor:
        """A copy in float32, so that nothing goes on reading the file."""
        return self._reader.view(self._names[name], *self._shapes[name]).to(torch.float32, copy=True)

    def embed(self, window: Window) -> Tensor:
        """[tokens, hidden size], before the first norm."""
        ids, types = torch.tensor(window, dtype=torch.int64)
        positions, padding = torch.arange(len(ids)), self._model.padding_id
        if padding is not None:  # RoBERTa does not count its padding token, and has only one token type
            positions = (ids != padding).cumsum(0) * (ids != padding) + padding
            types.zero_()
        summed = self._tables["word"][ids]
        if self._model.token_types:
            summed += self._tables["token_type"][types]
        return summed.add_(self._tables["position"][positions])
