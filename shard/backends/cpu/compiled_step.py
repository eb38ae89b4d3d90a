"""A step through all the layers as tables of kernel calls, with no Python between them.

Its rows may be generated tokens, drafts and pieces of prompts at once, and none affects another's result.
It fuses across blocks, so it is a second copy of the usual dense layer, and is tested against `forward`.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shard.backends.base import ForwardSpan
from shard.backends.cpu.adapters import AdapterWeights
from shard.backends.cpu.attention import LayerCache
from shard.backends.cpu.kernels import heads, rows
from shard.backends.cpu.kernels.runtime import FIRST_ROW, ROW_COUNT, Call, compiled, run, table_of
from shard.backends.cpu.linear import Linear, PanelLinear
from shard.backends.cpu.weights import Part
from shard.model.architecture import Architecture
from shard.model.blocks.attention import Attention
from shard.model.blocks.mlp import GatedMlp
from shard.model.weights import Norm

# The fields of the two blocks that the kernels follow. Any other must have its default.
_FOLLOWED = {
    *("hidden_size", "norm", "post_norm", "modules", "intermediate_size", "activation", "mlp_bias"),
    *("num_heads", "num_kv_heads", "head_dim", "query_scale", "window", "rope", "rotary_dim", "score_cap"),
    *("qkv_bias", "output_bias", "head_norms", "rows"),
}
_TILES = -1  # owns the calls that take tiles in place of rows


def takes(model: Architecture) -> bool:
    """Whether the kernels compute these very blocks, with one size for all layers."""
    if model.embedding.norm:
        return False
    sizes = set()
    for mixer, mlp, extra in model.layers:
        if type(mixer) is not Attention or type(mlp) is not GatedMlp or mlp.activation not in rows.SIGMOID_OF:
            return False
        if extra or len(mixer.head_norms) not in (0, 2) or any(norm.split for norm in mixer.head_norms):
            return False
        if model.hidden_size % 2 or mlp.intermediate_size % 2:  # a product may take its inputs in pairs
            return False
        for block in (mixer, mlp):
            norms = [weight for weight in block.weights() if isinstance(weight, Norm)]
            others = (each for each in fields(block) if each.name not in _FOLLOWED)
            if block.norm is None or any(getattr(block, each.name) != each.default for each in others):
                return False
            epsilons = frozenset(norm.epsilon for norm in norms)
            sizes.add((mixer.query_heads, mlp.intermediate_size, epsilons))
    return len(sizes) == 1 == len(epsilons)


class _Rows(NamedTuple):
    """Each has an entry for every token. They are sorted by adapter."""

    tokens: NDArray[np.int64]
    places: NDArray[np.int64]  # a slot, a position, and the row of the rotations
    adapters: NDArray[np.int64]
    targets: NDArray[np.int64]  # which of the wanted rows it is, or a negative number

    @classmethod
    def of(cls, spans: Sequence[ForwardSpan], first_angle: Callable[[ForwardSpan], int]) -> "_Rows":
        entries, wanted = [], 0
        for span in spans:
            unwanted, angle = len(span.tokens) - span.wanted, first_angle(span) + span.start
            entries += [
                (
                    token,
                    span.slot,
                    span.start + at,
                    angle + at,
                    span.adapter,
                    wanted + at - unwanted if at >= unwanted else -1,
                )
                for at, token in enumerate(span.tokens)
            ]
            wanted += span.wanted
        table = np.array(sorted(entries, key=lambda entry: entry[4]), np.int64)
        return cls(table[:, 0], table[:, 1:4], table[:, 4], table[:, 5])

    def only(self, some: slice | NDArray[np.intp]) -> "_Rows":
        return _Rows(*(each[some] for each in self))


class CompiledStep:
    """A table holds addresses, so it works on buffers of its own and keeps every tensor that it names."""

    def __init__(
        self,
        model: Architecture,
        layers: Sequence[Part],
        adapters: Sequence[AdapterWeights],
        caches: Sequence[LayerCache],
        rotations: Sequence[Tensor],
        most_rows: int,
    ) -> None:
        self._model, self._layers, self._adapters = model, layers, adapters
        self._caches, self._rotations, self._head_norms = (
            caches,
            rotations,
            list(map(_head_norms, model.attentions.values(), layers)),
        )
        mixer, mlp = model.attentions[0], cast(GatedMlp, model.layers[0].feed_forward)
        self._epsilon = cast(Norm, mixer.norm).epsilon
        self._places = torch.empty(most_rows, heads.PLACE_WIDTH, dtype=torch.int64)
        self._tile_edges = torch.empty(most_rows + 1, dtype=torch.int64)
        self._x, self._result = torch.empty(2, most_rows, model.hidden_size)
        self._qkv = torch.empty(most_rows, mixer.query_heads.features + 2 * mixer.kv_heads.features)
        self._gate_up = torch.empty(most_rows, 2 * mlp.intermediate_size)
        panels = _panel_linear(layers[0].products[mixer.qkv.name]).panels
        self._row_dtype, self._lanes = panels.row_dtype, panels.lanes
        self._normed, self._attended, self._activated = (
            torch.empty(most_rows, width, dtype=self._row_dtype)
            for width in (model.hidden_size, mixer.query_heads.features, mlp.intermediate_size)
        )
        ranks = [update.rank for adapter in adapters for layer in adapter for update in layer.values()]
        self._narrow = torch.empty(most_rows, max(ranks, default=0))

        self._phases: list[list[Call]] = []
        self._owners: list[int] = []  # for each call, the adapter whose rows it takes, or 0 for all rows
        self._add_and_norm(None, layers[0].products[mixer.qkv.name])
        for index in range(model.num_layers):
            self._layer(index)
        self._table, self._owner_of = table_of(self._phases), np.array(self._owners)
        # Once the last layer has cached its keys and values, only the wanted rows have any effect.
        self._tail = int(np.flatnonzero(self._owner_of == _TILES)[-1])

    def __call__(
        self,
        spans: Sequence[ForwardSpan],
        embed: Callable[[Tensor], Tensor],
        first_angle: Callable[[ForwardSpan], int],
    ) -> Tensor:
        """The last layer's output for the wanted rows, in the order of the spans."""
        every, x, qkv = _Rows.of(spans, first_angle), self._x.numpy(), self._qkv.numpy()
        states = np.empty((sum(span.wanted for span in spans), x.shape[1]), np.float32)
        total = len(every.tokens)
        passes = -(-total // len(x))
        for number in range(passes):  # of equal sizes, since even one row has to read all the weights
            some = every.only(slice(total * number // passes, total * (number + 1) // passes))
            count = len(some.tokens)
            x[:count], self._result.numpy()[:count] = embed(torch.from_numpy(some.tokens)).numpy(), 0
            wanted, first_call = (some.targets >= 0).nonzero()[0], 0
            if len(wanted) < count:
                self._run(slice(first_call := self._tail), some)
                x[: len(wanted)], qkv[: len(wanted)], some = x[wanted], qkv[wanted], some.only(wanted)
            if len(wanted):
                self._run(slice(first_call, None), some)
                states[some.targets] = x[: len(wanted)]
        return torch.from_numpy(states)

    def _run(self, calls: slice, some: _Rows) -> None:
        table, owners = self._table[calls], self._owner_of[calls]
        count, edges = len(some.tokens), heads.tile_edges(some.places)
        self._places.numpy()[:count], self._tile_edges.numpy()[: len(edges)] = some.places, edges
        starts = some.adapters.searchsorted(range(1, len(self._adapters) + 2)).tolist()
        runs = [(start, end - start) for start, end in itertools.pairwise(starts)]
        stretches = np.array([(0, count), *runs, (0, len(edges) - 1)])
        table[:, FIRST_ROW : ROW_COUNT + 1] = stretches[owners]
        run(table[table[:, ROW_COUNT] > 0] if runs else table)

    def _layer(self, index: int) -> None:
        layer, cache, part = self._model.layers[index], self._caches[index], self._layers[index]
        mixer, mlp = self._model.attentions[index], cast(GatedMlp, layer.feed_forward)
        shape = heads.Heads(
            mixer.num_heads, cache.kv_heads, cache.head_dim, cache.keys.dtype, cache.values.dtype, cache.size
        )
        operands = (self._places, self._qkv, cache.keys, cache.values, cache.tables, cache.tables.shape[1])
        turn = compiled(heads.turn_and_store, shape, self._epsilon if mixer.head_norms else None)
        attend = compiled(heads.attend, shape, mixer.score_cap, self._lanes, self._row_dtype)
        activate = compiled(rows.activate, mlp.intermediate_size, mlp.activation, self._row_dtype)
        after_mixer, after_mlp = (
            part.rms_norms[each.role].scale if each else None for each in (mixer.post_norm, mlp.post_norm)
        )
        following = self._layers[(index + 1) % len(self._layers)]  # the last layer's goes unused

        self._project(index, mixer.qkv.name, self._normed, self._qkv)
        self._then(Call(turn, (*operands, self._rotations[index], self._head_norms[index])))
        window = cache.window or cache.tables.shape[1] * cache.size
        self._then(Call(attend, (*operands, window, self._tile_edges, self._attended)), _TILES)
        self._project(index, mixer.output.name, self._attended, self._result)
        self._add_and_norm(after_mixer, part.products[mlp.up.name])
        self._project(index, mlp.up.name, self._normed, self._gate_up)
        self._then(Call(activate, (self._gate_up, self._activated)))
        self._project(index, mlp.down.name, self._activated, self._result)
        self._add_and_norm(after_mlp, following.products[mixer.qkv.name])

    def _add_and_norm(self, result_norm: Tensor | None, reader: Linear) -> None:
        settings = (
            self._model.hidden_size,
            self._epsilon,
            self._model.residual_scale,
            result_norm is not None,
            self._row_dtype,
        )
        arguments = (self._x, self._result, result_norm, self._normed, _panel_linear(reader).input_scale)
        self._then(Call(compiled(rows.add_and_norm, *settings), arguments))

    def _project(self, index: int, name: str, x: Tensor, y: Tensor) -> None:
        base = _panel_linear(self._layers[index].products[name])
        self._then(base.panels.call(x, y, base.bias))
        updates = [(n, each[index][name]) for n, each in enumerate(self._adapters, 1) if name in each[index]]
        for adapter, update in updates:
            self._beside(_panel_linear(update.down).panels.call(x, self._narrow[:, : update.rank]), adapter)
        self._phases.append([])
        for adapter, update in updates:
            for band, columns, up in update.ups:
                self._beside(
                    _panel_linear(up).panels.call(self._narrow[:, band], y[:, columns], y[:, columns]),
                    adapter,
                )

    def _then(self, call: Call, owner: int = 0) -> None:
        self._phases.append([])
        self._beside(call, owner)

    def _beside(self, call: Call, owner: int) -> None:
        self._phases[-1].append(call)
        self._owners.append(owner)


def _head_norms(mixer: Attention, part: Part) -> Tensor | None:
    """[query heads + kv heads, head_dim]"""
    if not mixer.head_norms:
        return None
    query, key = (cast(Tensor, part.rms_norms[norm.role].scale) for norm in mixer.head_norms)
    return torch.stack([query] * mixer.num_heads + [key] * mixer.num_kv_heads)


def _panel_linear(linear: Linear) -> PanelLinear:
    return cast(PanelLinear, linear)
