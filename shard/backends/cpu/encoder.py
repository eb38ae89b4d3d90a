"""An encoder on the CPU. The windows of a batch lie end to end, so no product is spent on padding."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.base import Capabilities, Rows, Window
from shard.backends.cpu.attention import soft_cap
from shard.backends.cpu.linear import Linear
from shard.backends.cpu.ops import TorchOps
from shard.backends.cpu.weights import Loader, Part
from shard.backends.embeddings import Embeddings
from shard.backends.readout import Pooler
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.model.architecture import Rope
from shard.model.blocks.attention import Attention
from shard.model.forward import forward, logits
from shard.model.ops import Ops

# Unless one window has more. Larger activations leave the caches, and malloc hands their pages back.
PASS_TOKENS = 1024
_STRETCH_TOKENS = 256  # queries at a time, where the scores are held


class CpuEncoder:
    def __init__(self, config: ShardConfig, spec: ModelSpec) -> None:
        self._model = model = spec.outline
        self.capabilities = Capabilities.of(config, model.vocab_size)
        loader = Loader(config, model)
        self._kind, self._row_dtype = loader.kind, loader.row_dtype
        self._embeddings, self._layers, self._ends = Embeddings(spec, loader.stored), loader.layers(), Part()
        self._pooler = Pooler(config.model_dir, spec, loader.stored) if spec.task.pools else None
        if not self._pooler:
            weight, bias = (loader.stored.read(None, role).clone() for role in ("head", "head_bias"))
            self._ends.products["head"] = Linear(torch.float32, weight, bias)
        for norm in filter(None, (model.embedding.norm, model.head.norm)):
            loader.add_norm(self._ends, None, norm)

    def warmup(self, window: Window) -> list[Rows]:
        return self.encode([window])

    @torch.inference_mode()
    def encode(self, windows: Sequence[Window]) -> list[Rows]:
        return [scores for some in _passes(windows) for scores in self._pass(some)]

    def _pass(self, windows: Sequence[Window]) -> list[Rows]:
        lengths = [window.shape[1] for window in windows]
        count, ops = sum(lengths), _WindowOps(self._layers, self._ends, self._row_dtype)
        ops.take(lengths, self._model.ropes)
        x = torch.cat([self._embeddings.of(window) for window in windows]).to(self._row_dtype)
        states = forward(
            self._model, ops, functional.pad(x, (0, 0, 0, self._kind.padded_rows(count) - count))
        )
        outputs = logits(self._model.head, ops, states[:count]).split(lengths)
        return self._pooler(windows, outputs) if self._pooler else [scores.numpy() for scores in outputs]


def _passes(windows: Sequence[Window]) -> Iterator[Sequence[Window]]:
    first = tokens = 0
    for number, window in enumerate(windows):
        if tokens and tokens + window.shape[1] > PASS_TOKENS:
            yield windows[first:number]
            first, tokens = number, 0
        tokens += window.shape[1]
    yield windows[first:]


class _WindowOps(TorchOps, Ops[Any]):
    def take(self, lengths: list[int], ropes: Sequence[Rope]) -> None:
        self._lengths, self._count = lengths, sum(lengths)
        positions = np.concatenate(list(map(np.arange, lengths)))
        self._turns = [
            torch.complex(*map(torch.from_numpy, rope.cos_sin(positions)))[:, None] for rope in ropes
        ]

    def rotate(self, heads: Sequence[Tensor], block: Attention) -> Sequence[Tensor]:
        assert block.rope is not None
        turned = [each.float().contiguous() for each in heads]
        for each in turned:
            turning = each[: self._count].unflatten(1, (-1, block.head_dim))[..., : block.rotary_dim]
            torch.view_as_complex(turning.unflatten(2, (-1, 2))).mul_(self._turns[block.rope])
        return turned

    def attend(self, heads: Sequence[Tensor], block: Attention) -> Tensor:
        """Each window attends to itself alone."""
        mixed = heads[2].new_zeros(heads[0].shape)
        by_head = (
            each[: self._count].to(mixed.dtype).unflatten(1, (-1, block.head_dim)).transpose(0, 1)[None]
            for each in (mixed, *heads)
        )
        target, queries, *shared = by_head
        if (group := block.num_heads // block.num_kv_heads) > 1:
            shared = [each.repeat_interleave(group, 1) for each in shared]
        fused = partial(
            functional.scaled_dot_product_attention, scale=block.query_scale, is_causal=block.is_causal
        )
        by_window = (each.split(self._lengths, 2) for each in (target, queries, *shared))
        for own, q, k, v in zip(*by_window, strict=True):
            is_plain = not block.score_cap and q.shape[2] <= (block.window or q.shape[2])
            own.copy_(fused(q, k, v) if is_plain else _by_stretches(q, k, v, block=block))
        return mixed


def _by_stretches(*heads: Tensor, block: Attention) -> Tensor:
    """Causal attention with a window or a cap, which torch's own lacks."""
    (q, k, v), mixed = (each.float() for each in heads), []
    for start in range(0, q.shape[2], _STRETCH_TOKENS):
        positions = np.arange(start, min(start + _STRETCH_TOKENS, q.shape[2]), dtype=np.int32)
        firsts = block.first_seen(positions)
        seen = slice(firsts[0], positions[-1] + 1)
        keys = np.arange(seen.start, seen.stop)
        hidden = torch.from_numpy((keys < firsts[:, None]) | (keys > positions[:, None]))
        scores = q[:, :, start : seen.stop] @ k[:, :, seen].mT * block.query_scale
        scores = soft_cap(scores, block.score_cap) if block.score_cap else scores
        mixed.append(scores.masked_fill_(hidden, -torch.inf).softmax(3) @ v[:, :, seen])
    return torch.cat(mixed, 2)
