"""From a config to an encoder that has shown that it works."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from shard.answering.model import EncoderModel
from shard.answering.windows import Logits, Window
from shard.config import ShardConfig
from shard.types import SetupError


class Encoder(Protocol):
    def encode(self, windows: Sequence[Window]) -> list[Logits]:
        """What a window gets does not depend on the others."""


def load_encoder(config: ShardConfig) -> Encoder:
    """Each graph runs once here, so that a fault ends the start and no request waits for a first run."""
    model = EncoderModel.read(config.model_dir)
    probe = np.stack([np.arange(3) % model.vocab_size, np.zeros(3)]).astype(np.int32)
    encoder: Encoder
    if config.backend == "cpu":
        from shard.answering.cpu import CpuEncoder

        encoder = CpuEncoder(model, config)
        logits = encoder.encode([probe])
    else:
        from shard.answering.neuron import NeuronEncoder

        encoder = neuron = NeuronEncoder(model, config)
        logits = [neuron.run(shape, [probe])[0] for shape in neuron.shapes]
    if not np.isfinite(logits).all():
        raise SetupError(
            f"The encoder computes NaN or infinity in {config.dtype}",
            "use --dtype float32; if that fails too, the weights are damaged.",
        )
    return encoder
