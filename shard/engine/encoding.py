"""The engine of a task that generates nothing: it holds no state, and each call is one forward pass."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from shard.backends.base import Encoder, Rows, Window
from shard.engine.device import Device
from shard.model.architecture import Embedding
from shard.types import LimitError, Limits, SetupError, ShardStats

_PASS_TOKENS = 512  # a call may take the device's time-out once for each so many


class Encoding:
    def __init__(self, encoder: Encoder, embedding: Embedding, device: Device) -> None:
        self.capabilities = shape = encoder.capabilities
        self.limits = Limits(shape.slots, shape.max_prompt_tokens, shape.slot_length)
        self.device, self._encoder = device, encoder
        self._token_types = embedding.types_read

    def check(self) -> None:
        """Each graph runs once here, so that a fault ends the start and no request waits for a first run."""
        probe = np.stack([np.arange(3) % self.capabilities.vocab_size, np.zeros(3)]).astype(np.int32)
        if not np.isfinite(self._encoder.warmup(probe)).all():
            raise SetupError(
                f"The encoder computes NaN or infinity in {self.capabilities.dtype}",
                "use --dtype float32; if that fails too, the weights are damaged.",
            )

    def stats(self) -> ShardStats:
        return ShardStats(self.limits.slots, 0, 0, 0, 0, 0, self.device.busy_seconds, False, [])

    def encode(self, windows: Sequence[Window]) -> list[Rows]:
        longest, vocab_size = self.limits.max_input_tokens, self.capabilities.vocab_size
        if not windows or not all(0 < window.shape[1] <= longest for window in windows):
            raise LimitError(f"A call needs at least one window, and each from 1 to {longest} tokens")
        if not all(0 <= window[0].min() <= window[0].max() < vocab_size for window in windows):
            raise LimitError(f"The token ids in a window must be from 0 to {vocab_size - 1}")
        if (types := self._token_types) and not all(
            0 <= window[1].min() <= window[1].max() < types for window in windows
        ):
            raise LimitError(f"The token types in a window must be from 0 to {types - 1}")
        passes = math.ceil(sum(window.shape[1] for window in windows) / _PASS_TOKENS)
        return self.device.submit("the encoder", partial(self._encoder.encode, windows), passes).result()
