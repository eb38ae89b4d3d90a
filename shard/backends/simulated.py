"""A stand-in for the Neuron cores beneath the native engine, so that all of the host's work is measured.

Each graph sleeps for what it costs, and answers with logits that are spread as a real model's are.
`python -m shard.backends.simulated CONFIG_JSON COSTS_JSON` serves it.
"""

import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from shard.backends.base import BLOCK, Rows
from shard.backends.costs import Costs
from shard.backends.neuron.native.backend import Head, NativeBackend
from shard.backends.neuron.native.calls import Calls
from shard.backends.neuron.native.device import Device, as_fed
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.loading import capabilities_of
from shard.backends.neuron.native.profile import checked_layout
from shard.backends.neuron.native.shapes import LISTED, Shape, plan_shapes
from shard.backends.neuron.native.weights import TORCH_TYPES
from shard.backends.neuron.native.writers import written
from shard.backends.timed import realistic_logits
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.main import main

_STORED_ROWS = 256
_USUAL_TEMPERATURES = (1.0, 0.7)  # any other stalls the first step that has it
_KEPT_TEMPERATURES = 64
_OVERSLEEP_SECONDS = 3e-4
_POSITION_MARK = 256  # a trunk knows a position only by its cosines
# A chat model is far surer of some tokens than of others, and the unsure ones are those that are fetched.
_MEDIAN_STEEPNESS, _SPREAD, _LEAST_STEEPNESS = 0.95, 0.42, 0.5


class SimulatedCores:
    """A token's logits are one of the stored rows, chosen by the token and its position.

    The shortlists are worked out once for each temperature, so they show no penalties. The host does the
    same work as if they did.
    """

    def __init__(self, layout: Layout, seconds: Mapping[Shape, float], logits: Tensor) -> None:
        self._seconds, self._cores = seconds, layout.cores
        self._dtype = TORCH_TYPES[layout.dtype]
        padding = layout.cores * layout.vocab - logits.shape[1]
        padded = torch.nn.functional.pad(logits.to(self._dtype), (0, padding), value=-math.inf)
        self._logits = padded.view(len(logits), layout.cores, -1).transpose(0, 1).contiguous()
        self._shortlists_at = lru_cache(_KEPT_TEMPERATURES)(self._shortlists)
        for temperature in _USUAL_TEMPERATURES:
            self._shortlists_at(float(np.float32(1 / temperature)))
        # The stored row of each hidden state, and of each row of the last shortlist head.
        self._states, self._listed = np.zeros(layout.states.sizes[0], np.intp), np.zeros(1, np.intp)

    def run(self, shape: Shape, names: Sequence[str], fed: Sequence[Tensor], cores_read: int) -> list[Tensor]:
        done = time.perf_counter() + self._seconds[shape]
        outputs = self._answer(shape, dict(zip(names, fed, strict=True)))
        if (seconds := done - time.perf_counter() - _OVERSLEEP_SECONDS) > 0:
            time.sleep(seconds)
        while time.perf_counter() < done:  # a sleep would overshoot, and the host would get the blame
            os.sched_yield()
        return outputs

    def _answer(self, shape: Shape, fed: dict[str, Tensor]) -> list[Tensor]:
        if shape.kind == "head":
            return [self._rows(self._states[fed["picks"].numpy() + 1])]
        if shape.kind == "pick":
            return [self._rows(self._listed[fed["picks"].numpy()])]
        if shape.kind == "shortlist":
            self._listed = self._states[fed["picks"].numpy() + 1]
            rows = zip(fed["scales"].tolist(), self._listed.tolist(), strict=True)
            return [torch.from_numpy(np.array([self._shortlists_at(scale)[row] for scale, row in rows]))]
        if "embeddings" not in fed:
            return []
        marks = fed["embeddings"][:, 0].float()
        if "rope0" in fed:
            marks = marks + _POSITION_MARK * fed["rope0"][:, 0].float()
        self._states[fed["kept"].numpy()[:, 0]] = marks.numpy().astype(np.intp) % self._logits.shape[1]
        return [torch.zeros(shape.rows, 1)]

    def _shortlists(self, scale: float) -> list[np.ndarray]:
        """Of every stored row, packed as the shortlist head packs them."""
        packed = []
        for by_core in self._logits.unbind(1):
            row = by_core.float().reshape(-1)
            best, ids = row.topk(LISTED)
            masses = ((row - best[0]) * scale).exp().view(-1, BLOCK).sum(1)
            packed.append(torch.cat([best, torch.arange(LISTED), ids.repeat(self._cores), masses]).numpy())
        return packed

    def _rows(self, stored: np.ndarray) -> Tensor:
        return self._logits.index_select(1, torch.from_numpy(stored)).flatten(0, 1)


def load_simulated(
    config: ShardConfig, costs: Costs, logits: Tensor | None = None, head: Head | None = None
) -> NativeBackend:
    """The model's folder needs no weights. `logits` are rows to answer with, in place of made-up ones."""
    config = replace(config, backend="neuron", neuron_engine="native", emulate=True)
    layout = checked_layout(ModelSpec.read(config.model_dir), config)
    model = layout.model
    if logits is None:
        logits = torch.from_numpy(chat_like_logits(_STORED_ROWS, model.vocab_size))
    # One layer of each kind is fed what all the layers are.
    short, shapes = (
        Layout(replace(model, layers=tuple(dict.fromkeys(model.layers))), config),
        plan_shapes(layout),
    )
    cores = SimulatedCores(layout, {shape: costs.of(layout, shape) for shape in shapes}, logits)
    fed = {shape: [port for port in written(short, shape).inputs if port.role == "host"] for shape in shapes}
    runs = {shape: partial(cores.run, shape, [port.name for port in fed[shape]]) for shape in fed}
    # Overlapping rows take no memory, and the first number of each stands for its token.
    marks = np.random.default_rng(0).integers(256, size=model.vocab_size + model.hidden_size)
    embedding = torch.from_numpy(marks).to(TORCH_TYPES[layout.dtype]).unfold(0, model.hidden_size, 1)
    tables = dict.fromkeys(
        ["embeddings", *["layer_embeddings"] * bool(model.embedding.by_layer)], as_fed(embedding)
    )
    calls = Calls(layout, Device(fed, runs), tables, LISTED)
    return NativeBackend(calls, replace(capabilities_of(layout), device="simulated"), head)


def chat_like_logits(rows: int, vocab_size: int) -> Rows:
    """The same rows at every call. They differ in how steeply they fall from their best token."""
    rng = np.random.default_rng(0)
    logits = realistic_logits(rows, vocab_size, rng)
    quantiles = [NormalDist(0, _SPREAD).inv_cdf((rank + 0.5) / rows) for rank in rng.permutation(rows)]
    for row, quantile in zip(logits, quantiles, strict=True):
        best = row.max()
        row[:] = best + (row - best) * max(_MEDIAN_STEEPNESS * np.exp(quantile), _LEAST_STEEPNESS)
    return logits


if __name__ == "__main__":
    config = replace(ShardConfig.from_json(sys.argv[1]), check_answers=False)  # its logits are made up
    main(config, partial(load_simulated, costs=Costs.from_json(sys.argv[2])))
