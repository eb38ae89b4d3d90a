"""A stand-in for a Neuron device, for measuring the host: it waits, then returns realistic logits.

It stands beneath the real Neuron adapter, so the adapter's own work is measured too.
`python -m shard.backends.timed CONFIG_JSON STEP_SECONDS` serves it.
"""

import itertools
import os
import sys
import time
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shard.backends.base import Backend, Capabilities, Rows
from shard.backends.neuron.library.continuous import ContinuousBackend
from shard.backends.neuron.library.layout import Buckets
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.main import main

# SmolLM2-135M-Instruct's median logit by rank, over its chat answers. The best is about 21.
_BEST = 21.0
_RANKS = (0, 1, 2, 4, 9, 30, 100, 300, 1_000, 3_000, 10_000, 25_000, 45_000)
_GAPS = (0, 2.2, 3.3, 4.9, 6.4, 9.3, 11.7, 14.3, 16.9, 19.5, 22.7, 26.4, 32.2)
_TABLES = 4
_SHIFTS = 512
_OVERSLEEP_SECONDS = 7e-4
_READ_OUT_SECONDS = 8e-5  # for each row


def realistic_logits(rows: int, vocab_size: int, rng: np.random.Generator) -> Rows:
    """Rows that fall off as a chat model's do, some more and some less sure of their best token."""
    ranks = np.minimum(np.arange(vocab_size), _RANKS[-1])
    beyond = ranks == _RANKS[-1]
    ranks[beyond] = rng.integers(_RANKS[-2], _RANKS[-1], beyond.sum())  # a larger vocabulary has more tail
    gaps = np.interp(np.log1p(ranks), np.log1p(_RANKS), _GAPS)
    logits = np.empty((rows, vocab_size), np.float32)
    for row in logits:
        row[:] = rng.permutation(_BEST - gaps * rng.uniform(0.8, 1.2))
        row[row.argmax()] += rng.normal(0, 1.5)
    return logits


class TimedModel:
    """Answers as the library's model does, with logits that lie in memory as [vocabulary, rows]."""

    def __init__(self, slots: int, vocab_size: int, step_seconds: float) -> None:
        rng = np.random.default_rng(0)
        self._vocab_size = vocab_size
        self._step_seconds = step_seconds
        self._steps = itertools.count()
        self._prompt_table = _table(1, vocab_size, rng)
        self._tables = [_table(slots, vocab_size, rng) for _ in range(_TABLES)]
        self._buffers = np.empty((2, vocab_size, slots), np.float32)  # lookahead still reads the last one

    def __call__(self, input_ids: Tensor, cache_ids: Tensor, start_ids: Tensor) -> Tensor:
        done = time.perf_counter() + self._step_seconds
        time.sleep(max(self._step_seconds - _OVERSLEEP_SECONDS - _READ_OUT_SECONDS * len(input_ids), 0))
        logits = torch.from_numpy(self._answer(input_ids.numpy())).T
        while time.perf_counter() < done:  # a sleep would overshoot, and the host would get the blame
            os.sched_yield()
        return logits

    def _answer(self, tokens: NDArray[np.int64]) -> Rows:
        if tokens.shape[1] > 1:
            return self._window(self._prompt_table, int(tokens.sum()))
        step = next(self._steps)
        window = self._window(self._tables[step % _TABLES], step)
        # The caller may write to its logits, so they are read out into a buffer, as a device's are.
        buffer = self._buffers[step % 2]
        # Slots that are fed alike must answer alike, or the shard's self-check refuses to serve.
        np.copyto(buffer, window[:, :1] if (tokens == tokens[0]).all() else window)
        return buffer

    def _window(self, table: Rows, shift: int) -> Rows:
        """Sliding along the vocabulary gives other tokens at each step."""
        return table[shift % _SHIFTS :][: self._vocab_size]


def _table(rows: int, vocab_size: int, rng: np.random.Generator) -> Rows:
    columns = realistic_logits(rows, vocab_size, rng).T
    return np.ascontiguousarray(np.concatenate([columns, columns[:_SHIFTS]]))


def load_timed(config: ShardConfig, step_seconds: float) -> Backend:
    slots, vocab_size = config.max_batch_size, ModelSpec.read(config.model_dir).outline.vocab_size
    prompt, total = config.max_input_tokens, config.max_total_tokens
    capabilities = Capabilities(slots, prompt, total, vocab_size, "float32", "simulated", prompt_logits=False)
    return ContinuousBackend(
        TimedModel(slots, vocab_size, step_seconds), capabilities, Buckets((prompt,), (total,))
    )


if __name__ == "__main__":
    config = replace(ShardConfig.from_json(sys.argv[1]), check_answers=False)  # its logits are made up
    main(config, lambda config: load_timed(config, float(sys.argv[2])))
