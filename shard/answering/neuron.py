"""The encoder's compiled graphs on one NeuronCore."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from shard.answering.model import EncoderModel
from shard.answering.shapes import EncoderRecord, assign
from shard.answering.weights import Weights
from shard.answering.windows import Logits, Window
from shard.backends.neuron.failures import explained
from shard.backends.neuron.native.compiling import open_sdk
from shard.backends.neuron.native.device import as_fed, load_device
from shard.backends.neuron.native.profile import ENGINE
from shard.backends.neuron.native.record import check_neffs
from shard.backends.neuron.native.shapes import Shape
from shard.backends.neuron.native.weights import TORCH_TYPES
from shard.backends.neuron.runtime import runtime_environment
from shard.config import ShardConfig


class NeuronEncoder:
    def __init__(self, model: EncoderModel, config: ShardConfig) -> None:
        assert config.compiled_dir is not None
        folder = Path(config.compiled_dir)
        record = EncoderRecord.read(folder)
        record.check_suits(config)
        graphs = record.graphs
        check_neffs(graphs, folder)
        self._weights, self._size = Weights(model, config.model_dir), model.hidden_size
        self._dtype = getattr(torch, config.dtype)
        resident = (
            (name, [self._weights[name].to(TORCH_TYPES[spec.dtype])])
            for name, role, spec in graphs[0].inputs
            if role == "weight"
        )
        open_sdk(config)
        with explained(config, ENGINE), runtime_environment(config):
            self._device = load_device(config, graphs, folder, resident)
        self.shapes: list[Shape] = self._device.shapes

    def encode(self, windows: Sequence[Window]) -> list[Logits]:
        results: dict[int, Logits] = {}
        for shape, numbers in assign([window.shape[1] for window in windows], self.shapes):
            results.update(zip(numbers, self.run(shape, [windows[at] for at in numbers]), strict=True))
        return [results[number] for number in range(len(windows))]

    def run(self, shape: Shape, windows: Sequence[Window]) -> list[Logits]:
        embeddings = torch.zeros(shape.width, shape.rows, self._size, dtype=self._dtype)
        lengths = np.ones(shape.rows, np.int32)  # a spare row sees one token, so that its softmax is sound
        for row, window in enumerate(windows):
            lengths[row] = count = window.shape[1]
            embeddings[:count, row] = self._weights.embed(window)
        outputs = self._device.run(shape, {"embeddings": as_fed(embeddings), "lengths": lengths}, -1)
        logits = torch.stack(outputs, 2).numpy()  # a copy, which the next call leaves alone
        return [logits[: lengths[row], row] for row in range(len(windows))]
