"""Computes a `Readout` on the host, for either engine."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from shard.backends.base import Rows, Window
from shard.checkpoint.pooled import Pooled, verdict_ids
from shard.checkpoint.reader import Weights, load_pickle
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tokenizer import FAST
from shard.model.readout import Curve, Dense, LayerNorm, Mode, Step, UnitLength, Verdict

_CURVES: dict[Curve, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
# Each takes the states of the tokens that count, and their positions.
_MODES: dict[Mode, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, _: states[0],
    "lasttoken": lambda states, _: states[-1],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, positions: (positions + 1.0) @ states / (positions + 1.0).sum(),
}


class Pooler:
    def __init__(self, folder: str, spec: ModelSpec, weights: Weights) -> None:
        self._folder, self._model, self._readout = (
            Path(folder),
            spec.outline,
            Pooled.of_folder(folder, spec).readout,
        )
        self._steps = [self._loaded(step, weights) for step in self._readout.steps]

    def __call__(self, windows: Sequence[Window], states: Sequence[Tensor]) -> list[Rows]:
        """From each window's [tokens, hidden size] to its [1, width]."""
        vectors = torch.stack(list(map(self._pooled, windows, states)))
        for step in self._steps:
            vectors = step(vectors)
        return list(vectors.numpy()[:, None])

    def _pooled(self, window: Window, states: Tensor) -> Tensor:
        counts = window[0] != self._readout.padding_id
        if len(window) > 2:
            counts &= window[2] != 0
        positions = (
            torch.from_numpy(counts.nonzero()[0]) if counts.any() else torch.zeros(1, dtype=torch.int64)
        )
        chosen = (states if counts.all() else states[positions]).float()
        return torch.cat([_MODES[mode](chosen, positions) for mode in self._readout.modes])

    def _loaded(self, step: Step, weights: Weights) -> Callable[[Tensor], Tensor]:
        if isinstance(step, UnitLength):
            return functional.normalize
        if isinstance(step, Verdict):
            ids = verdict_ids(
                step, Tokenizer.from_file(str(self._folder / FAST)).token_to_id, str(self._folder)
            )
            return partial(self._verdict, torch.cat(list(map(weights.vocabulary_row, ids))).float())
        if step.file:
            path = self._folder / step.file
            stored = load_file(path) if path.suffix == ".safetensors" else load_pickle(path)
        else:
            stored = {name: weights.beside(name, shape) for name, shape in step.tensors().items()}
        tensors = {name: stored[name].to(torch.float32, copy=True) for name in step.tensors()}
        if isinstance(step, LayerNorm):
            weight, bias = tensors.values()
            return lambda x: functional.layer_norm(x, (step.size,), weight, bias)
        return partial(_dense, step, tensors)

    def _verdict(self, rows: Tensor, x: Tensor) -> Tensor:
        head = self._model.head
        logits = functional.linear(x, rows) * head.scale
        logits = torch.tanh(logits / head.cap) * head.cap if head.cap else logits
        return logits[:, :1] - logits[:, 1:].sum(1, keepdim=True)


def _dense(step: Dense, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
    y = functional.linear(x, tensors[f"{step.module}.weight"], tensors.get(f"{step.module}.bias"))
    y = _CURVES[step.curve](y)
    if not step.is_residual:
        return y
    return y + (x if step.inputs == step.outputs else functional.linear(x, tensors["residual.weight"]))
