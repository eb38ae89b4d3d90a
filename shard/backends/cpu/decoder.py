"""The batched forward pass of any dense family."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shard.backends.base import ForwardSpan, Span
from shard.backends.cpu import rope
from shard.backends.cpu.adapters import Run, read_adapter, runs_of
from shard.backends.cpu.attention import DecodeAttention, PromptAttention, cast, soft_cap
from shard.backends.cpu.cache import BLOCK, SlotCache
from shard.backends.cpu.linear import Linear, PanelLinear
from shard.backends.cpu.weights import WeightReader, window
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.lora import LoraAdapter

# Prompt tokens in one forward pass of 16-bit rows; half as many of 32-bit ones. With larger activations,
# malloc hands their pages back after each layer and faults them in again.
PASS_TOKENS = 512
STRETCH_TOKENS = 4 * BLOCK  # queries in one attention call; a longer one scores more masked positions
STEP_ROWS = 256  # tokens, drafts included, in one pass of a decode step

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_Place = tuple[int, int]  # a slot and a position in it


class Decoder:
    def __init__(self, config: ShardConfig, spec: ModelSpec, adapters: Sequence[LoraAdapter] = ()) -> None:
        self._model = model = rope.architecture_of(spec)
        self.vocab_size = model.vocab_size
        reader = WeightReader(config, spec)
        self.adapter_names = tuple(adapter.name for adapter in adapters)
        self._adapters = [read_adapter(adapter, reader) for adapter in adapters]
        self.weights = reader.read()
        self.cache = SlotCache(config, spec, biased_keys=model.qkv_bias)
        self._pass_tokens = PASS_TOKENS * 2 // self.weights.row_dtype.itemsize
        self._windows = [layer.window and window(spec, config) for layer in model.layers]
        # Queries and keys each take half of the scores' scale as they turn.
        self._rotations = {
            table: rope.rotations(spec, config.max_total_tokens, table) * model.query_scale**0.5
            for table in {layer.rope for layer in model.layers}
        }
        self._least_length = torch.tensor(model.norm_epsilon * model.hidden_size).sqrt()
        self._least_head_length = torch.tensor(model.norm_epsilon * model.head_dim).sqrt()
        self._compiled_step = None
        if reader.kind is PanelLinear:
            from shard.backends.cpu.compiled_step import CompiledStep  # it needs LLVM, as PanelLinear does

            self._compiled_step = CompiledStep(
                model, self.weights, self._adapters, self.cache, self._rotations, STEP_ROWS
            )

    def forward(self, spans: Sequence[ForwardSpan]) -> Tensor:
        """The wanted rows of logits, for spans that are all steps or all pieces of prompts."""
        wanted = [place for span in spans for place in _places(span)[len(span.tokens) - span.wanted :]]
        adapters = {span.slot: span.adapter for span in spans}
        if spans[0].is_step:
            singles = [Span(s.slot, s.start + i, [token]) for s in spans for i, token in enumerate(s.tokens)]
            singles.sort(key=lambda span: (adapters[span.slot], span.start))
            passes = [singles[first : first + STEP_ROWS] for first in range(0, len(singles), STEP_ROWS)]
        else:
            passes = list(_passes(sorted(spans, key=lambda span: span.adapter), self._pass_tokens))
        states, is_wanted = [], set(wanted).__contains__
        computed: list[_Place] = []
        for stretches in passes:
            here = [place for stretch in stretches for place in _places(stretch) if is_wanted(place)]
            computed += here
            if not spans[0].is_step:
                states.append(self._states(stretches, PromptAttention, here, adapters))
            elif self._compiled_step is None:
                states.append(self._states(stretches, DecodeAttention, here, adapters))
            else:
                x = self._compiled_step(self._embed(stretches), stretches, adapters)
                states.append(x[[row for row, span in enumerate(stretches) if is_wanted(span[:2])]])
        rows = {place: row for row, place in enumerate(computed)}
        return self._logits(torch.cat(states)[[rows[place] for place in wanted]])

    def prefill(self, spans: Sequence[Span]) -> Tensor:
        return self.forward([ForwardSpan(*span) for span in spans])

    def score(self, span: Span, piece_rows: int) -> Iterator[Tensor]:
        for stretches in _passes([span], self._pass_tokens):
            every = [place for stretch in stretches for place in _places(stretch)]
            states = self._states(stretches, PromptAttention, every, {span.slot: 0})
            yield from map(self._logits, states.split(piece_rows))

    def decode(self, spans: Sequence[Span]) -> Tensor:
        return self.forward([ForwardSpan(*span, is_step=True) for span in spans])

    def release(self, slot: int) -> None:
        """The slot's next request overwrites whatever it reads."""

    def _states(
        self,
        spans: Sequence[Span],
        attention: type[PromptAttention | DecodeAttention],
        wanted: list[_Place],
        adapters: dict[int, int],
    ) -> Tensor:
        """Write the spans into the cache, and return the last layer's output at the wanted places.

        `adapters` gives the adapter of each slot.
        """
        model, layers = self._model, self.weights.layers
        rows = {place: row for row, place in enumerate(place for span in spans for place in _places(span))}
        x, runs = self._embed(spans), runs_of(adapters[slot] for slot, _ in rows)
        positions = self._padded([position for _, position in rows])
        rotations = {table: turns[positions, None] for table, turns in self._rotations.items()}

        exact_qkv = torch.empty(len(x), (model.num_heads + 2 * model.num_kv_heads) * model.head_dim)
        qkv_dtype = self.cache.keys.dtype
        if attention is PromptAttention:  # its products are no faster in 16 bits than the layers' are
            qkv_dtype = torch.promote_types(qkv_dtype, x.dtype)
        qkv = exact_qkv.to(qkv_dtype)
        queries_and_keys = exact_qkv.view(len(x), -1, model.head_dim)[:, : -model.num_kv_heads]
        pairs = torch.view_as_complex(queries_and_keys.unflatten(2, (-1, 2)))
        heads = qkv.view(len(x), -1, model.head_dim)
        attend = {
            size: attention(self.cache, spans, heads, size, model.score_cap) for size in {*self._windows}
        }
        activation = _ACTIVATIONS[model.activation]

        for index, layer in enumerate(layers):
            exact_qkv.copy_(self._project(index, "qkv", _unit(x, self._least_length), runs))
            if layer.head_norms is not None:
                torch.mul(
                    _unit(queries_and_keys, self._least_head_length), layer.head_norms, out=queries_and_keys
                )
            pairs.mul_(rotations[model.layers[index].rope])
            if qkv is not exact_qkv:
                qkv.copy_(exact_qkv)
            attended = cast(attend[self._windows[index]](index), x.dtype)
            if layer is layers[-1]:  # past here, other rows have no effect
                if not wanted:
                    break
                kept = self._padded([rows[place] for place in wanted])
                x, attended = x[kept], attended[kept]
                runs = runs_of(adapters[slot] for slot, _ in wanted)
            x = self._add(x, index, "output", attended, layer.output_norm, runs)
            gate, up = self._project(index, "gate_up", _unit(x, self._least_length), runs).chunk(2, dim=1)
            x = self._add(x, index, "down", activation(gate).mul_(up), layer.down_norm, runs)
        return x[: len(wanted)]

    def _embed(self, spans: Sequence[Span]) -> Tensor:
        tokens = self._padded([token for span in spans for token in span.tokens])
        return self.weights.embedding[tokens].to(self.weights.row_dtype).mul_(self._model.embedding_scale)

    def _project(
        self, index: int, name: str, x: Tensor, runs: list[Run], plus: Tensor | None = None
    ) -> Tensor:
        """One of a layer's projections, with each run of rows under its adapter."""
        projection: Linear = getattr(self.weights.layers[index], name)
        y = projection.apply(x) if plus is None else projection.plus(x, plus)
        for adapter, rows in runs:
            if update := self._adapters[adapter - 1][index].get(name):
                update.add(x[rows], y[rows])
        return y

    def _add(
        self, x: Tensor, index: int, name: str, inputs: Tensor, norm: Tensor | None, runs: list[Run]
    ) -> Tensor:
        """The residual stream `x` after a block that ends in this projection."""
        if norm is None and self._model.residual_scale == 1:
            return self._project(index, name, inputs, runs, plus=x)
        result = self._project(index, name, inputs, runs)
        if norm is not None:
            result = _unit(cast(result, torch.float32), self._least_length).mul_(norm)
        return x.add_(result, alpha=self._model.residual_scale)

    def _logits(self, states: Tensor) -> Tensor:
        if not len(states):
            return torch.empty(0, self.vocab_size)
        padded = states[self._padded(range(len(states)))].float()
        normed = _unit(padded, self._least_length) * self.weights.final_scale
        logits = self.weights.head.apply(normed.to(states.dtype))[: len(states)]
        return soft_cap(logits.float(), self._model.logit_cap)

    def _padded(self, indices: Sequence[int]) -> Tensor:
        rows = self.weights.layers[0].qkv.padded_rows(len(indices))
        return torch.tensor([*indices, *[0] * (rows - len(indices))])


def _unit(x: Tensor, least_length: Tensor) -> Tensor:
    """Scale the last axis to a length of 1. `least_length` stands for an RMS norm's epsilon."""
    exact = cast(x, torch.float32)
    length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).hypot_(least_length)
    return cast(exact / length, x.dtype)


def _places(span: Span | ForwardSpan) -> list[_Place]:
    return [(span.slot, position) for position in range(span.start, span.start + len(span.tokens))]


def _passes(pieces: Sequence[Span | ForwardSpan], size: int) -> Iterator[list[Span]]:
    """Pack pieces of prompts into forward passes. A long one is cut at the same places in any company."""
    packed: list[Span] = []
    room = size
    for piece in pieces:
        for offset in range(0, len(piece.tokens), STRETCH_TOKENS):
            stretch = piece.tokens[offset : offset + STRETCH_TOKENS]
            if len(stretch) > room:
                yield packed
                packed, room = [], size
            packed.append(Span(piece.slot, piece.start + offset, stretch))
            room -= len(stretch)
    yield packed
