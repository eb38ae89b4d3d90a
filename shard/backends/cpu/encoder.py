"""An encoder on the CPU. The windows of a batch lie end to end, so no product is spent on padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.base import Capabilities, Rows, Window
from shard.backends.cpu.linear import Linear
from shard.backends.cpu.ops import TorchOps
from shard.backends.cpu.weights import Loader, Part
from shard.backends.embeddings import Embeddings
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.model.blocks.attention import Attention
from shard.model.forward import forward, logits
from shard.model.ops import Ops


class CpuEncoder:
    def __init__(self, config: ShardConfig, spec: ModelSpec) -> None:
        self._model = model = spec.outline
        self.capabilities = Capabilities.of(config, model.vocab_size)
        loader = Loader(config, model)
        self._kind, self._row_dtype = loader.kind, loader.row_dtype
        self._embeddings, self._layers = Embeddings(spec, loader.stored), loader.layers()
        weight, bias = (loader.stored.read(None, role).clone() for role in ("head", "head_bias"))
        self._ends = Part({"head": Linear(torch.float32, weight, bias)})
        if model.embedding.norm:
            loader.add_norm(self._ends, None, model.embedding.norm)

    def warmup(self, window: Window) -> list[Rows]:
        return self.encode([window])

    @torch.inference_mode()
    def encode(self, windows: Sequence[Window]) -> list[Rows]:
        lengths = [window.shape[1] for window in windows]
        count, ops = sum(lengths), _WindowOps(self._layers, self._ends, self._row_dtype)
        ops.lengths = lengths
        x = torch.cat([self._embeddings.of(window) for window in windows]).to(self._row_dtype)
        states = forward(
            self._model, ops, functional.pad(x, (0, 0, 0, self._kind.padded_rows(count) - count))
        )
        return [scores.numpy() for scores in logits(self._model.head, ops, states[:count]).split(lengths)]


class _WindowOps(TorchOps, Ops[Any]):
    lengths: list[int]

    def attend(self, heads: Sequence[Tensor], block: Attention) -> Tensor:
        """Each window attends to itself alone."""
        mixed, count = heads[0].new_zeros(heads[0].shape), sum(self.lengths)
        by_window = (
            each[:count].unflatten(1, (-1, block.head_dim)).transpose(0, 1)[None].split(self.lengths, 2)
            for each in (mixed, *heads)
        )
        for target, q, k, v in zip(*by_window, strict=True):
            target.copy_(functional.scaled_dot_product_attention(q, k, v, scale=block.query_scale))
        return mixed
