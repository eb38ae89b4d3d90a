"""The batched forward pass of a Llama-shaped model."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.base import Span
from shard.backends.cpu import rope
from shard.backends.cpu.attention import DecodeAttention, PromptAttention, cast
from shard.backends.cpu.cache import BLOCK, SlotCache
from shard.backends.cpu.weights import WeightReader, window
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig

# Prompt tokens in one forward pass of 16-bit rows; half as many of 32-bit ones. With larger activations,
# malloc hands their pages back after each layer and faults them in again.
PASS_TOKENS = 512
STRETCH_TOKENS = 4 * BLOCK  # queries in one attention call; a longer one scores more masked positions


class Decoder:
    def __init__(self, config: ShardConfig, spec: ModelSpec) -> None:
        self.vocab_size = spec.vocab_size
        self.weights = WeightReader(config, spec).read()
        self.cache = SlotCache(config, spec, biased_keys=self.weights.layers[0].qkv.bias is not None)
        self._spec = spec
        self._pass_tokens = PASS_TOKENS * 2 // self.weights.row_dtype.itemsize
        self._window = window(spec, config)
        # Queries and keys each take half of the scores' scale as they turn.
        self._rotations = rope.rotations(spec, config.max_total_tokens) * spec.head_dim**-0.25
        self._least_length = torch.tensor(spec.raw.get("rms_norm_eps", 1e-6) * spec.hidden_size).sqrt()

    def prefill(self, spans: Sequence[Span]) -> Tensor:
        last_states: dict[int, Tensor] = {}
        for stretches in _passes(spans, self._pass_tokens):
            ends = list(itertools.accumulate(len(stretch.tokens) for stretch in stretches))
            last_rows = {stretch.slot: end - 1 for stretch, end in zip(stretches, ends, strict=True)}
            states = self._forward(stretches, PromptAttention, list(last_rows.values()))
            last_states.update(zip(last_rows, states, strict=True))
        return self._logits(torch.stack([last_states[span.slot] for span in spans]))

    def score(self, span: Span, piece_rows: int) -> Iterator[Tensor]:
        for stretches in _passes([span], self._pass_tokens):
            states = self._forward(stretches, PromptAttention)
            yield from map(self._logits, states.split(piece_rows))

    def decode(self, spans: Sequence[Span]) -> Tensor:
        by_length = sorted(spans, key=lambda span: span.start)
        rows = {span.slot: row for row, span in enumerate(by_length)}
        states = self._forward(by_length, DecodeAttention)
        return self._logits(states[[rows[span.slot] for span in spans]])

    def release(self, slot: int) -> None:
        """The slot's next request overwrites whatever it reads."""

    def _forward(
        self,
        spans: Sequence[Span],
        attention: type[PromptAttention] | type[DecodeAttention],
        wanted: list[int] | None = None,
    ) -> Tensor:
        """The last layer's output for the spans' tokens, or for the `wanted` ones among them."""
        spec, layers = self._spec, self.weights.layers
        tokens = [token for span in spans for token in span.tokens]
        positions = [span.start + offset for span in spans for offset in range(len(span.tokens))]
        x = self.weights.embedding[self._padded(tokens)].to(self.weights.row_dtype)
        rotations = self._rotations[self._padded(positions), None]

        exact_qkv = torch.empty(len(x), (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
        qkv_dtype = self.cache.keys.dtype
        if attention is PromptAttention:  # its products are no faster in 16 bits than the layers' are
            qkv_dtype = torch.promote_types(qkv_dtype, x.dtype)
        qkv = exact_qkv.to(qkv_dtype)
        pairs = torch.view_as_complex(exact_qkv.view(len(x), -1, spec.head_dim // 2, 2))
        queries_and_keys = pairs[:, : -spec.num_kv_heads]
        attend = attention(self.cache, spans, qkv.view(len(x), -1, spec.head_dim), self._window)

        for index, layer in enumerate(layers):
            exact_qkv.copy_(layer.qkv.apply(self._unit(x)))
            queries_and_keys.mul_(rotations)
            if qkv is not exact_qkv:
                qkv.copy_(exact_qkv)
            attended = cast(attend(index), x.dtype)
            if wanted is not None and layer is layers[-1]:
                x, attended = x[self._padded(wanted)], attended[self._padded(wanted)]
            x = layer.output.plus(attended, x)
            gate, up = layer.gate_up.apply(self._unit(x)).chunk(2, dim=1)
            x = layer.down.plus(functional.silu(gate).mul_(up), x)
        return x[: len(wanted or tokens)]

    def _unit(self, x: Tensor) -> Tensor:
        exact = cast(x, torch.float32)
        length = torch.linalg.vector_norm(exact, dim=1, keepdim=True).hypot_(self._least_length)
        return cast(exact / length, x.dtype)

    def _logits(self, states: Tensor) -> Tensor:
        normed = self._unit(states[self._padded(range(len(states)))].float()) * self.weights.final_scale
        return self.weights.head.apply(normed.to(states.dtype))[: len(states)]

    def _padded(self, indices: Sequence[int]) -> Tensor:
        rows = self.weights.layers[0].qkv.padded_rows(len(indices))
        return torch.tensor([*indices, *[0] * (rows - len(indices))])


def _passes(prompts: Sequence[Span], size: int) -> Iterator[list[Span]]:
    """Pack prompts into forward passes. A long one is cut at the same places in any company."""
    packed: list[Span] = []
    room = size
    for slot, _, tokens in prompts:
        for start in range(0, len(tokens), STRETCH_TOKENS):
            stretch = tokens[start : start + STRETCH_TOKENS]
            if len(stretch) > room:
                yield packed
                packed, room = [], size
            packed.append(Span(slot, start, stretch))
            room -= len(stretch)
    yield packed
