"""The reference for our own families: the forward pass in plain float32, a matrix at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shard.checkpoint.reader import Weights
from shard.lora.factors import Factors
from shard.model.architecture import Architecture, Head, Layer
from shard.model.blocks.attention import Attention
from shard.model.blocks.base import Block
from shard.model.blocks.experts import Experts
from shard.model.forward import forward, logits
from shard.model.ops import Activation
from shard.model.states import Convolution, Recurrence
from shard.model.weights import Norm, Projection, Vector, Weight

_QUERIES_AT_ONCE = 128  # bounds the attention scores
_TOKENS_AT_ONCE = 4096  # bounds the activations of a feed-forward block
_OUTPUTS_AT_ONCE = 4096  # bounds the part of a matrix that is held in float32
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "softmax": partial(torch.softmax, dim=-1),
}

Text = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class _InPieces(Block):
    """A feed-forward block that takes a few tokens at a time."""

    whole: Block

    @classmethod
    def of(cls, block: Block) -> "_InPieces":
        return cls(whole=block, **{each.name: getattr(block, each.name) for each in fields(Block)})

    def own_weights(self) -> tuple[Weight, ...]:
        return self.whole.own_weights()

    def apply(self, ops: Any, x: Any) -> Any:
        owners, parts = ops.owners, []
        for at in range(0, len(x), _TOKENS_AT_ONCE):
            ops.owners = owners[at : at + _TOKENS_AT_ONCE]
            parts.append(self.whole.apply(ops, x[at : at + _TOKENS_AT_ONCE]))
        ops.owners = owners
        return torch.cat(parts)


class StreamedDecoder:
    """The operations of the forward pass in plain float32, holding one matrix of the checkpoint at a time.

    It has no cache, padding or splitting, and shares no arithmetic with an engine. It does share the blocks.
    """

    def __init__(
        self, model: Architecture, folder: Path, adapters: Sequence[Sequence[Mapping[str, Factors]]] = ()
    ) -> None:
        """Each of the LoRA `adapters` has its factors for each layer."""
        self._model, self._weights, self._adapters = model, Weights(folder, model), adapters
        self.owners = torch.zeros(0)  # the adapter of each token under way, as in a ForwardSpan
        self._layer: int | None = None
        self._expert = ""  # what the roles end in
        self._latest: dict[int | None, list[Tensor]] = {}  # the keys and values of the last layer, by window
        self._lengths: list[int] = []  # of the texts under way

    def final_states(self, texts: Sequence[Text], adapters: Sequence[int] = ()) -> list[Tensor]:
        """For each text, [tokens, hidden size]. All pass a layer together, so the weights are read once."""
        model, tokens = self._model, [token for text in texts for token in text]
        layers = tuple(
            Layer(mixer, rest and _InPieces.of(rest), extra) for mixer, rest, extra in model.layers
        )
        self._lengths = list(map(len, texts))
        self.owners = torch.tensor(adapters or [0] * len(texts)).repeat_interleave(
            torch.tensor(self._lengths)
        )
        x = self._weights.read(None, "embedding")[tokens].float() * model.embedding.scale
        self._tokens, self._first = tokens, x
        return list(forward(replace(model, layers=layers), self, x).split(self._lengths))

    def logits(self, states: Tensor) -> Tensor:
        return logits(self._model.head, self, states)

    def enter(self, layer: int | None) -> None:
        self._layer = layer

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        parts = x.unflatten(1, (-1, norm.size))
        normed = parts / (parts.square().mean(-1, keepdim=True) + norm.epsilon).sqrt()
        return (normed * self._weights.gain(self._layer, norm).view(-1, norm.size)).flatten(1)

    def project(self, x: Tensor, projection: Projection) -> Sequence[Tensor]:
        return [self._product(x, each.role, projection) for each in projection.matrices]

    def sum_over_cores(self, x: Tensor) -> Tensor:
        return x

    widen = sum_over_cores

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def add(self, stream: Tensor, output: Tensor, scale: float) -> Tensor:
        return stream + scale * output

    def plus(self, x: Tensor, vector: Vector) -> Tensor:
        return x + self._vector(vector)

    def times(self, x: Tensor, vector: Vector) -> Tensor:
        return x * self.repeat(self._vector(vector)[None], x)

    def clamp(self, x: Tensor, least: float | None, most: float | None) -> Tensor:
        return x.clamp(-torch.inf if least is None else least, torch.inf if most is None else most)

    def repeat(self, x: Tensor, like: Tensor, size: int = 1) -> Tensor:
        return x.unflatten(1, (-1, size)).repeat_interleave(like.shape[1] // x.shape[1], 1).flatten(1)

    def resize(self, x: Tensor, size: int, new_size: int, offset: int = 0) -> Tensor:
        resized = x.new_zeros(len(x), x.shape[1] // size, offset + size + new_size)
        resized[..., offset : offset + size] = x.unflatten(1, (-1, size))
        return resized[..., :new_size].flatten(1)

    def total(self, x: Tensor, size: int) -> Tensor:
        return x.unflatten(1, (-1, size)).sum(-1).repeat_interleave(size, 1)

    def top(self, x: Tensor, count: int, size: int) -> Tensor:
        return (x.unflatten(1, (-1, size)).argsort(descending=True).argsort() < count).flatten(1).float()

    def embeddings(self) -> tuple[Tensor, Tensor]:
        table = self._weights.read(None, "layer_embedding").unflatten(1, (self._model.num_layers, -1))
        return self._first, table[self._tokens, self._layer].float() * table.shape[2] ** 0.5

    def grow(self, queries: Tensor, block: Attention) -> Tensor:
        return (
            queries * torch.cat([torch.from_numpy(block.growths(range(n))) for n in self._lengths])[:, None]
        )

    def rotate(self, heads: Sequence[Tensor], block: Attention) -> Sequence[Tensor]:
        assert block.rope is not None
        rope = self._model.ropes[block.rope]
        angles = (
            map(torch.from_numpy, rope.cos_sin(range(n), n > (rope.short_length or n))) for n in self._lengths
        )
        cos, sin = (torch.cat(each)[:, None] for each in zip(*angles, strict=True))

        def turned(x: Tensor) -> Tensor:
            heads = x.unflatten(1, (-1, block.head_dim))
            low, high = heads[..., : block.rotary_dim].chunk(2, dim=-1)
            still = heads[..., block.rotary_dim :]
            return torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1).flatten(1)

        return list(map(turned, heads))

    def attend(self, heads: Sequence[Tensor], block: Attention) -> Tensor:
        queries, *own = heads
        keys, values = self._latest[block.window] = own or self._latest[block.window]
        by_text = (x.unflatten(1, (-1, block.head_dim)).split(self._lengths) for x in (queries, keys, values))
        outputs = []
        for q, k, v in zip(*by_text, strict=True):
            positions, grouped = torch.arange(len(q)), q.unflatten(1, (block.num_kv_heads, -1))
            for some in positions.split(_QUERIES_AT_ONCE):
                end = int(some[-1]) + 1
                scores = torch.einsum("qhgd,khd->hgqk", grouped[some], k[:end]) * block.query_scale
                scores = self.soft_cap(scores, block.score_cap) if block.score_cap else scores
                distances = some[:, None] - positions[:end]
                is_hidden = (distances < 0) | (distances >= (block.window or end))
                if block.is_chunked and block.window:
                    is_hidden |= some[:, None] // block.window != positions[:end] // block.window
                scores = scores.masked_fill(is_hidden, -torch.inf)
                if block.sinks:
                    sinks = self._vector(block.sinks).view(block.num_kv_heads, -1, 1, 1)
                    scores = torch.cat([scores, sinks.expand(-1, -1, len(some), 1)], -1)
                shares = scores.softmax(-1)[..., :end]
                outputs.append(torch.einsum("hgqk,khd->qhgd", shares, v[:end]).flatten(1))
        return torch.cat(outputs)

    def convolve(
        self, parts: Sequence[Tensor], convolution: Convolution, activation: Activation | None
    ) -> Sequence[Tensor]:
        taps = self._vector(convolution.weight).T[:, None]
        bias = self._vector(convolution.bias) if convolution.bias else None
        texts = (
            functional.pad(x.T, (convolution.kept, 0)) for x in torch.cat(list(parts), 1).split(self._lengths)
        )
        mixed = torch.cat([functional.conv1d(x, taps, bias, groups=len(x)).T for x in texts])
        return (self.activate(mixed, activation) if activation else mixed).split(
            [x.shape[1] for x in parts], 1
        )

    def recur(
        self, heads: Sequence[Tensor], decays: Tensor, strengths: Tensor | None, recurrence: Recurrence
    ) -> Tensor:
        count, size = recurrence.heads(), recurrence.keys.size
        queries, keys = (
            x.unflatten(1, (-1, size)).repeat_interleave(count * size // x.shape[1], 1) for x in heads[:2]
        )
        values, outputs = heads[2].unflatten(1, (count, -1)), []
        for tokens in torch.arange(len(values)).split(self._lengths):
            state = torch.zeros(count, size, values.shape[2])
            for at in tokens.tolist():
                state, gain = state * decays[at].exp()[:, None, None], values[at]
                if strengths is not None:
                    gain = strengths[at, :, None] * (gain - (keys[at, :, None] @ state)[:, 0])
                state += keys[at, :, :, None] * gain[:, None]
                outputs.append((queries[at, :, None] @ state).flatten())
        return torch.stack(outputs)

    def experts(self, x: Tensor, shares: Tensor, block: Experts) -> Tensor:
        mixed = torch.zeros_like(x)
        for expert in shares.any(0).nonzero()[:, 0].tolist():
            rows, self._expert = shares[:, expert] != 0, f".{expert}"
            before, after = (shares[rows, expert, None], 1)[:: 1 if block.scales_input else -1]
            mixed[rows] += after * block.expert.apply(self, before * x[rows])
        self._expert = ""
        return mixed

    def scores(self, x: Tensor, head: Head) -> Tensor:
        return self.project(x, head.projection)[0] * head.scale

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def _product(self, x: Tensor, role: str, projection: Projection) -> Tensor:
        blocks = self._weights.read(self._layer, role + self._expert).split(_OUTPUTS_AT_ONCE)
        product = torch.cat([x @ block.float().T for block in blocks], dim=1)
        for number, layers in enumerate(self._adapters if self._layer is not None else (), 1):
            if factors := layers[self._layer or 0].get(role + self._expert):
                product[self.owners == number] += x[self.owners == number] @ factors.a.T @ factors.b.T
        if projection.is_biased:
            product += self._weights.read(self._layer, f"{role}_bias{self._expert}").float()
        return product

    def _vector(self, vector: Vector) -> Tensor:
        return self._weights.vector(self._layer or 0, vector)
