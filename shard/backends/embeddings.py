"""An encoder's embeddings, which the host sums for either engine."""

import torch
from loguru import logger
from torch import Tensor

from shard.backends.base import Window
from shard.checkpoint.reader import Weights
from shard.checkpoint.spec import ModelSpec


class Embeddings:
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        def table(role: str) -> Tensor:
            """A copy, so that nothing reads the file later."""
            return weights.read(None, role).clone()

        embedding = spec.outline.embedding
        self._padding, self._scale, self._words = embedding.padding_id, embedding.scale, table("embedding")
        self._positions = table("position") if embedding.positions else None
        self._types = table("token_type") if embedding.token_types else None
        if spec.task.scoring and not spec.task.pools and not weights.read(None, "head_bias").any():
            logger.warning(
                f"The bias of the {spec.task.scoring.head_name} is exactly zero, as it is before any "
                f"training. If the answers look random, fine-tune the model for {spec.task.title}."
            )

    def of(self, window: Window) -> Tensor:
        """[tokens, hidden size] in float32, before the first norm."""
        ids, types = torch.tensor(window[:2], dtype=torch.int64)
        positions, padding = torch.arange(len(ids)), self._padding
        if padding is not None:  # RoBERTa does not count its padding token, and has only one token type
            positions = (ids != padding).cumsum(0) * (ids != padding) + padding
            types.zero_()
        summed = self._words[ids].float().mul_(self._scale)
        if self._types is not None:
            summed += self._types[types]
        return summed if self._positions is None else summed.add_(self._positions[positions])
