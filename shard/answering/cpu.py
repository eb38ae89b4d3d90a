"""The encoder on a CPU. The windows of a batch lie end to end, so no product is spent on padding."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import torch
from loguru import logger
from torch import Tensor
from torch.nn import functional

from shard.answering.model import NORMS, EncoderModel
from shard.answering.weights import Weights
from shard.answering.windows import Logits, Window
from shard.backends.cpu.linear import Linear, fastest_linear
from shard.backends.cpu.memory import limit_kernel_caches
from shard.config import ShardConfig
from shard.processor import thread_count

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "relu": torch.relu_,
}


class CpuEncoder:
    def __init__(self, model: EncoderModel, config: ShardConfig) -> None:
        if not os.environ.get("OMP_NUM_THREADS"):  # torch has already obeyed it otherwise
            torch.set_num_threads(thread_count(torch.get_num_threads()))
        logger.info(f"Computing in {config.dtype} on {torch.get_num_threads()} CPU thread(s)")
        limit_kernel_caches()
        self._model = model
        self._weights = weights = Weights(model, config.model_dir)
        self._kind, self._dtype = fastest_linear(config.dtype, stored_in_16_bits=False)

        def joined(*modules: str) -> list[Tensor]:
            return [torch.cat([weights[f"{name}.{part}"] for name in modules]) for part in ("weight", "bias")]

        layers = range(model.num_layers)
        self._norms = {
            name: [part.to(self._dtype) for part in joined(name)]
            for name in ("norm", *(f"{at}.{role}" for at in layers for role in NORMS))
        }
        self._layers = [
            [
                self._kind(self._dtype, *joined(*(f"{at}.{role}" for role in roles)))
                for roles in (["q", "k", "v"], ["o"], ["up"], ["down"])
            ]
            for at in layers
        ]
        self._head = Linear(torch.float32, *joined("head"))

    @torch.inference_mode()
    def encode(self, windows: Sequence[Window]) -> list[Logits]:
        lengths = [window.shape[1] for window in windows]
        count, activate = sum(lengths), _ACTIVATIONS[self._model.activation]
        embedded = torch.cat([self._weights.embed(window) for window in windows]).to(self._dtype)
        states = self._norm(
            "norm", functional.pad(embedded, (0, 0, 0, self._kind.padded_rows(count) - count))
        )
        for at, (qkv, output, up, down) in enumerate(self._layers):
            attended = self._attend(qkv.apply(states), lengths)
            states = self._norm(f"{at}.attention_norm", output.plus(attended, states))
            states = self._norm(f"{at}.mlp_norm", down.plus(activate(up.apply(states)), states))
        return [logits.numpy() for logits in self._head.apply(states[:count].float()).split(lengths)]

    def _attend(self, fused: Tensor, lengths: Sequence[int]) -> Tensor:
        """Each window attends to itself alone."""
        count, heads = sum(lengths), self._model.num_heads
        mixed = fused.new_zeros(len(fused), self._model.hidden_size)
        for source, target in zip(fused[:count].split(lengths), mixed[:count].split(lengths), strict=True):
            queries, keys, values = source.view(1, len(source), 3, heads, -1).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(queries, keys, values)
            target.view(len(target), heads, -1).copy_(attended[0].transpose(0, 1))
        return mixed

    def _norm(self, name: str, states: Tensor) -> Tensor:
        weight, bias = self._norms[name]
        return functional.layer_norm(states, weight.shape, weight, bias, self._model.norm_epsilon)
