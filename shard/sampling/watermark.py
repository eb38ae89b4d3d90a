"""The watermark of Kirchenbauer et al., with the key and the generator that TGI's detectors assume."""

from dataclasses import dataclass

import numpy as np

from shard.sampling.filters import Floats

_HASH_KEY = 15485863


@dataclass(frozen=True)
class Watermark:
    gamma: float  # the share of the vocabulary that is favoured at each step
    delta: float  # by this many logits

    def apply(self, logits: Floats, previous_token: int) -> None:
        import torch  # only its permutation matches a detector's

        generator = torch.Generator().manual_seed(_HASH_KEY * previous_token)
        permutation = torch.randperm(len(logits), generator=generator).numpy()
        logits[permutation[: int(self.gamma * len(logits))]] += np.float32(self.delta)
