"""What the logits should be: from the streamed decoder or, for the other families, from transformers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.base import ForwardSpan, Rows
from shard.backends.cpu.loading import load_cpu
from shard.backends.whole_prompts import forwarding, scored_rows
from shard.checkpoint.reader import Weights
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.lora.adapter import open_adapters
from shard.lora.factors import Factors, read_factors
from shard.model.architecture import Architecture, Head, Layer
from shard.model.blocks.attention import Attention
from shard.model.blocks.base import Block
from shard.model.blocks.experts import Experts
from shard.model.forward import forward, logits
from shard.model.ops import Activation
from shard.model.weights import Norm, Projection, Weight

_ROWS_AT_ONCE = 128
_QUERIES_AT_ONCE = 128  # bounds the attention scores
_TOKENS_AT_ONCE = 4096  # bounds the activations of a feed-forward block
_OUTPUTS_AT_ONCE = 4096  # bounds the part of a matrix that is held in float32
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}

Text = tuple[int, ...]


class Place(NamedTuple):
    """The token that some logits follow."""

    text: Text
    position: int
    adapter: int = 0  # as in a ForwardSpan


def expected_logits(config: ShardConfig, places: Sequence[Place]) -> Iterator[Rows]:
    """A row for each place, in order."""
    spec, folder = ModelSpec.read(config.model_dir), Path(config.model_dir)
    model = spec.streamed_architecture
    if model is None:
        yield from _from_transformers(config, spec, places)
        return
    if not places:
        return
    is_adapted = any(place.adapter for place in places)
    adapters = open_adapters(config.lora_adapters, model) if is_adapted else ()
    decoder, needed = StreamedDecoder(model, folder, list(map(read_factors, adapters))), _needed(places)
    given = decoder.final_states(list(needed.values()), [adapter for _, adapter in needed])
    states = dict(zip(needed, given, strict=True))
    wanted = torch.stack([states[text, adapter][position] for text, position, adapter in places])
    for some in wanted.split(_ROWS_AT_ONCE):
        yield from decoder.logits(some).numpy()  # no adapter changes the head


def _needed(places: Iterable[Place]) -> dict[tuple[Text, int], Text]:
    """Each text with its adapter, and as much of it as the places reach."""
    ordered = sorted(places, key=attrgetter("position"))
    return {(text, adapter): text[: position + 1] for text, position, adapter in ordered}


def _from_transformers(config: ShardConfig, spec: ModelSpec, places: Sequence[Place]) -> list[Rows]:
    """The CPU back end runs a family that it does not know through transformers."""
    length = config.max_total_tokens
    plain = replace(config, backend="cpu", dtype="float32", max_batch_size=1, max_input_tokens=length)
    backend, wanted, rows = forwarding(load_cpu(plain, spec)), set(places), {}
    for (text, _), start in _needed(places).items():
        for position, row in enumerate(scored_rows(backend, ForwardSpan(0, 0, start))):
            if Place(text, position) in wanted:
                rows[Place(text, position)] = row.copy()
    return [rows[place] for place in places]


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
        self._lengths: list[int] = []  # of the texts under way

    def final_states(self, texts: Sequence[Text], adapters: Sequence[int] = ()) -> list[Tensor]:
        """For each text, [tokens, hidden size]. All pass a layer together, so the weights are read once."""
        model, tokens = self._model, [token for text in texts for token in text]
        layers = tuple(Layer(mixer, rest and _InPieces.of(rest)) for mixer, rest in model.layers)
        self._lengths = list(map(len, texts))
        self.owners = torch.tensor(adapters or [0] * len(texts)).repeat_interleave(
            torch.tensor(self._lengths)
        )
        x = self._weights.read(None, "embedding")[tokens].float() * model.embedding.scale
        return list(forward(replace(model, layers=layers), self, x).split(self._lengths))

    def logits(self, states: Tensor) -> Tensor:
        return logits(self._model.head, self, states)

    def enter(self, layer: int | None) -> None:
        self._layer = layer

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        parts = x.unflatten(1, (-1, norm.size))
        normed = parts / (parts.square().mean(-1, keepdim=True) + norm.epsilon).sqrt()
        return (normed * self._weights.gain(self._layer, norm)).flatten(1)

    def project(self, x: Tensor, projection: Projection) -> Sequence[Tensor]:
        return [
            self._product(x, each.role + self._expert, projection.is_biased) for each in projection.matrices
        ]

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def add(self, stream: Tensor, output: Tensor, scale: float) -> Tensor:
        return stream + scale * output

    def rotate(self, queries: Tensor, keys: Tensor, block: Attention) -> tuple[Tensor, Tensor]:
        assert block.rope is not None
        angles = self._model.ropes[block.rope].cos_sin([at for n in self._lengths for at in range(n)])
        cos, sin = (torch.from_numpy(each)[:, None] for each in angles)

        def turned(x: Tensor) -> Tensor:
            heads = x.unflatten(1, (-1, block.head_dim))
            low, high = heads[..., : block.rotary_dim].chunk(2, dim=-1)
            still = heads[..., block.rotary_dim :]
            return torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1).flatten(1)

        return turned(queries), turned(keys)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, block: Attention) -> Tensor:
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
                shares = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
                outputs.append(torch.einsum("hgqk,khd->qhgd", shares, v[:end]).flatten(1))
        return torch.cat(outputs)

    def experts(self, x: Tensor, block: Experts) -> Tensor:
        shares, chosen = self.project(x, block.router)[0].softmax(-1).topk(block.experts_per_token)
        shares /= shares.sum(-1, keepdim=True)
        mixed = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            self._expert = f".{expert}"
            mixed[rows] += shares[rows, ranks, None] * block.expert.apply(self, x[rows])
        self._expert = ""
        return mixed

    def scores(self, x: Tensor, head: Head) -> Tensor:
        return self.project(x, head.projection)[0] * head.scale

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def _product(self, x: Tensor, role: str, is_biased: bool) -> Tensor:
        blocks = self._weights.read(self._layer, role).split(_OUTPUTS_AT_ONCE)
        product = torch.cat([x @ block.float().T for block in blocks], dim=1)
        for number, layers in enumerate(self._adapters if self._layer is not None else (), 1):
            if factors := layers[self._layer or 0].get(role):
                product[self.owners == number] += x[self.owners == number] @ factors.a.T @ factors.b.T
        return product + self._weights.read(self._layer, f"{role}_bias").float() if is_biased else product
