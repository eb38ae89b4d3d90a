"""A decode step through all the layers as one table of kernel calls, with no Python between them."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from shard.backends.base import Span
from shard.backends.cpu.adapters import AdapterWeights, runs_of
from shard.backends.cpu.cache import BLOCK, SlotCache
from shard.backends.cpu.kernels import heads, rows
from shard.backends.cpu.kernels.runtime import FIRST_ROW, ROW_COUNT, Call, compiled, run, table_of
from shard.backends.cpu.linear import Linear, PanelLinear
from shard.backends.cpu.weights import Weights
from shard.families import Architecture


class CompiledStep:
    """The table holds addresses, so it works on buffers of its own and keeps every tensor that it names."""

    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        adapters: Sequence[AdapterWeights],
        cache: SlotCache,
        rotations: dict[int | None, Tensor],
        most_rows: int,
    ) -> None:
        self._model, self._weights, self._adapters, self._cache = model, weights, adapters, cache
        self._rotations = {table: turns.contiguous() for table, turns in rotations.items()}
        self._places = torch.empty(most_rows, 2, dtype=torch.int64)
        self._x, self._normed, self._result = torch.empty(3, most_rows, model.hidden_size)
        self._qkv = torch.empty(most_rows, (model.num_heads + 2 * model.num_kv_heads) * model.head_dim)
        self._attended = torch.empty(most_rows, model.num_heads * model.head_dim)
        self._gate_up = torch.empty(most_rows, 2 * model.intermediate_size)
        self._activated = torch.empty(most_rows, model.intermediate_size)
        ranks = [update.rank for adapter in adapters for layer in adapter for update in layer.values()]
        self._narrow = torch.empty(most_rows, max(ranks, default=0))

        self._phases: list[list[Call]] = []
        self._owners: list[int] = []  # for each call, the adapter whose rows it takes, or 0 for all rows
        self._add_and_norm(None, weights.layers[0].qkv)
        for index in range(model.num_layers):
            self._layer(index)
        self._table, self._owner_of = table_of(self._phases), np.array(self._owners)

    def __call__(self, x: Tensor, spans: Sequence[Span], adapters: dict[int, int]) -> Tensor:
        """The last layer's output, good until the next call, for single tokens sorted by adapter."""
        count = len(spans)
        self._x[:count], self._result[:count] = x, 0
        self._places.numpy()[:count] = [span[:2] for span in spans]
        stretches = np.zeros((1 + len(self._adapters), 2), np.int64)
        stretches[0] = 0, count
        for adapter, stretch in runs_of(adapters[span.slot] for span in spans):
            stretches[adapter] = stretch.start, stretch.stop - stretch.start
        needed = stretches[self._owner_of, 1] > 0
        table = self._table[needed]
        table[:, FIRST_ROW : ROW_COUNT + 1] = stretches[self._owner_of[needed]]
        run(table)
        return self._x[:count]

    def _layer(self, index: int) -> None:
        model, cache, layers = self._model, self._cache, self._weights.layers
        layer, kind = layers[index], model.layers[index]
        shape = heads.Heads(
            model.num_heads, cache.kv_heads, cache.head_dim, cache.keys.dtype, cache.values.dtype
        )
        operands = (self._places, self._qkv, cache.keys[index], cache.values[index], cache.blocks)
        turn = compiled(heads.turn_and_store, shape, model.norm_epsilon if model.qk_norms else None)
        attend = compiled(heads.attend, shape, model.score_cap)
        activate = compiled(rows.activate, model.intermediate_size, model.activation)

        self._project(index, "qkv", self._normed, self._qkv)
        self._then(Call(turn, (*operands, self._rotations[kind.rope], layer.head_norms)))
        self._then(Call(attend, (*operands, kind.window or cache.blocks * BLOCK, self._attended)))
        self._project(index, "output", self._attended, self._result)
        self._add_and_norm(layer.output_norm, layer.gate_up)
        self._project(index, "gate_up", self._normed, self._gate_up)
        self._then(Call(activate, (self._gate_up, self._activated)))
        self._project(index, "down", self._activated, self._result)
        self._add_and_norm(layer.down_norm, layers[(index + 1) % len(layers)].qkv)  # the last goes unused

    def _add_and_norm(self, result_norm: Tensor | None, reader: Linear) -> None:
        model = self._model
        settings = (model.hidden_size, model.norm_epsilon, model.residual_scale, result_norm is not None)
        arguments = (self._x, self._result, result_norm, self._normed, _panel_linear(reader).input_scale)
        self._then(Call(compiled(rows.add_and_norm, *settings), arguments))

    def _project(self, index: int, name: str, x: Tensor, y: Tensor) -> None:
        base = _panel_linear(getattr(self._weights.layers[index], name))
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

    def _then(self, call: Call) -> None:
        self._phases.append([])
        self._beside(call, 0)

    def _beside(self, call: Call, owner: int) -> None:
        self._phases[-1].append(call)
        self._owners.append(owner)


def _panel_linear(linear: Linear) -> PanelLinear:
    return cast(PanelLinear, linear)
