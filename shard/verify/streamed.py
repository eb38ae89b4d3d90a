"""A decoder in float32 that holds one matrix of the checkpoint at a time.

It follows the description in shard/families/architecture.py line by line, with no cache, padding or
splitting, and shares no arithmetic with an engine.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.cpu.checkpoint import TensorReader
from shard.families import Architecture, Piece, TensorMap
from shard.families.architecture import Layer
from shard.lora.factors import Factors

_QUERIES_AT_ONCE = 128  # bounds the attention scores
_TOKENS_AT_ONCE = 4096  # bounds the MLP's activations
_OUTPUTS_AT_ONCE = 4096  # bounds the part of a matrix that is held in float32

Text = tuple[int, ...]


class StreamedDecoder:
    def __init__(
        self, model: Architecture, folder: Path, adapter: Sequence[Mapping[str, Factors]] = ()
    ) -> None:
        """`adapter` has a LoRA adapter's factors for each layer."""
        self._model = model
        self._reader = TensorReader(folder)
        self._map = TensorMap(model, self._reader.stored_names)
        self._adapter = adapter
        self._factors: Mapping[str, Factors] = {}  # of the layer under way

    def final_states(self, texts: Sequence[Text]) -> Sequence[Tensor]:
        """For each text, [tokens, hidden size]. All pass a layer together, so the weights are read once."""
        model, lengths = self._model, [len(text) for text in texts]
        tokens = torch.tensor([token for text in texts for token in text])
        x = self._reader.piece(self._map.embedding)[tokens].float() * model.embedding_scale
        for index, layer in enumerate(model.layers):
            weights = self._map.layer(index)
            self._factors = self._adapter[index] if self._adapter else {}
            normed = self._norm(x, weights["attention_norm"])
            q, k, v = (self._heads(normed, weights, role).split(lengths) for role in "qkv")
            attended = [self._attend(layer, *each) for each in zip(q, k, v, strict=True)]
            self._add(x, self._project(torch.cat(attended), weights, "o"), weights.get("attention_post_norm"))
            for part in x.split(_TOKENS_AT_ONCE):
                mixed = self._mix(self._norm(part, weights["mlp_norm"]), weights)
                self._add(part, mixed, weights.get("mlp_post_norm"))
        return self._norm(x, self._map.final_norm).split(lengths)

    def logits(self, states: Tensor) -> Tensor:
        logits = self._project(states, {"head": self._map.head}, "head")
        return _capped(logits * self._model.logit_scale, self._model.logit_cap)

    def _project(self, x: Tensor, weights: dict[str, Piece], role: str) -> Tensor:
        blocks = self._reader.piece(weights[role]).split(_OUTPUTS_AT_ONCE)
        product = torch.cat([x @ block.float().T for block in blocks], dim=1)
        if role in self._factors:
            a, b = self._factors[role]
            product += x @ a.T @ b.T
        bias = weights.get(f"{role}_bias")
        return product + self._reader.piece(bias).float() if bias else product

    def _norm(self, x: Tensor, weight: Piece | None) -> Tensor:
        if weight is None:
            return x
        gain = self._reader.piece(weight).float() + self._model.norm_offset
        return x / (x.square().mean(-1, keepdim=True) + self._model.norm_epsilon).sqrt() * gain

    def _add(self, x: Tensor, block_output: Tensor, post_norm: Piece | None) -> None:
        x += self._model.residual_scale * self._norm(block_output, post_norm)

    def _heads(self, x: Tensor, weights: dict[str, Piece], role: str) -> Tensor:
        heads = self._project(x, weights, role).unflatten(1, (-1, self._model.head_dim))
        return self._norm(heads, weights.get(f"{role}_norm"))

    def _attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        model, positions = self._model, torch.arange(len(q))
        q, k = self._turned(q, layer), self._turned(k, layer)
        grouped = q.unflatten(1, (model.num_kv_heads, -1))
        outputs = []
        for queries in positions.split(_QUERIES_AT_ONCE):
            end = int(queries[-1]) + 1
            scores = torch.einsum("qhgd,khd->hgqk", grouped[queries], k[:end]) * model.query_scale
            distances = queries[:, None] - positions[:end]
            is_hidden = (distances < 0) | (distances >= (layer.window or end))
            shares = _capped(scores, model.score_cap).masked_fill(is_hidden, -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hgqk,khd->qhgd", shares, v[:end]).flatten(1))
        return torch.cat(outputs)

    def _turned(self, heads: Tensor, layer: Layer) -> Tensor:
        if layer.rope is None:
            return heads
        angles = self._model.ropes[layer.rope].cos_sin(range(len(heads)))
        cos, sin = (torch.from_numpy(each)[:, None] for each in angles)
        low, high = heads[..., : self._model.rotary_dim].chunk(2, dim=-1)
        still = heads[..., self._model.rotary_dim :]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1)

    def _mix(self, x: Tensor, weights: dict[str, Piece]) -> Tensor:
        if not self._model.experts:
            return self._mlp(x, weights, "")
        shares, chosen = self._project(x, weights, "router").softmax(-1).topk(self._model.experts_per_token)
        shares /= shares.sum(-1, keepdim=True)
        mixed = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            mixed[rows] += shares[rows, ranks, None] * self._mlp(x[rows], weights, f".{expert}")
        return mixed

    def _mlp(self, x: Tensor, weights: dict[str, Piece], expert: str) -> Tensor:
        gate, up = (self._project(x, weights, role + expert) for role in ("gate", "up"))
        is_silu = self._model.activation == "silu"
        opened = functional.silu(gate) if is_silu else functional.gelu(gate, approximate="tanh")
        return self._project(opened * up, weights, "down" + expert)


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)
